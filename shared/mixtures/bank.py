"""The mixture bank: for each anatomical position, a Gaussian mixture of latent features with components by class."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from shared.config.validation import check_condition, check_range
from shared.storage.keys import stored_as, to_stored_dict

MAX_COMPONENTS = 16
COVARIANCE_RIDGE = 1e-3
"""Added to each covariance's diagonal, because a ReLU feature can be constant within a class."""
_MIN_EIGENVALUE = 1e-9


@dataclass(frozen=True, eq=False)
class SufficientStatistics:
    """The float64 sufficient statistics of an array of Gaussians. They are additive over crops, patients and sites."""

    count: np.ndarray
    """The number of samples, (...)."""
    feature_sum: np.ndarray
    """Σz, (..., features)."""
    outer_product_sum: np.ndarray
    """Σzzᵀ, (..., features, features)."""

    @classmethod
    def zeros(cls, *shape: int, feature_count: int) -> "SufficientStatistics":
        """Return the statistics of no samples, for an array of Gaussians with `shape`."""
        return cls(np.zeros(shape), np.zeros((*shape, feature_count)), np.zeros((*shape, feature_count, feature_count)))

    @classmethod
    def from_gaussians(cls, count: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> "SufficientStatistics":
        """Return the statistics of `count` samples that have this mean and covariance."""
        second_moment = covariance + mean[..., :, None] * mean[..., None, :]
        return cls(count, count[..., None] * mean, count[..., None, None] * second_moment)

    @classmethod
    def stack(cls, statistics: Sequence["SufficientStatistics"]) -> "SufficientStatistics":
        """Join `statistics` along a new first axis."""
        return cls(*(np.stack([getattr(item, field.name) for item in statistics]) for field in fields(cls)))

    def accumulate(self, index: int | tuple[int, ...], other: "SufficientStatistics") -> None:
        """Add `other` to the statistics at `index`, in place."""
        self.count[index] += other.count
        self.feature_sum[index] += other.feature_sum
        self.outer_product_sum[index] += other.outer_product_sum

    def __getitem__(self, index: int | tuple[int, ...]) -> "SufficientStatistics":
        return SufficientStatistics(self.count[index], self.feature_sum[index], self.outer_product_sum[index])

    def sum_statistics(self) -> "SufficientStatistics":
        """Return the sum over the first axis."""
        return SufficientStatistics(self.count.sum(0), self.feature_sum.sum(0), self.outer_product_sum.sum(0))

    def estimate_gaussians(self, *, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the maximum-likelihood means and covariances, which is EM's closed form when labels are known.

        `ridge` is added to each covariance's diagonal. A Gaussian without samples is N(0, I).
        """
        count = np.where(self.count > 0, self.count, 1)[..., None]
        mean = self.feature_sum / count
        covariance = self.outer_product_sum / count[..., None] - mean[..., :, None] * mean[..., None, :]
        diagonal = np.where(self.count > 0, ridge, 1)[..., None, None] * np.eye(mean.shape[-1])
        return mean, (covariance + covariance.swapaxes(-1, -2)) / 2 + diagonal


@dataclass(frozen=True, eq=False)
class MixtureBank:
    """Gaussian mixtures by position. Each class has the same number of components, which are consecutive."""

    positions: np.ndarray = field(metadata=stored_as("positions"))
    """(mixtures, 3): the position of each mixture's crops, from 0 to 1 within the foreground bounding box."""
    weights: np.ndarray = field(metadata=stored_as("weights"))
    """(mixtures, components): each component's fraction of the voxels. 0 where the mixture lacks the class."""
    means: np.ndarray = field(metadata=stored_as("means"))
    """(mixtures, components, features)"""
    covariances: np.ndarray = field(metadata=stored_as("covariances"))
    """(mixtures, components, features, features)"""
    patient_counts: np.ndarray = field(metadata=stored_as("patients"))
    """(mixtures, components): the number of patients that each component pools."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return contiguous arrays by stored key."""
        return {key: np.ascontiguousarray(array) for key, array in to_stored_dict(self).items()}

    def validate(self, *, class_count: int, feature_count: int) -> None:
        """Raise ValueError unless the arrays describe valid mixtures with these numbers of classes and features."""
        self._validate_arrays(class_count, feature_count)
        min_weight = self.weights.min()
        check_condition(min_weight >= 0, f"the bank's weights include {min_weight}, expected 0 or more")
        weight_sums = self.weights.sum(1)
        check_condition(
            np.allclose(weight_sums, 1),
            f"the bank's weights sum to between {weight_sums.min()} and {weight_sums.max()}, expected 1 per mixture",
        )
        check_condition(
            np.allclose(self.covariances, self.covariances.swapaxes(-1, -2)),
            "the bank's covariances are asymmetric, expected symmetric positive definite matrices",
        )
        min_eigenvalue = np.linalg.eigvalsh(self.covariances).min()
        check_condition(
            min_eigenvalue > _MIN_EIGENVALUE,
            f"the bank's covariances are not positive definite: an eigenvalue is {min_eigenvalue:.3g}, "
            f"expected above {_MIN_EIGENVALUE}",
        )

    def _validate_arrays(self, class_count: int, feature_count: int) -> None:
        check_condition(
            self.positions.ndim == 2 and len(self.positions) > 0,
            f"the bank's positions have shape {self.positions.shape}, expected (mixtures, 3) with 1 or more mixtures",
        )
        mixture_count = len(self.positions)
        components_per_class = self.weights.size // (mixture_count * class_count)
        check_range("the bank's number of components per class", components_per_class, 1, MAX_COMPONENTS)
        weights_shape = (mixture_count, class_count * components_per_class)
        expected_shapes = {
            "positions": (mixture_count, 3),
            "weights": weights_shape,
            "means": (*weights_shape, feature_count),
            "covariances": (*weights_shape, feature_count, feature_count),
            "patients": weights_shape,
        }
        for key, array in self.to_arrays().items():
            expected_dtype = np.dtype(np.int64 if key == "patients" else np.float64)
            check_condition(
                array.shape == expected_shapes[key],
                f"the bank's {key} have the wrong shape {array.shape}, expected {expected_shapes[key]}",
            )
            check_condition(
                array.dtype == expected_dtype,
                f"the bank's {key} have the wrong type {array.dtype}, expected {expected_dtype}",
            )
            check_condition(np.isfinite(array).all(), f"the bank's {key} are not finite: they contain NaN or infinity")

    def merge_components(self, class_count: int) -> "MixtureBank":
        """Return a bank in which each class's components are merged into one Gaussian by moment matching."""
        if self.weights.shape[1] == class_count:
            return self

        def group_by_class(array: np.ndarray) -> np.ndarray:
            """Reshape (mixtures, components, ...) to (components per class, mixtures, classes, ...)."""
            return np.moveaxis(array.reshape(len(array), class_count, -1, *array.shape[2:]), 2, 0)

        statistics = SufficientStatistics.from_gaussians(
            group_by_class(self.weights), group_by_class(self.means), group_by_class(self.covariances)
        ).sum_statistics()
        means, covariances = statistics.estimate_gaussians(ridge=0.0)
        patient_counts = group_by_class(self.patient_counts).max(0)
        return MixtureBank(self.positions, statistics.count, means, covariances, patient_counts)

    def impute_missing_components(self) -> tuple[np.ndarray, np.ndarray]:
        """Return means and covariances in which each missing component is that component pooled over the bank."""
        pooled = SufficientStatistics.from_gaussians(self.weights, self.means, self.covariances).sum_statistics()
        pooled_means, pooled_covariances = pooled.estimate_gaussians(ridge=0.0)
        is_present = (self.weights > 0)[..., None]
        means = np.where(is_present, self.means, pooled_means)
        covariances = np.where(is_present[..., None], self.covariances, pooled_covariances)
        return means, covariances
