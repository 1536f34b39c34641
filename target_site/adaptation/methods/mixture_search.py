"""Find the mixture of the source's bank that best explains a target crop, and sample from it."""

import numpy as np
from numpy.random import Generator

from shared.mixtures.bank import MixtureBank, SufficientStatistics

_MIN_CLASS_WEIGHT = 1e-4
"""The weight that the search assumes for a class that a mixture lacks."""


class MixtureSearch:
    """Searches with one Gaussian per class, and samples from all components of a class.

    Attributes:
        bank: The source's bank, with the components of each class merged into one.
    """

    def __init__(self, bank: MixtureBank, class_count: int) -> None:
        self.bank = bank.merge_components(class_count)
        self._component_means, component_covariances = bank.impute_missing_components()
        self._cholesky_factors = np.linalg.cholesky(component_covariances)
        weights = bank.weights.reshape(len(bank.weights), class_count, -1)
        imputed_weights = np.where(weights.any(-1, keepdims=True), weights, weights.sum(0) + 1e-12)
        self._component_probabilities = imputed_weights / imputed_weights.sum(-1, keepdims=True)

        means, covariances = self.bank.impute_missing_components()
        precisions = np.linalg.inv(covariances)
        linear_terms = np.einsum("mcij,mcj->mci", precisions, means)
        constant_terms = np.log(np.maximum(self.bank.weights, _MIN_CLASS_WEIGHT)) - 0.5 * (
            (linear_terms * means).sum(-1) + np.linalg.slogdet(2 * np.pi * covariances).logabsdet
        )
        self._coefficients = _flatten_statistics(SufficientStatistics(constant_terms, linear_terms, -0.5 * precisions))

    def compute_log_likelihoods(self, crop: SufficientStatistics) -> np.ndarray:
        """Return the mean log-likelihood of a crop's voxels and their classes under each mixture.

        It is linear in the crop's sufficient statistics, so one matrix product scores the whole bank.
        """
        return self._coefficients @ _flatten_statistics(crop) / max(crop.count.sum(), 1)

    def find_best_mixture(self, crop: SufficientStatistics, position: np.ndarray, *, search_radius: float) -> int:
        """Return the most likely mixture that is at most `search_radius` farther from `position` than the nearest."""
        distances = np.abs(self.bank.positions - position).max(axis=1)
        is_in_radius = distances <= distances.min() + search_radius
        return int(np.where(is_in_radius, self.compute_log_likelihoods(crop), -np.inf).argmax())

    def sample_features(self, mixture_index: int, labels: np.ndarray, rng: Generator) -> np.ndarray:
        """Sample one point for each of `labels` from that class's components, as float32 (points, features)."""
        points = rng.standard_normal((len(labels), self._component_means.shape[-1]), np.float32)
        component_indices = labels
        components_per_class = self._component_probabilities.shape[-1]
        if components_per_class > 1:
            cumulative_probabilities = self._component_probabilities[mixture_index].cumsum(-1)[labels, :-1]
            offsets = (rng.random((len(labels), 1)) > cumulative_probabilities).sum(1)
            component_indices = labels * components_per_class + offsets
        for component_index in np.unique(component_indices):
            mask = component_indices == component_index
            cholesky_factor = self._cholesky_factors[mixture_index, component_index]
            points[mask] = points[mask] @ cholesky_factor.T + self._component_means[mixture_index, component_index]
        return points


def _flatten_statistics(statistics: SufficientStatistics) -> np.ndarray:
    """Concatenate the statistics of all classes along the last axis, keeping any leading axes."""
    leading_shape = statistics.count.shape[:-1]
    arrays = (statistics.count, statistics.feature_sum, statistics.outer_product_sum)
    return np.concatenate([array.reshape(*leading_shape, -1) for array in arrays], -1)
