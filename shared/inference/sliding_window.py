"""Sliding-window inference with Gaussian blending."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shared.config.plan import Plan
from shared.inference.cpu_kernels import prepare_network
from shared.inference.predictor import Predictor
from shared.networks.segmenter import Segmenter
from shared.runtime.device import DeviceContext
from shared.runtime.heap import HeapTrimmer

_MAX_WINDOW_SCALE = {2: 2.0, 3: 1.5}  # By dimension count. A window has at most four times the voxels of a patch.
_BATCH_VOXELS = {"cpu": 1 << 18, "cuda": 1 << 22}

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Tiling:
    """Windows that cover a preprocessed image. An axis that is shorter than the window is padded."""

    shape: tuple[int, ...]
    window: tuple[int, ...]
    """(slices, rows, columns), with one slice for a 2D network."""
    overlap: float

    @classmethod
    def for_network(cls, shape: tuple[int, ...], network: Segmenter, overlap: float) -> "Tiling":
        """Return the tiling of `shape`. Along an axis slightly longer than the patch, one window replaces several."""
        plan = network.plan
        window = list(plan.patch_size)
        if network.accepts_larger_windows:
            for axis, image_side in enumerate(shape[-plan.dimension_count :]):
                if window[axis] < image_side <= _MAX_WINDOW_SCALE[plan.dimension_count] * window[axis]:
                    total_stride = plan.network.total_stride[axis]
                    window[axis] = math.ceil(image_side / total_stride) * total_stride
        return cls(shape, (1, *window)[-3:], overlap)

    def list_windows(self, slice_indices: Sequence[int] | None = None) -> list[Box]:
        """Return each window's index ranges. A window that is larger than the image extends past both ends.

        `slice_indices` selects the slices of a 2D network.
        """
        ranges_by_axis = []
        for image_side, window_side in zip(self.shape, self.window, strict=True):
            last_start = image_side - window_side
            window_count = math.ceil(last_start / max(1, window_side * (1 - self.overlap))) + 1
            starts = np.linspace(0, last_start, window_count).round() if last_start > 0 else [last_start // 2]
            ranges_by_axis.append([slice(int(start), int(start) + window_side) for start in starts])
        if slice_indices is not None:
            ranges_by_axis[0] = [slice(index, index + 1) for index in slice_indices]
        return list(product(*ranges_by_axis))

    def clip_window(self, box: Box) -> tuple[Box, Box]:
        """Return the part of `box` that is inside the image, in image coordinates and in window coordinates."""
        image_box = []
        window_box = []
        for axis_range, image_side in zip(box, self.shape, strict=True):
            start = max(axis_range.start, 0)
            stop = min(axis_range.stop, image_side)
            image_box.append(slice(start, stop))
            window_box.append(slice(start - axis_range.start, stop - axis_range.start))
        return tuple(image_box), tuple(window_box)


def iterate_window_batches(
    image: np.ndarray | Tensor,
    slice_spacing: float,
    tiling: Tiling,
    plan: Plan,
    device_context: DeviceContext,
    selected_slices: Sequence[int] | None = None,
) -> Iterator[tuple[list[Box], Tensor]]:
    """Yield boxes and their network inputs. As in training, end slices repeat and rows and columns are zero-padded."""
    volume = device_context.copy_to_device_async(image)
    boxes = tiling.list_windows(selected_slices)
    slice_offsets = (plan.compute_neighbor_offsets(slice_spacing)[:, None] + np.arange(tiling.window[0])).ravel()
    first_slices = np.array([box[0].start for box in boxes])
    clipped_indices = (first_slices[:, None] + slice_offsets).clip(0, tiling.shape[0] - 1)
    slice_indices = device_context.copy_to_device_async(clipped_indices)
    row_count, column_count = tiling.window[1:]

    def extract_window(index: int) -> Tensor:
        image_box, window_box = tiling.clip_window(boxes[index])
        rows, columns = window_box[1:]
        padding = (columns.start, column_count - columns.stop, rows.start, row_count - rows.stop)
        return functional.pad(volume[:, slice_indices[index], image_box[1], image_box[2]], padding)

    batch_size = max(1, _BATCH_VOXELS[device_context.device.type] // math.prod(tiling.window))
    for start in range(0, len(boxes), batch_size):
        stop = min(start + batch_size, len(boxes))
        windows = torch.stack([extract_window(index) for index in range(start, stop)]).float()
        if plan.dimension_count == 2:
            windows = windows.flatten(1, 2)
        yield boxes[start:stop], device_context.move_batch_to_device(windows)


class SlidingWindowPredictor(Predictor):
    """Predicts every voxel with an inference-only copy of one network.

    Args:
        network: The network to copy.
        device_context: The device and precision.
        overlap: The fraction that adjacent windows share.
        quantize: Compute in int8 instead of float32, where `prepare_network` can.
    """

    def __init__(
        self, network: Segmenter, device_context: DeviceContext, *, overlap: float = 0.5, quantize: bool = False
    ) -> None:
        self.plan = network.plan
        self.device_context = device_context
        self.overlap = overlap
        self._network = prepare_network(network, device_context, quantize=quantize)
        self._heap_trimmer = HeapTrimmer()

    @torch.no_grad()
    def iterate_probability_slabs(
        self, image: np.ndarray | Tensor, slice_spacing: float, slice_indices: Sequence[int] | None = None
    ) -> Iterator[Tensor]:
        """Yield each slab (classes, slices, rows, columns) as soon as no later window overlaps it.

        With `slice_indices`, which must ascend and need a 2D network, the slabs hold only those slices.
        """
        tiling = Tiling.for_network(image.shape[1:], self._network, self.overlap)
        batches = iterate_window_batches(image, slice_spacing, tiling, self.plan, self.device_context, slice_indices)
        predictions = ((boxes, self._predict_batch(images, tiling)) for boxes, images in batches)
        if tiling.window[0] == 1 and len(tiling.list_windows([0])) == 1:  # Each window is a whole slice.
            for boxes, probabilities in predictions:
                _, rows, columns = tiling.clip_window(boxes[0])[1]
                yield probabilities[:, :, 0, rows, columns].transpose(0, 1)
        else:
            yield from self._blend_windows(predictions, tiling, slice_indices)

    def _predict_batch(self, images: Tensor, tiling: Tiling) -> Tensor:
        """Return float32 probabilities (batch, classes, *window)."""
        self._heap_trimmer.trim_if_grown()
        with self.device_context.autocast():
            logits = self._network(images)
        logits = logits.to(torch.float32).contiguous()
        return logits.softmax(1).view(len(images), -1, *tiling.window)

    def _blend_windows(
        self, predictions: Iterator[tuple[list[Box], Tensor]], tiling: Tiling, slice_indices: Sequence[int] | None
    ) -> Iterator[Tensor]:
        output_slices = np.arange(tiling.shape[0]) if slice_indices is None else np.array(slice_indices)
        importance_map = self.device_context.copy_to_device_async(_build_gaussian_importance_map(tiling.window))
        accumulator = importance_map.new_zeros(self.plan.class_count, 0, *tiling.shape[1:])
        for boxes, batch_probabilities in predictions:
            # The accumulator holds the first of the remaining `output_slices`.
            if finished_slice_count := int(output_slices.searchsorted(boxes[0][0].start)):
                yield _normalize_probabilities(accumulator[:, :finished_slice_count])
                accumulator = accumulator[:, finished_slice_count:]
                output_slices = output_slices[finished_slice_count:]
            missing_slice_count = int(output_slices.searchsorted(boxes[-1][0].stop)) - accumulator.shape[1]
            if missing_slice_count > 0:
                accumulator = functional.pad(accumulator, (0, 0, 0, 0, 0, missing_slice_count))
            for box, probabilities in zip(boxes, batch_probabilities, strict=True):
                (slices, rows, columns), window_box = tiling.clip_window(box)
                start, stop = output_slices.searchsorted((slices.start, slices.stop))
                weighted_sums = accumulator[:, start:stop, rows, columns]
                weighted_sums.addcmul_(probabilities[:, *window_box], importance_map[window_box])
        yield _normalize_probabilities(accumulator)


def _normalize_probabilities(weighted_sums: Tensor) -> Tensor:
    return weighted_sums / weighted_sums.sum(0)


def _build_gaussian_importance_map(window: tuple[int, ...]) -> Tensor:
    """Return blending weights that decrease toward a window's edges, where the network has the least context."""
    profiles = [torch.exp(-0.5 * ((torch.arange(side) - (side - 1) / 2) / (side / 6)) ** 2) for side in window]
    return reduce(lambda outer, inner: outer[..., None] * inner, profiles)
