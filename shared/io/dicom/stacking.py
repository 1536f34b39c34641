"""Validating that frames form one volume, and assigning a slice index to each frame."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shared.errors import InputError
from shared.io.dicom.frames import Frame
from shared.io.scan import LPS_TO_RAS, Geometry, format_shape
from shared.io.slice_stack import SliceStack
from shared.io.validation import check_volume_size, create_validated_geometry

POSITION_TOLERANCE_MM = 0.01
_TOLERANCE_VOXELS = 0.1  # Headers round their positions.
_MAX_IN_PLANE_SHIFT_PIXELS = 0.5
_MAX_SHEAR_DEGREES = 1.0  # A smaller tilt is kept in the affine, without resampling.
# A gap that exceeds both limits separates two stacks, and interpolating across it would synthesize anatomy.
_MAX_GAP_MM = 20.0
_MAX_GAP_TO_MEDIAN_RATIO = 4.0


def stack_frames(frames: Sequence[Frame]) -> tuple[Geometry, list[int]]:
    """Sort frames by position along their normal.

    Returns:
        The volume's geometry, and the index of each frame among the acquired slices. Frames at one position share an
        index. With gantry tilt or uneven gaps, the geometry is a regular grid with a `slice_stack`.

    Raises:
        InputError: The frames are not parallel slices of one complete stack.
    """
    first = frames[0]
    _check_same_plane(frames)
    origins = np.array([frame.origin for frame in frames])
    positions = origins @ first.normal
    order = np.argsort(positions)
    starts_slice = np.r_[True, np.diff(positions[order]) > POSITION_TOLERANCE_MM]
    slice_indices = np.empty(len(frames), int)
    slice_indices[order] = np.cumsum(starts_slice) - 1
    slice_frames = [frames[index] for index in order[starts_slice]]
    slice_count = len(slice_frames)
    check_volume_size((*first.shape, slice_count))

    start = origins[order[0]]
    step = (origins[order[-1]] - start) / (slice_count - 1) if slice_count > 1 else first.normal * first.thickness
    geometry = build_stack_geometry(first, start, step, slice_count)
    voxel_indices = np.linalg.solve(np.c_[first.pixel_steps.T, step], (origins - start).T)
    is_uneven = np.abs(voxel_indices[2] - slice_indices).max() > _TOLERANCE_VOXELS
    if is_uneven:
        _check_no_missing_slice(slice_frames)
    if (shift := np.abs(voxel_indices[:2]).max()) > _MAX_IN_PLANE_SHIFT_PIXELS:
        raise InputError(
            f"its slices are shifted in-plane by up to {shift:.1f} pixels; the limit is {_MAX_IN_PLANE_SHIFT_PIXELS}. "
            "Export each stack as a separate series."
        )
    tilt_degrees = np.degrees(np.arccos(min(1.0, step @ first.normal / np.linalg.norm(step))))
    if is_uneven or tilt_degrees > _MAX_SHEAR_DEGREES:
        geometry = _build_resampled_geometry(slice_frames)
    return geometry, slice_indices.tolist()


def _check_same_plane(frames: Sequence[Frame]) -> None:
    first = frames[0]
    for frame in frames:
        if frame.shape != first.shape:
            raise InputError(
                f"its slices differ in size: got {format_shape(frame.shape)}, expected {format_shape(first.shape)}. "
                "Export each reconstruction as a separate series."
            )
    deviation_mm = max(np.abs(frame.pixel_steps - first.pixel_steps).max() for frame in frames) * max(first.shape)
    max_deviation_mm = 2 * _TOLERANCE_VOXELS * np.linalg.norm(first.pixel_steps, axis=1).min()
    if deviation_mm > max_deviation_mm:
        raise InputError(
            f"its slices differ in orientation or pixel spacing, by {deviation_mm:.3g} mm across a slice; "
            f"the limit is {max_deviation_mm:.3g} mm. Export each stack as a separate series."
        )


def _check_no_missing_slice(frames: Sequence[Frame]) -> None:
    """Reject unevenly spaced frames, given in slice order, unless their numbers show that none is missing."""
    gaps = np.diff([frame.origin @ frames[0].normal for frame in frames])
    description = f"its slices are unevenly spaced, from {gaps.min():.3g} to {gaps.max():.3g} mm apart"
    slice_numbers = [frame.slice_number for frame in frames if frame.slice_number is not None]
    if len(set(slice_numbers)) < len(frames):
        raise InputError(
            f"{description}: a slice is missing, or the spacing changes, and InstanceNumber is absent or repeated. "
            "Export the whole series again with its InstanceNumbers."
        )
    # Interleaved echoes number each volume with a constant increment above 1.
    increments = np.diff(sorted(slice_numbers))
    if increments.min() < increments.max():
        padded_gaps = np.pad(gaps, 1, constant_values=np.inf)
        is_wide = gaps > 1.25 * np.minimum(padded_gaps[:-2], padded_gaps[2:])
        is_skipped = np.abs(np.diff(slice_numbers)) > increments.min()
        for index in np.flatnonzero(is_wide & is_skipped):
            raise InputError(
                f"{description}: a slice is missing between InstanceNumbers {slice_numbers[index]} and "
                f"{slice_numbers[index + 1]}. Export the whole series again."
            )
    if gaps.max() > max(_MAX_GAP_MM, _MAX_GAP_TO_MEDIAN_RATIO * np.median(gaps)):
        raise InputError(f"{description}: it holds separate stacks. Export each stack as a separate series.")


def _build_resampled_geometry(frames: Sequence[Frame]) -> Geometry:
    to_ras = LPS_TO_RAS[:3, :3]
    origins = np.array([frame.origin for frame in frames])
    slice_stack = SliceStack((*frames[0].shape, len(frames)), origins @ to_ras, frames[0].pixel_steps @ to_ras)
    check_volume_size(slice_stack.grid_shape)
    return replace(create_validated_geometry(slice_stack.grid_shape, slice_stack.grid_affine), slice_stack=slice_stack)


def build_stack_geometry(frame: Frame, start: np.ndarray, step: np.ndarray, slice_count: int) -> Geometry:
    """Return the grid of `slice_count` slices parallel to `frame`, from `start` in increments of `step` (LPS+ mm)."""
    affine = np.eye(4)
    affine[:3] = np.c_[frame.pixel_steps.T, step, start]
    return create_validated_geometry((*frame.shape, slice_count), LPS_TO_RAS @ affine)
