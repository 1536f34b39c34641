"""Inference within the bounding box of the body."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from shared.augmentation.intensity import AIR_INTENSITY
from shared.inference.predictor import Predictor


class BodyCropPredictor(Predictor):
    """Predicts the rows and columns that hold a voxel brighter than air, and at least one patch.

    The rest is background.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.plan = predictor.plan
        self.device_context = predictor.device_context
        self._predictor = predictor

    def iterate_probability_slabs(self, image: np.ndarray, slice_spacing: float) -> Iterator[Tensor]:
        """Yield slabs of (classes, slices, rows, columns) probabilities on the grid of `image`."""
        is_body = (torch.as_tensor(image).amax((0, 1)) > AIR_INTENSITY).numpy()  # NumPy is slow in float16.
        patch_size, strides = self.plan.patch_size[-2:], self.plan.network.total_stride[-2:]
        ranges = list(map(select_body_range, (np.max(is_body, 1), np.max(is_body, 0)), patch_size, strides))
        padding = [
            (max(0, -part.start), max(0, part.stop - side)) for part, side in zip(ranges, is_body.shape, strict=True)
        ]
        rows, columns = (slice(max(0, part.start), part.stop) for part in ranges)
        body = image[:, :, rows, columns]
        if body.shape == image.shape:
            yield from self._predictor.iterate_probability_slabs(image, slice_spacing)
            return
        for slab in self._predictor.iterate_probability_slabs(np.pad(body, [(0, 0), (0, 0), *padding]), slice_spacing):
            full_slab = slab.new_zeros(*slab.shape[:2], *image.shape[2:])
            full_slab[0] = 1
            body_slab = slab.narrow(2, padding[0][0], body.shape[2]).narrow(3, padding[1][0], body.shape[3])
            full_slab[:, :, rows, columns] = body_slab
            yield full_slab


def select_body_range(is_body: np.ndarray, patch_side: int, stride: int) -> range:
    """Return the indices of one axis to predict. They can extend past the image, as the uncropped window does.

    That window loses whole multiples of the network's `stride`. Another shift would change every voxel's result.
    """
    side = len(is_body)
    if side <= patch_side or not is_body.any():
        return range(side)
    window_start = (side - math.ceil(side / stride) * stride) // 2
    first_index, last_index = np.flatnonzero(is_body)[[0, -1]].tolist()
    start = first_index - (first_index - window_start) % stride
    stop = start + math.ceil((last_index + 1 - start) / stride) * stride
    while stop - start < patch_side:  # Extend the end that leaves more of the image out.
        start, stop = (start - stride, stop) if start > side - stop else (start, stop + stride)
    return range(side) if start <= 0 and stop >= side else range(start, stop)
