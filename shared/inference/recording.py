"""A predictor that keeps its label map while another consumer reads its probabilities."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from shared.inference.predictor import Predictor
from shared.preprocessing.interpolation import compute_argmax


class RecordingPredictor(Predictor):
    """Forwards to `predictor`, and records the most probable classes of the latest image."""

    def __init__(self, predictor: Predictor) -> None:
        self.plan = predictor.plan
        self.device_context = predictor.device_context
        self._predictor = predictor
        self._label_slabs: list[np.ndarray] = []
        self._probability_sums, self._voxel_counts = np.zeros((2, self.plan.class_count))

    def iterate_probability_slabs(self, image: np.ndarray, slice_spacing: float) -> Iterator[Tensor]:
        """Yield the slabs of the wrapped predictor."""
        self._label_slabs = []
        self._probability_sums[:] = self._voxel_counts[:] = 0
        for slab in self._predictor.iterate_probability_slabs(image, slice_spacing):
            labels = compute_argmax(slab).numpy(force=True)
            is_foreground = labels > 0
            probabilities = slab.amax(0).numpy(force=True)[is_foreground]
            self._label_slabs.append(labels)
            self._probability_sums += np.bincount(labels[is_foreground], probabilities, self.plan.class_count)
            self._voxel_counts += np.bincount(labels[is_foreground], minlength=self.plan.class_count)
            yield slab

    def get_label_map(self) -> np.ndarray:
        """Return uint8 (slices, rows, columns) classes for the slabs that were read."""
        return np.concatenate(self._label_slabs)

    def get_mean_probabilities(self) -> np.ndarray:
        """Return each structure's mean probability where it is the most probable class, or 1 if it is nowhere."""
        return np.where(self._voxel_counts, self._probability_sums / self._voxel_counts.clip(1), 1.0)[1:]
