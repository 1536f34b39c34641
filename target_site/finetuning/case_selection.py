"""Choosing cases that are both uncertain and representative, by greedy weighted facility location."""

from collections.abc import Collection, Sequence

import numpy as np
from scipy.spatial.distance import cdist

from shared.config.plan import Plan
from shared.io.scan import Scan
from target_site.quality.schema import CaseQuality

CaseFeatures = tuple[np.ndarray, ...]
"""One vector for each group of features. Each group has the same weight in the distance between two cases."""

_INTENSITY_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
_MAX_SAMPLE_COUNT = 100_000
_UNCERTAINTY_RANGE = (1.0, 50.0)
"""In Dice points. The upper limit keeps a scan of another body part from outweighing the site's usual scans."""


def estimate_uncertainty(quality: CaseQuality) -> float:
    """Return the shortfall of the expected Dice from 100, or that of the quality score for an uncalibrated model."""
    score = quality.expected_dice.value if quality.expected_dice else quality.score or 0
    return float(np.clip(100 - score, *_UNCERTAINTY_RANGE))


def extract_features(scan: Scan, quality: CaseQuality, plan: Plan) -> CaseFeatures:
    """Return the scan's intensity distribution and spacing, and the volume and quality of each predicted structure."""
    quantiles = []
    for channel in scan.voxels:
        stride = max(1, round((channel.size / _MAX_SAMPLE_COUNT) ** (1 / 3)))
        values = np.nan_to_num(channel[::stride, ::stride, ::stride]).ravel()
        values = values[values > values.min()] if np.ptp(values) else values  # The minimum is usually padding.
        low, *inner, high = np.quantile(values, (0.01, *_INTENSITY_QUANTILES, 0.99))
        quantiles += [(value - low) / ((high - low) or 1) for value in inner]
    names = [structure.name for structure in plan.structures]
    return (
        np.r_[quantiles, np.log(np.sort(scan.geometry.spacing)).round(2)],
        np.log1p([quality.volumes_ml.get(name, 0.0) for name in names]),
        np.array([quality.structures.get(name) or 0.0 for name in names]),
    )


def select_cases(
    features: Sequence[CaseFeatures], uncertainties: Sequence[float], count: int, reviewed_indices: Collection[int] = ()
) -> list[int]:
    """Return the indices of at most `count` cases, best first, and none of `reviewed_indices`.

    A case's gain is its own uncertainty times the uncertainty of all cases that it resembles more than any case
    that is reviewed or already selected does.
    """
    similarities = _compute_similarities(features)
    weights = np.array(uncertainties)
    excluded_indices = list(reviewed_indices)
    selected_indices: list[int] = []
    for _ in range(min(count, len(features) - len(excluded_indices))):
        coverage = similarities[excluded_indices].max(axis=0, initial=0)
        gains = weights * ((similarities - coverage).clip(min=0) @ weights)
        gains[excluded_indices] = -1
        selected_indices.append(int(gains.argmax()))
        excluded_indices.append(selected_indices[-1])
    return selected_indices


def _compute_similarities(features: Sequence[CaseFeatures]) -> np.ndarray:
    """Return a Gaussian kernel of the standardized features, with the median squared distance as its bandwidth."""
    squared_distances = np.zeros((len(features), len(features)))
    for group in map(np.stack, zip(*features, strict=True)):
        varying = group[:, np.ptp(group, axis=0) > 0]
        if varying.size:
            standardized = varying / varying.std(axis=0)
            squared_distances += cdist(standardized, standardized, "sqeuclidean") / varying.shape[1]
    positive_distances = squared_distances[squared_distances > 0]
    return np.exp(-squared_distances / (np.median(positive_distances) if positive_distances.size else 1))
