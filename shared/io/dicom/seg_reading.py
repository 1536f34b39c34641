"""Reading DICOM SEG. Frames are located by their position in the patient, regardless of their order, crop or axes."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import iter_pixels

from shared.errors import InputError
from shared.io.dicom.frames import Frame, has_position, open_dicom, parse_frames
from shared.io.dicom.patient_coordinates import locate_patient_points
from shared.io.dicom.stacking import POSITION_TOLERANCE_MM, build_stack_geometry, stack_frames
from shared.io.labels.segments import Segment, SegmentMask, crop_mask
from shared.io.scan import Geometry, format_shape
from shared.io.validation import check_volume_size

_TOLERANCE_VOXELS = 0.15  # Slightly more than the slices of a series may deviate from its grid.


def read_segment_masks(
    path: Path, geometry: Geometry, numbers: Collection[int], segments: Sequence[Segment]
) -> Iterator[SegmentMask]:
    """Yield a mask for each frame and selected segment. `segments` are all that the file describes."""
    dataset = open_dicom(path, with_pixels=True)
    shape = (geometry.slice_stack or geometry).shape
    frame_count = len(dataset.get("PerFrameFunctionalGroupsSequence") or [None])
    dataset.NumberOfFrames = dataset.get("NumberOfFrames") or frame_count
    # The SEG of a radiograph has no position, and its frames cover the image.
    is_positioned = has_position(dataset) and geometry.has_physical_spacing
    covers_image = not is_positioned and shape == (dataset.Columns, dataset.Rows, 1)
    frames = [None] * frame_count if covers_image else parse_frames(dataset)
    for frame_index, (frame, pixels) in enumerate(zip(frames, _decode_frames(dataset), strict=True)):
        for number, mask in _split_frame(dataset, frame_index, pixels, segments):
            if number in numbers and mask.any():
                start, volume = _locate_frame(frame, mask, geometry) if frame else (np.zeros(3, int), mask[..., None])
                if cropped := crop_mask(number, start, volume, shape):
                    yield cropped


def compute_bounding_grid(path: Path) -> Geometry:
    """Return a grid that contains every frame of a SEG, for use without its series."""
    header = open_dicom(path, with_pixels=False)
    frames = parse_frames(header)
    first = frames[0]
    positions = np.array([(frame.origin - first.origin) @ first.normal for frame in frames])
    order = np.argsort(positions)
    slice_indices = order[np.r_[True, np.diff(positions[order]) > POSITION_TOLERANCE_MM]]
    referenced_series = header.get("ReferencedSeriesSequence") or [Dataset()]
    instance_count = len(referenced_series[0].get("ReferencedInstanceSequence") or ())
    # Other programs reference only the instances that have frames, so their count does not prove completeness.
    if header.get("Manufacturer") == "segbridge" and len(slice_indices) == instance_count:
        slice_frames = [replace(frames[index], slice_number=rank) for rank, index in enumerate(slice_indices)]
        return stack_frames(slice_frames)[0]
    if len(slice_indices) == 1:
        return build_stack_geometry(first, first.origin, first.thickness * first.normal, 1)

    gap = np.diff(positions[slice_indices]).min()
    # Empty slices are usually omitted, so the smallest gap may span several.
    if abs(gap / max(1, round(gap / first.thickness)) - first.thickness) < POSITION_TOLERANCE_MM:
        gap = first.thickness
    slice_count = round(np.ptp(positions) / gap) + 1
    check_volume_size((*first.shape, slice_count))
    start = frames[order[0]].origin
    # The step follows the frames' origins, which a gantry tilt moves off the normal.
    step = (frames[order[-1]].origin - start) / (slice_count - 1)
    return build_stack_geometry(first, start, step, slice_count)


def _decode_frames(dataset: Dataset) -> Iterator[np.ndarray]:
    """Yield the stored values of each frame as (columns, rows)."""
    if dataset.BitsAllocated != 1 or dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        yield from (pixels.T for pixels in iter_pixels(dataset))
        return
    # PS3.5 8.1.1 packs frames without padding, so a frame can start inside a byte. pydicom 3.0 fails on some sizes.
    data = np.frombuffer(dataset.PixelData, np.uint8)
    frame_count = int(dataset.NumberOfFrames)
    pixel_count = dataset.Rows * dataset.Columns
    byte_count = math.ceil(frame_count * pixel_count / 8)
    if len(data) < byte_count:
        raise EOFError(f"PixelData has {len(data)} bytes, and its {frame_count} frames need {byte_count}")
    padded_bit_count = 8 * math.ceil(pixel_count / 8)
    is_padded = len(data) > byte_count + byte_count % 2 and len(data) - frame_count * padded_bit_count // 8 in (0, 1)
    for frame_index in range(frame_count):
        first_byte, first_bit = divmod(frame_index * (padded_bit_count if is_padded else pixel_count), 8)
        bits = np.unpackbits(data[first_byte : first_byte + padded_bit_count // 8 + 1], bitorder="little")
        yield bits[first_bit : first_bit + pixel_count].reshape(dataset.Rows, dataset.Columns).T


def _split_frame(
    dataset: Dataset, frame_index: int, pixels: np.ndarray, segments: Sequence[Segment]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the number and the mask of each segment in one frame."""
    if dataset.get("SegmentationType") == "LABELMAP":
        yield from ((number, pixels == number) for number in np.unique(pixels).tolist())
        return
    groups = [
        *(dataset.get("PerFrameFunctionalGroupsSequence") or [])[frame_index : frame_index + 1],
        *(dataset.get("SharedFunctionalGroupsSequence") or []),
    ]
    items = (item for group in groups for item in group.get("SegmentIdentificationSequence") or ())
    number = next((item.get("ReferencedSegmentNumber") for item in items), None)
    if number is None and len(segments) > 1:
        raise InputError(
            f"frame {frame_index + 1} has no ReferencedSegmentNumber, and there are {len(segments)} segments. "
            "Export it again."
        )
    default_maximum = 255 if dataset.get("SegmentationType") == "FRACTIONAL" and pixels.max() > 1 else 1
    threshold = int(dataset.get("MaximumFractionalValue") or default_maximum) / 2
    yield segments[0].number if number is None else int(number), pixels > threshold


def _locate_frame(frame: Frame, mask: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxel index at which a frame's `mask` starts, and the mask in the axis order of `geometry`."""
    corners = frame.origin + np.array([(0, 0), (frame.shape[0], 0), (0, frame.shape[1])]) @ frame.pixel_steps
    indices = locate_patient_points(corners, geometry)
    start = indices[0].round().astype(int)
    steps = ((indices[1:] - indices[0]) / np.array(frame.shape)[:, None]).round().astype(int)
    deviation = indices[1:] - indices[0] - steps * np.array(frame.shape)[:, None]
    deviation = max(np.abs(indices[0] - start).max(), np.abs(deviation).max())
    if deviation > _TOLERANCE_VOXELS or (np.abs(steps).sum(axis=1) != 1).any():
        raise InputError(
            f"its frames are not on the image's grid: a frame of {format_shape(frame.shape)} pixels spans the voxel "
            f"indices {indices.round(2).tolist()}, expected integers one voxel per pixel apart. "
            "Export it again on the grid of its series. To evaluate a series "
            "with gantry tilt or uneven gaps, keep it beside the labels or in images/ beside labels/."
        )
    axes = np.abs(steps).argmax(axis=1).tolist()
    for frame_axis, axis in enumerate(axes):
        if steps[frame_axis, axis] < 0:
            mask = np.flip(mask, frame_axis)
            start[axis] -= frame.shape[frame_axis] - 1
    return start, np.moveaxis(mask[..., None], (0, 1), axes)
