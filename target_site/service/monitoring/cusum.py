"""A one-sided rank CUSUM that detects a sustained fall in a sequence of quality scores.

Quality scores are bounded and have a long lower tail, so the test uses each score's rank among earlier scores
instead of its value. The rank fraction p of an unchanged score is uniform whatever the distribution. Page's CUSUM
accumulates the log-likelihood ratio of Beta(a, 1) against that uniform distribution: log(a) + (a − 1) log(p).
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import quantiles
from typing import Self

from shared.storage.schemas import StrictSchema

MIN_REFERENCE_COUNT = 20
"""The number of scores that are collected before testing starts."""
_MAX_REFERENCE_COUNT = 200
"""The reference is then frozen. A sliding window would follow a slow decline, and never detect it."""
_SCORE_TOLERANCE = 0.5
"""A score is ranked as if it were this many points higher, so a smaller fall is not drift however long it lasts."""
_BETA_SHAPE = 0.35
_MIN_RANK_FRACTION = 0.02
"""Limits one score's contribution to 1.49, so an alarm needs at least six low scores."""
ALARM_THRESHOLD = 7.5
_MAX_OUTLIER_FRACTION = 0.06
"""Failures that are more frequent than this are the scanner's normal state, and stay in the reference."""


def remove_low_outliers(scores: Sequence[float]) -> list[float]:
    """Drop the lowest scores beyond Tukey's outer fence. A few failed cases would make a large fall rank as usual."""
    sorted_scores = sorted(scores)
    lower_quartile, _, upper_quartile = quantiles(sorted_scores)
    outlier_count = bisect_left(sorted_scores, lower_quartile - 3 * (upper_quartile - lower_quartile))
    return sorted_scores[min(outlier_count, int(_MAX_OUTLIER_FRACTION * len(scores))) :]


def compute_log_likelihood_ratio(score: float, reference_scores: Sequence[float]) -> float:
    """Return the evidence that `score` comes from a lower distribution than `reference_scores`."""
    sorted_scores = remove_low_outliers(reference_scores)
    rank = 1 + bisect_right(sorted_scores, score + _SCORE_TOLERANCE)
    rank_fraction = max(rank / (len(sorted_scores) + 1), _MIN_RANK_FRACTION)
    return math.log(_BETA_SHAPE) + (_BETA_SHAPE - 1) * math.log(rank_fraction)


class RankCusum(StrictSchema):
    """The immutable state of the test. An alarm starts at `ALARM_THRESHOLD`, and ends when the statistic is 0 again."""

    reference_scores: tuple[float, ...] = ()
    recent_scores: tuple[float, ...] = ()
    """The scores since the statistic was last 0. They join the reference only if they cause no alarm."""
    statistic: float = 0.0
    is_alarm: bool = False

    def add_score(self, score: float) -> Self:
        """Return the state after observing `score`."""
        statistic = 0.0
        if len(self.reference_scores) >= MIN_REFERENCE_COUNT:
            statistic = self.statistic + compute_log_likelihood_ratio(score, self.reference_scores)
        recent_scores = (*self.recent_scores, score)[-_MAX_REFERENCE_COUNT:]
        if statistic <= 0:
            reference_scores = self.reference_scores if self.is_alarm else self.reference_scores + recent_scores
            return type(self)(reference_scores=reference_scores[:_MAX_REFERENCE_COUNT])
        return type(self)(
            reference_scores=self.reference_scores,
            recent_scores=recent_scores,
            statistic=min(statistic, ALARM_THRESHOLD),  # Otherwise recovery would take as long as the drift lasted.
            is_alarm=self.is_alarm or statistic >= ALARM_THRESHOLD,
        )
