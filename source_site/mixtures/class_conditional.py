"""Several Gaussian components for each class.

EM fits the components to a sample of the cohort's features. Each component is then pooled like a separate class.
"""

import warnings
from collections.abc import Iterable

import numpy as np
import torch
from numpy.random import Generator
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor

from shared.mixtures.bank import COVARIANCE_RIDGE

_MAX_VOXELS_PER_CLASS = 20_000
_MAX_VOXELS_PER_CROP = 64
_RESERVOIR_CROP_COUNT = _MAX_VOXELS_PER_CLASS // _MAX_VOXELS_PER_CROP


class ClassConditionalMixtures:
    """One Gaussian mixture for each class that has enough voxels.

    Args:
        crops: Each crop's features (voxel_count, feature_count) and labels (voxel_count,). Label -1 is ignored.
        class_count: The number of classes, including the background.
        component_count: The number of components in each mixture.
        rng: The generator for sampling voxels and for initializing EM.
    """

    def __init__(
        self, crops: Iterable[tuple[Tensor, Tensor]], class_count: int, component_count: int, rng: Generator
    ) -> None:
        self.component_count = component_count
        self._mixtures: dict[int, GaussianMixture] = {}
        for class_index, samples in enumerate(_sample_class_features(crops, class_count, rng)):
            if sum(map(len, samples)) >= max(component_count, 2):
                self._mixtures[class_index] = _fit_mixture(np.concatenate(samples).astype(float), component_count, rng)

    def assign_components(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return `label * component_count + most probable component` for each voxel."""
        component_labels = labels * self.component_count
        for class_index, mixture in self._mixtures.items():
            class_mask = labels == class_index
            if class_mask.any():
                component_indices = mixture.predict(features[class_mask].double().numpy())
                component_labels[class_mask] += torch.from_numpy(component_indices).to(component_labels)
        return component_labels


def _sample_class_features(
    crops: Iterable[tuple[Tensor, Tensor]], class_count: int, rng: Generator
) -> list[list[np.ndarray]]:
    """Return feature samples by class, using reservoir sampling so that memory does not grow with the cohort."""
    reservoirs: list[list[np.ndarray]] = [[] for _ in range(class_count)]
    crop_counts = np.zeros(class_count, int)
    for features, labels in crops:
        for class_index in labels[labels >= 0].unique().tolist():
            class_features = features[labels == class_index].float().numpy()
            reservoir = reservoirs[class_index]
            crop_counts[class_index] += 1
            if len(reservoir) < _RESERVOIR_CROP_COUNT:
                reservoir.append(rng.permutation(class_features)[:_MAX_VOXELS_PER_CROP].copy())
            elif (index := rng.integers(crop_counts[class_index])) < len(reservoir):
                reservoir[index] = rng.permutation(class_features)[:_MAX_VOXELS_PER_CROP].copy()
    return reservoirs


def _fit_mixture(features: np.ndarray, component_count: int, rng: Generator) -> GaussianMixture:
    mixture = GaussianMixture(component_count, reg_covar=COVARIANCE_RIDGE, random_state=rng.integers(1 << 31))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return mixture.fit(features)
