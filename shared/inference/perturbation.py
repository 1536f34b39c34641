"""Inference on a perturbed copy of the image, which shows how stable a network's prediction is."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shared.inference.predictor import Predictor
from shared.preprocessing.slabs import split_into_slabs

_ROTATION_RADIANS = math.radians(10)
_GAMMA = 0.7


class PerturbedPredictor(Predictor):
    """Predicts a gamma-adjusted, rotated copy of the image, and rotates the probabilities back."""

    def __init__(self, predictor: Predictor) -> None:
        self.plan = predictor.plan
        self.device_context = predictor.device_context
        self._predictor = predictor

    def iterate_probability_slabs(self, image: np.ndarray, slice_spacing: float) -> Iterator[Tensor]:
        """Yield the slabs of the wrapped predictor. Corners that the rotation crops have zero for every class."""
        perturbed = np.empty_like(image)
        for slices in split_into_slabs(image.shape[1:]):
            slab = torch.tensor(image[:, slices], dtype=torch.float32)
            perturbed[:, slices] = _rotate_slices(slab.pow(_GAMMA), _ROTATION_RADIANS)
        for slab in self._predictor.iterate_probability_slabs(perturbed, slice_spacing):
            yield _rotate_slices(slab, -_ROTATION_RADIANS)


def _rotate_slices(volume: Tensor, radians: float) -> Tensor:
    """Rotate each slice of (channels, slices, rows, columns) about its center."""
    height, width = volume.shape[2:]
    cosine = math.cos(radians)
    sine = math.sin(radians)
    rotation = torch.tensor([[[cosine, -sine * height / width, 0], [sine * width / height, cosine, 0]]])
    rotation = rotation.to(volume.device, non_blocking=True)
    grid = functional.affine_grid(rotation, [1, 1, height, width], align_corners=False)
    return functional.grid_sample(volume, grid.expand(len(volume), -1, -1, -1), align_corners=False)
