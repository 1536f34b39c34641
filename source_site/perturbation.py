"""Rounding and resampling pooled statistics, as a defense against membership inference.

An exact mean is shifted slightly toward each contributing patient, which reveals membership over many dimensions.
The error added here exceeds any one patient's influence, and is far below the variance that adaptation relies on.
"""

import hashlib
import math
from dataclasses import replace

import numpy as np

from shared.mixtures.bank import COVARIANCE_RIDGE, MixtureBank

_SAMPLES_PER_PATIENT = 2
_MIN_SAMPLES_PER_FEATURE = 4
_MEAN_STEP_IN_STANDARD_ERRORS = 7.0  # Rounding to this step adds an error of about two standard errors.
_LOGARITHMIC_STEP = 1.25


def round_to_two_significant_digits(value: float) -> float:
    """Return, for example, 120.0 for 123.4 and 0.012 for 0.01234."""
    return float(f"{value:.2g}")


def round_logarithmically(value: float) -> float:
    """Return the nearest power of 1.25, to three significant digits, or 0 if `value` is at most 1e-9."""
    if value > 1e-9:
        exponent = round(math.log(value, _LOGARITHMIC_STEP))
        return float(f"{_LOGARITHMIC_STEP**exponent:.3g}")
    return 0.0


def round_mean(mean: float, standard_deviation: float, patient_count: int) -> float:
    """Round `mean` to a step that depends only on released values. `standard_deviation` must already be rounded."""
    relative_step = min(_MEAN_STEP_IN_STANDARD_ERRORS / math.sqrt(patient_count), 1.0)
    step = max(relative_step * standard_deviation, 0.01)
    return round(round(mean / step) * step, 3)


def perturb_mixture_bank(bank: MixtureBank) -> MixtureBank:
    """Return `bank` with each Gaussian refitted to a small sample from itself, and each weight rounded."""
    # The seed is a hash of the exact bank, which is never released, so it is reproducible and secret.
    seed = hashlib.sha256(bank.means.tobytes() + bank.covariances.tobytes()).digest()
    rng = np.random.default_rng(list(seed))
    means = bank.means.copy()
    covariances = bank.covariances.copy()
    feature_count = means.shape[-1]
    for index in zip(*np.nonzero(bank.weights), strict=True):
        sample_count = max(_SAMPLES_PER_PATIENT * bank.patient_counts[index], _MIN_SAMPLES_PER_FEATURE * feature_count)
        samples = rng.multivariate_normal(means[index], covariances[index], sample_count, method="cholesky")
        means[index] = samples.mean(axis=0)
        covariances[index] = np.cov(samples.T) + COVARIANCE_RIDGE * np.eye(feature_count)
    weights = np.vectorize(round_logarithmically)(np.maximum(bank.weights, 1e-8)) * (bank.weights > 0)
    return replace(bank, weights=weights / weights.sum(axis=1, keepdims=True), means=means, covariances=covariances)
