"""Reading a series into a volume."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset

from shared.errors import InputError
from shared.io.dicom.frames import Frame, get_values, open_dicom, parse_frames
from shared.io.dicom.series import DicomSeries
from shared.io.dicom.stacking import stack_frames
from shared.io.dicom.values import (
    compute_inversion_offset,
    compute_modality_values,
    decode_frames,
    find_padding_pixels,
)
from shared.io.formats.raster import build_nominal_geometry
from shared.io.padding import find_padding_value
from shared.io.scan import Geometry
from shared.io.validation import check_volume_size, translate_read_errors


@dataclass(frozen=True)
class SeriesLayout:
    """The mapping from the frames of a series to the slices of its volume.

    Attributes:
        geometry: The grid of the volume.
        slice_indices: For each file, the acquired slice index of each frame that the series uses, by frame index.
        slice_frames: One frame for each acquired slice, in slice order. Empty for a radiograph.
    """

    geometry: Geometry
    slice_indices: dict[Path, dict[int, int]]
    slice_frames: list[Frame]


def read_layout(series: DicomSeries) -> SeriesLayout:
    """Read the geometry of `series` from its headers."""
    if series.is_radiograph:
        header = open_dicom(series.files[0], with_pixels=False)
        check_volume_size((header.Columns, header.Rows, 1))
        return SeriesLayout(build_nominal_geometry(header.Columns, header.Rows), {series.files[0]: {0: 0}}, [])
    frames = {}
    for file_index, path in enumerate(series.files):
        with translate_read_errors(path.name):
            file_frames = _parse_image_frames(open_dicom(path, with_pixels=False))
        frame_indices = series.frame_indices[file_index] if series.frame_indices else range(len(file_frames))
        for frame_index in frame_indices:
            frames[path, frame_index] = file_frames[frame_index]
    geometry, indices = stack_frames(list(frames.values()))
    slice_indices: dict[Path, dict[int, int]] = {}
    for (path, frame_index), slice_index in zip(frames, indices, strict=True):
        slice_indices.setdefault(path, {})[frame_index] = slice_index
    frames_by_slice = dict(zip(indices, frames.values(), strict=True))
    return SeriesLayout(geometry, slice_indices, [frames_by_slice[index] for index in sorted(frames_by_slice)])


def read_series(series: DicomSeries, *, as_labels: bool) -> tuple[np.ndarray, Geometry]:
    """Return float32 modality values, (1, columns, rows, slices), and their regular grid.

    Unless `as_labels` is set, MONOCHROME1 is inverted, and padding is NaN.
    """
    layout = read_layout(series)
    slice_stack = layout.geometry.slice_stack
    volume = _read_slices(layout, as_labels=as_labels)
    if slice_stack and as_labels:
        volume = slice_stack.resample_labels_to_grid(volume)
    elif slice_stack:
        # Interpolation would blend undeclared padding with air, and normalization could no longer exclude it.
        volume[volume == find_padding_value(volume)] = np.nan
        volume = slice_stack.resample_image_to_grid(volume)
    return volume[None], layout.geometry


def _read_slices(layout: SeriesLayout, *, as_labels: bool) -> np.ndarray:
    volume = np.empty((layout.geometry.slice_stack or layout.geometry).shape, np.float32, order="F")
    filled_indices = set()
    inversion_offset = None  # One for the whole series, although the rescale can differ by slice.
    for path, slice_indices in layout.slice_indices.items():
        with translate_read_errors(path.name):
            dataset = open_dicom(path, with_pixels=True)
            stored_values = decode_frames(dataset, path)
            for frame_index, slice_index in slice_indices.items():
                values = compute_modality_values(stored_values[frame_index], dataset, frame_index)
                if not as_labels and dataset.PhotometricInterpretation == "MONOCHROME1":
                    if inversion_offset is None:
                        inversion_offset = compute_inversion_offset(dataset)
                    values = inversion_offset - values
                if (
                    not as_labels
                    and (is_padding := find_padding_pixels(stored_values[frame_index], dataset)) is not None
                ):
                    values[is_padding] = np.nan
                if slice_index in filled_indices and not np.array_equal(
                    volume[..., slice_index], values, equal_nan=True
                ):
                    raise InputError(
                        "another slice has the same position but different pixels, as with several time points, or "
                        "two echoes or phases that the headers do not distinguish. Export each as a separate series."
                    )
                volume[..., slice_index] = values
                filled_indices.add(slice_index)
    return volume


def _parse_image_frames(header: Dataset) -> list[Frame]:
    if "MOSAIC" in get_values(header.get("ImageType")):
        raise InputError("it is a Siemens mosaic, with many slices tiled in each image. Convert it with dcm2niix.")
    if not str(header.PhotometricInterpretation).startswith("MONOCHROME"):
        raise InputError(
            f"it is in color: PhotometricInterpretation is {header.PhotometricInterpretation}; "
            "expected MONOCHROME1 or MONOCHROME2. Export the original grayscale series."
        )
    return parse_frames(header)
