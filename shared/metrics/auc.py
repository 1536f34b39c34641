"""The area under the ROC curve (AUC) of a membership inference attack, and its confidence interval."""

import math
from collections.abc import Sequence

import numpy as np

_Z_SCORE_95 = 1.96


def compute_auc(member_scores: Sequence[float], held_out_scores: Sequence[float]) -> float:
    """Return the probability that a member scores higher than a held-out patient. Ties count as 0.5."""
    return float((np.sign(np.subtract.outer(member_scores, held_out_scores)).mean() + 1) / 2)


def compute_auc_interval(auc: float, member_count: int, held_out_count: int) -> tuple[float, float]:
    """Return Newcombe's 95% score interval. Unlike a bootstrap interval, it has nonzero width at an AUC of 1."""
    theta = np.linspace(0, 1, 2001)  # Candidates for the true AUC.
    size_term = (member_count + held_out_count) / 2 - 1
    variance = theta * (1 - theta) * (1 + size_term * (1 - theta) / (2 - theta) + size_term * theta / (1 + theta))
    margin = _Z_SCORE_95 * np.sqrt(variance) / math.sqrt(member_count * held_out_count)
    interval = theta[np.abs(theta - auc) <= margin + 1e-9]
    return float(interval[0]), float(interval[-1])


def compute_stratified_auc(strata: Sequence[tuple[Sequence[float], Sequence[float]]]) -> float:
    """Return the AUC over the pairs within each stratum, given as (member scores, held-out scores).

    Scores of different models have different scales and offsets, so each model's scores are one stratum.
    """
    pair_counts = [len(member_scores) * len(held_out_scores) for member_scores, held_out_scores in strata]
    return float(np.average([compute_auc(*stratum) for stratum in strata], weights=pair_counts))
