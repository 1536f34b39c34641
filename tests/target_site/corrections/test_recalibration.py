"""Recalibration of the expected Dice."""

import numpy as np
import pytest

from shared.models.store import ModelStore
from target_site.corrections.recalibration import SiteCalibration, recalibrate_estimate
from target_site.corrections.store import CorrectionStore, Prediction
from target_site.quality.schema import CaseQuality, DiceEstimate
from tests.target_site.corrections.test_store import ReviewedScan

ESTIMATE = DiceEstimate(value=80, lower=76, upper=83)
QUALITY = CaseQuality(
    score=90,
    structures={},
    volumes_ml={},
    reasons=(),
    expected_dice=ESTIMATE,
    structure_expected_dice={"liver": ESTIMATE},
)


@pytest.mark.parametrize(("case_count", "expected_value"), [(0, 80), (1, 77), (3, 74), (297, 68.1)])
def test_shift_is_shrunk_for_few_cases(case_count, expected_value):
    assert recalibrate_estimate(ESTIMATE, [(80, 68)] * case_count).value == expected_value


def test_bad_cases_hardly_change_the_estimate_of_a_good_one():
    assert recalibrate_estimate(ESTIMATE, [(30, 60)] * 3).value == pytest.approx(80, abs=0.2)


def test_interval_covers_80_percent_of_a_site_with_bias_and_more_spread():
    true_dice = np.random.default_rng(0).normal(70, 8, 2200)
    estimate = recalibrate_estimate(ESTIMATE, [(80, dice) for dice in true_dice[:200]])
    assert np.mean((estimate.lower < true_dice[200:]) & (true_dice[200:] < estimate.upper)) == pytest.approx(
        0.8, abs=0.05
    )


def test_pairs_use_the_source_estimate_and_recalibration_is_not_compounded(tmp_path):
    store = CorrectionStore(tmp_path)
    shifted_quality = SiteCalibration([(80, 20)], {"liver": [(80, 20)]}).recalibrate_quality(QUALITY)
    for seed, liver_row_count in enumerate((6, None)):
        scan = ReviewedScan(tmp_path, store, seed)
        scan.add(liver_row_count=liver_row_count, prediction=Prediction(scan.build_label_map(), 1, shifted_quality))
    models = ModelStore(tmp_path / "models")

    calibration = SiteCalibration.from_corrections(store, models, 1)

    assert calibration == SiteCalibration([(80, 90), (80, 80)], {"liver": [(80, 80), (80, 80)]})
    assert calibration.recalibrate_quality(shifted_quality).expected_dice.value == 82
    assert SiteCalibration.from_corrections(store, models, 2).recalibrate_quality(shifted_quality) == QUALITY


def test_recalibration_flags_a_case_whose_estimate_falls_and_clears_no_flag():
    lowered = SiteCalibration([(80, 40)] * 3, {}).recalibrate_quality(QUALITY)
    assert lowered.expected_dice.value == 60
    assert lowered.reasons == ("Similar cases needed large corrections",)

    raising_calibration = SiteCalibration([(80, 96)] * 3, {})
    assert raising_calibration.recalibrate_quality(lowered).reasons == ()
    flagged = QUALITY.model_copy(update={"reasons": ("liver is unusually large",)})
    assert raising_calibration.recalibrate_quality(flagged).reasons == flagged.reasons
