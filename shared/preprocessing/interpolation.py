"""Linear interpolation of class probabilities between two grids that cover the same bounding box."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shared.io.scan import Shape
from shared.preprocessing.slabs import split_into_slabs


def iterate_interpolated_slabs(slabs: Iterable[Tensor], slice_count: int, shape: Shape) -> Iterator[Tensor]:
    """Yield consecutive float32 slabs of probabilities on a grid of `shape`.

    Args:
        slabs: Consecutive (classes, slices, rows, columns) probabilities. At most two are in memory at once.
        slice_count: The total number of slices in `slabs`.
        shape: The output grid's (slices, rows, columns).
    """
    for _, probabilities, positions in _iterate_slice_groups(slabs, slice_count, shape):
        yield functional.interpolate(interpolate_axis(probabilities, positions, 1), shape[1:], mode="bilinear")


def interpolate_label_map(slabs: Iterable[Tensor], slice_count: int, shape: Shape) -> np.ndarray:
    """Return the uint8 argmax of `iterate_interpolated_slabs`.

    Only the foreground's bounding box is interpolated: between background voxels, the background stays most probable.
    """
    label_map = np.zeros(shape, np.uint8)
    for slices, probabilities, slice_positions in _iterate_slice_groups(slabs, slice_count, shape):
        is_foreground = (probabilities[1:].amax(0) - probabilities[0]).amax(0).numpy(force=True) > 0
        if not is_foreground.any():
            continue
        rows, input_rows, row_positions = _select_range(np.max(is_foreground, 1), shape[1])
        columns, input_columns, column_positions = _select_range(np.max(is_foreground, 0), shape[2])
        region = probabilities[:, :, input_rows, input_columns]
        # Gathering along the last axis is slowest, so it precedes the rows, which usually multiply the voxel count.
        for axis, positions in ((1, slice_positions), (3, column_positions), (2, row_positions)):
            region = interpolate_axis(region, positions, axis)
        label_map[slices, rows, columns] = compute_argmax(region).numpy(force=True)
    return label_map


def interpolate_axis(volume: Tensor, positions: np.ndarray, axis: int) -> Tensor:
    """Return `volume` at the fractional indices `positions` of `axis`. The result can be a view."""
    if np.array_equal(positions, int(positions[0]) + np.arange(len(positions))):
        return volume.narrow(axis, int(positions[0]), len(positions))
    lower, upper = (
        _gather_axis(volume, torch.from_numpy(indices.astype(np.int64)).to(volume.device), axis)
        for indices in (np.floor(positions), np.ceil(positions))
    )
    weights = torch.from_numpy(positions % 1).to(volume)
    return lower.lerp_(upper, weights.view(-1, *[1] * (volume.ndim - 1 - axis)))


def compute_argmax(scores: Tensor) -> Tensor:
    """Return the argmax over the first axis as uint8. On a CPU it is several times faster than `torch.argmax`."""
    max_scores = scores[0]
    label_map = torch.zeros_like(max_scores, dtype=torch.uint8)
    for class_index in range(1, len(scores)):
        label_map = torch.maximum(label_map, (scores[class_index] > max_scores).view(torch.uint8) * class_index)
        max_scores = torch.maximum(max_scores, scores[class_index])
    return label_map


def _gather_axis(volume: Tensor, indices: Tensor, axis: int) -> Tensor:
    if axis < volume.ndim - 1:
        return volume.index_select(axis, indices)
    return volume.gather(axis, indices.expand(*volume.shape[:-1], -1))  # `index_select` would copy value by value.


def _iterate_slice_groups(
    slabs: Iterable[Tensor], slice_count: int, shape: Shape
) -> Iterator[tuple[slice, Tensor, np.ndarray]]:
    """Yield ranges of output slices, each with the float32 input slices that it needs and its positions among them."""
    positions = _compute_positions(slice_count, shape[0])
    buffer = None
    received_count = 0
    completed_count = 0
    for slab in slabs:
        buffer = slab if buffer is None else torch.cat([buffer[:, -1:], slab], dim=1)
        received_count += slab.shape[1]
        ready_count = int(positions.searchsorted(received_count - 1, side="right"))
        for slices in split_into_slabs((ready_count, len(buffer), *shape[1:]), start=completed_count):
            input_slices, group_positions = _crop_positions(positions[slices] - (received_count - buffer.shape[1]))
            yield slices, buffer[:, input_slices].float(), group_positions
        completed_count = ready_count


def _select_range(is_foreground: np.ndarray, output_size: int) -> tuple[slice, slice, np.ndarray]:
    """Return the non-empty output range that the foreground of one axis can reach, and its `_crop_positions`."""
    positions = _compute_positions(len(is_foreground), output_size)
    first_index, last_index = np.flatnonzero(is_foreground)[[0, -1]]
    start = min(int(positions.searchsorted(first_index - 1)), output_size - 1)
    stop = max(int(positions.searchsorted(last_index + 1)), start + 1)
    return slice(start, stop), *_crop_positions(positions[start:stop])


def _crop_positions(positions: np.ndarray) -> tuple[slice, np.ndarray]:
    """Return the input range that ascending `positions` need, and the positions relative to its start."""
    start = int(positions[0])
    return slice(start, int(np.ceil(positions[-1])) + 1), positions - start


def _compute_positions(input_size: int, output_size: int) -> np.ndarray:
    """Return the center of each output voxel along one axis, as a fractional input index."""
    return ((np.arange(output_size) + 0.5) * input_size / output_size - 0.5).clip(0, input_size - 1)
