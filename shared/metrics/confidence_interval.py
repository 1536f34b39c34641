"""The confidence interval of a mean metric."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from shared.metrics.segmentation import SegmentationMetrics

Interval = tuple[float, float]


def compute_dice_interval(cases: Sequence[Sequence[SegmentationMetrics]]) -> Interval | None:
    """Return the 95% t-interval of the mean Dice over all structures, or None with fewer than two scored cases."""
    return compute_mean_interval([[metrics.dice for metrics in case] for case in cases], max_value=100.0)


def compute_mean_interval(
    clusters: Sequence[Sequence[float | None]], *, max_value: float = math.inf
) -> Interval | None:
    """Return the 95% t-interval of the mean of all values that are not None, clipped to 0 and `max_value`.

    The errors within a cluster, such as one patient's structures and scans, are correlated, so the standard error
    is cluster-robust. Return None if fewer than two clusters have a value.
    """
    defined_clusters = [values for cluster in clusters if (values := [value for value in cluster if value is not None])]
    cluster_count = len(defined_clusters)
    if cluster_count < 2:
        return None
    sums = np.array([sum(values) for values in defined_clusters])
    value_counts = np.array([len(values) for values in defined_clusters])
    mean = sums.sum() / value_counts.sum()
    residuals = sums - mean * value_counts
    standard_error = np.sqrt(np.square(residuals).sum() * cluster_count / (cluster_count - 1)) / value_counts.sum()
    margin = stdtrit(cluster_count - 1, 0.975) * standard_error
    return max(0.0, float(mean - margin)), min(max_value, float(mean + margin))
