import math

import numpy as np
import pytest
import torch

from shared.networks.averaging import average_networks
from shared.networks.segmenter import Segmenter
from target_site.adaptation.evaluator import ModelEvaluator
from target_site.adaptation.selection import ModelSelector, compute_gain_p_value
from tests.helpers import create_tiny_plan


def test_p_value_matches_the_closed_form_for_three_scans():
    differences = np.array([1.0, 2.0, 4.0])
    statistic = differences.mean() / (differences.std(ddof=1) / math.sqrt(3))
    expected = 0.5 - statistic / (2 * math.sqrt(2 + statistic**2))
    reference_scores = np.array([20.0, 90.0, 55.0])
    assert compute_gain_p_value(reference_scores + differences, reference_scores) == pytest.approx(expected)


def test_noise_is_accepted_at_about_the_significance_level():
    scores = np.random.default_rng(0).normal(80, 5, (400, 2, 12))
    assert 0.02 < np.mean([compute_gain_p_value(*pair) < 0.05 for pair in scores]) < 0.08


@pytest.mark.parametrize(("scores", "reference_scores"), [([99], [10]), ([80, 70], [80, 70]), ([np.nan], [np.nan])])
def test_one_scan_or_no_difference_is_no_evidence(scores, reference_scores):
    assert compute_gain_p_value(np.array(scores), np.array(reference_scores)) == 1


def test_average_is_halfway_and_leaves_its_inputs_unchanged():
    first, second = (Segmenter(create_tiny_plan(), seed=seed) for seed in range(2))
    expected = (first.classifier.weight + second.classifier.weight) / 2
    torch.testing.assert_close(average_networks([first, second]).classifier.weight, expected)
    assert torch.equal(first.classifier.weight, Segmenter(create_tiny_plan()).classifier.weight)


@pytest.mark.parametrize(
    ("gains", "averaged_gains", "expected_name"),
    [
        ([1, 2, 1, 2], None, "tuned"),
        ([30, -9, -9, -9], [2, 0, 0, 0], "tuned, averaged"),
        ([30, -9, -9, -9], [-2, 0, 0, 0], "none"),
        ([-1, 1, -1, 0], None, "none"),
    ],
)
def test_inconclusive_gain_is_averaged_or_dropped(target, ct_data, monkeypatch, gains, averaged_gains, expected_name):
    gains_by_name = {"none": 0, "tuned": gains, "tuned, averaged": averaged_gains}
    monkeypatch.setattr(
        ModelEvaluator, "compute_sample_scores", lambda _, name: np.array([60, 70, 80, 90]) + gains_by_name[name]
    )

    def check_task(task):
        selector = ModelSelector(task)
        selector.evaluate_candidate("tuned", task.source_network(), is_chained=True)
        result = selector.get_result()
        assert [candidate.name for candidate in result.candidates if candidate.is_selected] == [expected_name]
        return result.network

    target.adapt(next((ct_data / "imagesTr").iterdir()), method=check_task)
