"""The interface through which both sites run inference."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shared.config.plan import Plan
from shared.preprocessing.interpolation import compute_argmax
from shared.runtime.device import DeviceContext


class Predictor(Protocol):
    """Segments preprocessed images. An implementation that subclasses this inherits `predict_label_map`."""

    plan: Plan
    """Defines the preprocessing of the input and the classes of the output."""
    device_context: DeviceContext

    def iterate_probability_slabs(self, image: np.ndarray, slice_spacing: float) -> Iterator[Tensor]:
        """Yield the class probabilities of `image` in consecutive slabs of slices, which bounds memory use.

        Args:
            image: (channels, slices, rows, columns), preprocessed according to `plan`.
            slice_spacing: The distance between the slices of `image`, in mm.

        Yields:
            float32 (classes, slab slices, rows, columns) on the device. Slabs can differ in thickness, and
            together cover each slice once.
        """

    def predict_label_map(self, image: np.ndarray, slice_spacing: float) -> np.ndarray:
        """Return the most probable class of each voxel, as uint8 (slices, rows, columns)."""
        slabs = self.iterate_probability_slabs(image, slice_spacing)
        return torch.cat([compute_argmax(slab) for slab in slabs]).numpy(force=True)
