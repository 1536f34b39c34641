"""Reading RT Structure Sets: each closed contour is rasterized on the slice that it lies in."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from pydicom import Dataset

from shared.errors import InputError
from shared.io.dicom.frames import open_dicom
from shared.io.dicom.label_objects import list_closed_contours
from shared.io.dicom.patient_coordinates import locate_patient_points
from shared.io.labels.polygons import rasterize_polygons
from shared.io.labels.segments import SegmentMask
from shared.io.scan import Geometry

_TOLERANCE_SLICES = 0.2  # Planning systems round coordinates to as little as 0.1 mm.


def read_roi_masks(path: Path, geometry: Geometry, numbers: Collection[int]) -> Iterator[SegmentMask]:
    """Yield a mask for each slice of the regions with these ROI `numbers`. What lies outside the scan is clipped."""
    shape = np.array((geometry.slice_stack or geometry).shape)
    has_contours = False
    has_masks = False
    for item in open_dicom(path, with_pixels=False).get("ROIContourSequence") or ():
        if item.get("ReferencedROINumber") in numbers and list_closed_contours(item):
            has_contours = True
            for mask in _rasterize_roi(item, geometry, shape):
                has_masks = True
                yield mask
    if has_contours and not has_masks:
        raise InputError("all of its contours lie outside the image. Check that it belongs to this scan.")


def _rasterize_roi(item: Dataset, geometry: Geometry, shape: np.ndarray) -> Iterator[SegmentMask]:
    number = int(item.ReferencedROINumber)
    contours = [contour for contour in list_closed_contours(item) if contour.ContourData]
    point_lists = [
        locate_patient_points(np.array(contour.ContourData, float).reshape(-1, 3), geometry) for contour in contours
    ]
    if not point_lists:
        return
    use_xor = any(contour.get("ContourGeometricType") == "CLOSEDPLANAR_XOR" for contour in contours)
    # A scan that was converted from DICOM may have its slices along any axis.
    extents = np.max([np.ptp(points, axis=0) for points in point_lists], axis=0)
    slice_axis = 2 if extents[2] <= 2 * _TOLERANCE_SLICES else int(extents.argmin())
    if extents[slice_axis] > 2 * _TOLERANCE_SLICES:
        raise InputError(
            f"a contour of ROI {number} crosses {extents[slice_axis]:.1f} slices of the image. "
            "Use the series that it was drawn on."
        )
    plane_shape = np.delete(shape, slice_axis)
    for slice_index, polygons in _group_by_slice(point_lists, slice_axis, number).items():
        vertices = np.concatenate(polygons)
        start = np.floor(vertices.min(axis=0)).clip(0, plane_shape).astype(int)
        width, height = np.ceil(vertices.max(axis=0) + 1).clip(0, plane_shape).astype(int) - start
        if 0 <= slice_index < shape[slice_axis] and width and height:
            mask = rasterize_polygons([polygon - start for polygon in polygons], (width, height), use_xor=use_xor)
            yield SegmentMask(number, np.insert(start, slice_axis, slice_index), np.expand_dims(mask, slice_axis))


def _group_by_slice(point_lists: list[np.ndarray], slice_axis: int, number: int) -> dict[int, list[np.ndarray]]:
    """Return the polygons of each slice. A high-resolution ROI also has contours between slices, which are omitted."""
    positions = np.array([points[:, slice_axis].mean() for points in point_lists])
    slice_indices = positions.round().astype(int)
    distances = np.abs(positions - slice_indices)
    polygons_by_slice = defaultdict(list)
    for points, slice_index, distance in zip(point_lists, slice_indices.tolist(), distances, strict=True):
        if distance <= min(_TOLERANCE_SLICES, distances[slice_indices == slice_index].min() + 0.05):
            polygons_by_slice[slice_index].append(np.delete(points, slice_axis, axis=1))
    for position in positions[distances > _TOLERANCE_SLICES]:
        if not {int(np.floor(position)), int(np.ceil(position))} & polygons_by_slice.keys():
            raise InputError(
                f"a contour of ROI {number} lies between slices of the image, at slice index {position:.2f}. "
                "Use the series that it was drawn on."
            )
    return polygons_by_slice
