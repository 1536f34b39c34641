from dataclasses import replace

import nibabel
import numpy as np
import pytest
from scipy import stats

import segbridge
from shared.config.calibration import DiceCalibration
from shared.config.cohort import StructureStatistics
from shared.models.loading import load_model
from shared.postprocessing.connected_components import keep_largest_components
from shared.preprocessing.preprocessed_case import save_array
from target_site.quality.case_quality import estimate_case_quality
from target_site.quality.indicators import QualityIndicators, compute_quality_indicators, compute_volume_plausibility
from target_site.quality.schema import DiceEstimate
from target_site.quality.volumes import StructureVolumes
from tests.helpers import save_nifti

CALIBRATION = DiceCalibration(10, -10.0, 1.1, structure_errors=(-1.0, 0.5), case_errors=(-0.5, 0.2))
ONES = np.ones(4)


@pytest.fixture(scope="module")
def model(original_sites):
    return load_model(original_sites.source.model_in_use())


def create_indicators(agreement, **overrides):
    return replace(QualityIndicators(ONES, agreement * ONES, ONES, ONES, ONES), **overrides)


def estimate_quality(indicators, model, confidences=ONES):
    return estimate_case_quality(indicators, confidences, StructureVolumes(indicators.volumes_ml, 0 * ONES), model)


def measure_case(task, case):
    """Return the indicators of the source network's prediction, as if another network agreed with it exactly."""
    raw_label_map = task.get_prediction_cache(task.source_network()).get_raw_prediction(case)
    label_map = keep_largest_components(raw_label_map, task.source.cohort, case.spacing)
    return compute_quality_indicators(label_map, [label_map], case.load_image(), case.spacing, task.source.cohort)


def test_air_lowers_the_score_and_is_excluded_from_pseudo_labels(target, ct_data, tmp_path):
    def check_task(task):
        network = task.source_network()
        case = task.cases[0]
        cache = task.get_prediction_cache(network)
        organ_mask = cache.get_raw_prediction(case) == 1
        image = np.array(case.load_image())
        air_mask = organ_mask & (np.cumsum(organ_mask).reshape(organ_mask.shape) <= 0.3 * organ_mask.sum())
        image[:, air_mask] = 0
        # The file name is unchanged, so the cached prediction is reused, and it now covers the air.
        case = replace(case, image_file=save_array(tmp_path / "holed" / case.image_file.name, image))
        labels = replace(task, cases=[case]).labelled_by(network, "Pseudo-labeling").cases[0].load_label_map()
        assert not labels[air_mask].any() and (labels[organ_mask & ~air_mask] == 1).mean() > 0.9
        scores = estimate_quality(measure_case(task, case), task.source).structures
        assert next(iter(scores.values())) == pytest.approx(70, abs=3)
        return network

    target.adapt(ct_data, method=check_task)


def test_position_outlier_is_flagged_and_excluded_from_pseudo_labels(target, ct_data):
    def check_task(task):
        liver, kidney, *other_structures = task.source.cohort.structures
        shifted_structures = (
            replace(liver, relative_slice_position=0.0),
            replace(kidney, relative_slice_position=1.0),
            *(replace(structure, relative_slice_position=None) for structure in other_structures),
        )
        source = replace(task.source, cohort=replace(task.source.cohort, structures=shifted_structures))
        task = replace(task, source=source, cases=task.cases[:1])
        network = task.source_network()
        indicators = measure_case(task, task.cases[0])
        for model in (source, replace(source, calibration=CALIBRATION)):
            assert estimate_quality(indicators, model).reasons[0] == "label_2 lies far from its usual place"
        assert np.unique(task.labelled_by(network, "Pseudo-labeling").cases[0].load_label_map()).tolist() == [
            0,
            1,
            3,
            4,
        ]
        return network

    target.adapt(ct_data, method=check_task)


def test_quality_score_correlates_with_true_dice(target, ct_data, tmp_path):
    for index, path in enumerate(sorted((ct_data / "imagesTr").iterdir())):
        image = nibabel.load(path)
        noisy = image.get_fdata() + np.random.default_rng(index).normal(0, 12 * index, image.shape)
        save_nifti(tmp_path / "in" / path.name, noisy.astype(np.float32), image.affine)
    quality = target.predict(tmp_path / "in", tmp_path / "out").quality
    scores = segbridge.evaluate(tmp_path / "out", ct_data / "labelsTr").cases
    dice = [np.mean([score.dice for score in scores[case].values()]) for case in quality]
    assert stats.spearmanr(dice, [case_quality.score for case_quality in quality.values()]).statistic > 0.7
    assert target.predict(tmp_path / "in", tmp_path / "out").quality == quality


def test_volume_plausibility_decays_far_from_the_cohort_mean():
    statistics = StructureStatistics(20, np.log(150), 0.25, is_single_component=True)
    assert [compute_volume_plausibility(volume, statistics) for volume in (100, 150, 240)] == [1, 1, 1]
    assert max(compute_volume_plausibility(volume, statistics) for volume in (15, 1500)) < 0.01


def test_not_found_is_reported_only_for_a_structure_that_the_result_lacks(model):
    preprocessed_ml = np.array([1.0, 0.0, 1.0, 1.0])
    indicators = create_indicators(100, volumes_ml=preprocessed_ml, volume_plausibility=preprocessed_ml)
    quality = estimate_case_quality(indicators, ONES, StructureVolumes(np.array([1, 0.2, 0, 1]), 0 * ONES), model)
    assert sorted(quality.reasons) == ["label_2 is unusually small", "label_3 was not found"]


def test_uncalibrated_score_is_scaled_by_the_mean_probability_and_is_no_estimate(model):
    quality = estimate_quality(create_indicators(100), model, np.array([0.55, 1, 1, 1]))
    assert list(quality.structures.values())[:2] == [55, 100]
    assert quality.reasons == ("label_1 has an uncertain outline",)
    assert (quality.expected_dice, quality.structure_expected_dice) == (None, {})


def test_calibrated_score_is_the_expected_dice_with_an_interval(model):
    quality = estimate_quality(create_indicators(np.array([100, 100, 80, 80])), replace(model, calibration=CALIBRATION))
    assert quality.score == 89
    assert quality.expected_dice == DiceEstimate(value=89, lower=83.5, upper=91.2)
    assert quality.structure_expected_dice["label_1"] == DiceEstimate(value=100, lower=95, upper=100)
    assert quality.structure_expected_dice["label_3"] == DiceEstimate(value=78, lower=56, upper=89)


def test_missing_organ_has_an_expected_dice_of_zero_even_if_every_network_misses_it(model):
    is_found = np.array([1.0, 0, 1, 1])
    indicators = create_indicators(np.array([95, np.nan, 95, 95]), volumes_ml=is_found, volume_plausibility=is_found)
    quality = estimate_quality(indicators, replace(model, calibration=CALIBRATION))
    assert quality.structure_expected_dice["label_2"] == DiceEstimate(value=0, lower=0, upper=0)
    assert quality.reasons == ("label_2 was not found",)


@pytest.mark.parametrize(
    ("agreement", "calibration", "is_flagged"),
    [(84, None, True), (86, None, False), (72, CALIBRATION, True), (84, CALIBRATION, False)],
)
def test_case_is_flagged_below_the_threshold(model, agreement, calibration, is_flagged):
    quality = estimate_quality(create_indicators(agreement), replace(model, calibration=calibration))
    assert bool(quality.reasons) == is_flagged
