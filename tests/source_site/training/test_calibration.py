import numpy as np
import pytest

from shared.config.calibration import DiceCalibration, compute_error_scale
from source_site.training.calibration import average_calibrations, fit_calibration


def simulate_measurements(seed):
    rng = np.random.default_rng(seed)
    agreement = rng.uniform(50, 95, (500, 3))
    true_mean = 0.8 * agreement + 12
    return np.stack([agreement, true_mean + rng.normal(0, 0.2, agreement.shape) * (100 - true_mean)], axis=2)


def test_fit_recovers_the_line_and_its_intervals_cover_new_cases():
    calibration = fit_calibration(simulate_measurements(seed=0), patient_count=20)
    assert calibration.estimate_dice(np.array([60, 90])) == pytest.approx([60, 84], abs=1.5)
    agreement, dice = np.moveaxis(simulate_measurements(seed=1), 2, 0)
    expected = calibration.estimate_dice(agreement)
    for (lower, upper), estimates, truths in (
        (calibration.structure_errors, expected, dice),
        (calibration.case_errors, expected.mean(axis=1), dice.mean(axis=1)),
    ):
        errors = (truths - estimates) / compute_error_scale(estimates)
        assert np.mean((lower <= errors) & (errors <= upper)) == pytest.approx(0.8, abs=0.06)


def test_average_has_the_mean_estimate_and_covers_both_intervals():
    pessimistic = DiceCalibration(17, 2, 0.8, (-0.5, 0.4), (-0.3, 0.6))
    optimistic = DiceCalibration(12, 40, 0.6, (-0.2, 0.7), (-0.4, 0.1))
    average = average_calibrations([pessimistic, optimistic])
    assert average.estimate_dice(np.array([50, 90])) == pytest.approx([(42 + 70) / 2, (74 + 94) / 2])
    assert (average.patient_count, average.structure_errors, average.case_errors) == (12, (-0.5, 0.7), (-0.4, 0.6))


def test_absent_structures_do_not_change_the_fit():
    measurements = simulate_measurements(seed=0)
    padded = np.pad(measurements, ((0, 5), (0, 1), (0, 0)), constant_values=np.nan)
    assert fit_calibration(padded, patient_count=20) == fit_calibration(measurements, patient_count=20)


@pytest.mark.parametrize("pairs", [[(np.nan, np.nan)], [(50, 10), (50, 90)], [(20, 90), (90, 20)]])
def test_agreement_that_predicts_nothing_gives_no_calibration(pairs):
    assert fit_calibration(np.array(pairs, float)[:, None], patient_count=20) is None


@pytest.mark.parametrize("arguments", [(0, 0, 1, (0, 0)), (10, 0, -1, (0, 0)), (10, 0, 1, (1, -1))])
def test_calibration_from_a_bundle_is_validated(arguments):
    with pytest.raises(ValueError, match="expected"):
        DiceCalibration(*arguments, case_errors=(0, 0))
