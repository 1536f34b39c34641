"""Relating the grid of a label file to the grid of its scan."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from shared.errors import InputError
from shared.io.labels.segments import SegmentMask, crop_mask
from shared.io.orientation import Orientation, reorient_to_reference
from shared.io.scan import Geometry
from shared.io.validation import check_volume_size


def align_label_map(
    values: np.ndarray, stored_geometry: Geometry, target: Geometry, titles: tuple[str, str]
) -> np.ndarray:
    """Return `values` on `target`. They must be stored on that grid, or on its tilted `slice_stack`."""
    if slice_stack := target.slice_stack:
        affine = slice_stack.get_slice_affine(0)
        affine[:3, 2] = (slice_stack.origins[-1] - slice_stack.origins[0]) / (slice_stack.shape[2] - 1)
        sheared = Geometry(slice_stack.shape, affine)
        orientation = Orientation.from_geometry(stored_geometry, sheared.directions)
        if orientation.transform_geometry(stored_geometry).matches(sheared):
            return slice_stack.resample_labels_to_grid(orientation.apply(values))
    return reorient_to_reference(values, stored_geometry, target, names=titles)


def locate_mask(number: int, mask: np.ndarray, stored_geometry: Geometry, target: Geometry) -> SegmentMask | None:
    """Return `mask` in voxel indices of `target`, or None if it is empty. Its grid may be a crop of `target`."""
    if not mask.any():  # 3D Slicer saves an empty segmentation on an arbitrary grid.
        return None
    orientation = Orientation.from_geometry(stored_geometry, target.directions)
    oriented = orientation.transform_geometry(stored_geometry)
    start = np.linalg.solve(target.affine, oriented.affine[:, 3])[:3].round().astype(int)
    if not oriented.matches(_crop_geometry(target, start, start + oriented.shape)):
        raise InputError(
            f"its voxels of {_format_spacing(oriented)} mm do not coincide with the image's of "
            f"{_format_spacing(target)} mm. Export it again with the scan as its reference volume."
        )
    return crop_mask(number, start, orientation.apply(mask), target.shape)


def compute_enclosing_geometry(geometries: Sequence[Geometry]) -> Geometry:
    """Return the finest of `geometries`, extended to contain all of them."""
    finest = min(geometries, key=lambda geometry: (geometry.slice_stack is None, round(geometry.spacing.prod(), 4)))
    if finest.slice_stack or not finest.has_physical_spacing:
        return finest
    corners = [
        np.linalg.solve(finest.affine, geometry.affine @ (*corner, 1))[:3].round().astype(int)
        for geometry in geometries
        for corner in product(*((0, size - 1) for size in geometry.shape))
    ]
    # The margin keeps a structure on one slice from being scored as a 2D image.
    enclosing = _crop_geometry(finest, np.min(corners, axis=0) - 1, np.max(corners, axis=0) + 2)
    check_volume_size(enclosing.shape)
    return enclosing


def _crop_geometry(geometry: Geometry, start: np.ndarray, stop: np.ndarray) -> Geometry:
    affine = geometry.affine.copy()
    affine[:, 3] = geometry.affine @ (*start, 1)
    return Geometry(tuple((stop - start).tolist()), affine, geometry.has_physical_spacing)


def _format_spacing(geometry: Geometry) -> str:
    return "×".join(f"{step:.3g}" for step in geometry.spacing)
