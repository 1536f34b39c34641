"""The sequential test, on scores with the long lower tail of real ones."""

import numpy as np
import pytest

from benchmarks.service.drift import find_alarm_delay

SEEDS = range(10)


def sample_scores(rng, score_count, best_score=96):
    """Return skewed scores with a median 3 points below `best_score`, of which 3% are gross failures."""
    scores = best_score - rng.gamma(3, 1.2, score_count)
    return np.where(rng.random(score_count) < 0.03, rng.uniform(0, 70, score_count), scores).round(1).tolist()


def test_200_unchanged_scores_raise_no_alarm():
    for rng in map(np.random.default_rng, SEEDS):
        assert find_alarm_delay(sample_scores(rng, 50), sample_scores(rng, 200)) is None


def test_fall_of_15_points_raises_alarm_within_10_scores():
    for rng in map(np.random.default_rng, SEEDS):
        assert find_alarm_delay(sample_scores(rng, 50), sample_scores(rng, 10, best_score=81)) in range(1, 11)


@pytest.mark.parametrize(
    ("scores", "expected_delay"),
    [([0.0] * 5 + [95.0] * 20, None), ([0.0] * 6, 6), ([94.6] * 300, None), ([100.0] * 300, None)],
    ids=["five outliers", "six outliers", "negligible fall", "rise"],
)
def test_alarm_after_constant_reference(scores, expected_delay):
    assert find_alarm_delay([95.0] * 50, scores) == expected_delay


def test_slow_decline_raises_alarm():
    rng = np.random.default_rng(0)
    scores = np.array(sample_scores(rng, 2000)) - np.linspace(0, 10, 2000)
    assert find_alarm_delay(sample_scores(rng, 200), scores.tolist()) in range(1, 1500)
