from dataclasses import replace

import numpy as np
import pytest

from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.postprocessing.connected_components import keep_largest_components
from shared.postprocessing.position import PositionPrior

SPACING = (10.0, 10.0, 10.0)
KIDNEY = StructureStatistics(10, np.log(20), 0.2, True, relative_slice_position=0.2)
LIVER = StructureStatistics(10, np.log(100), 0.2, True, relative_slice_position=0.7)
COHORT = CohortStatistics(10, (KIDNEY, LIVER), 10.0, (200.0, 100.0, 100.0))
BESIDE_LIVER = slice(24, 27)
IN_PELVIS = slice(2, 8)


def create_label_map(*kidney_slices):
    """Return a liver with its centroid at slice 35, which puts the kidney's expected centroid at slice 25."""
    label_map = np.zeros((45, 4, 8), np.uint8)
    label_map[32:39, :, :4] = 2
    for slices in kidney_slices:
        label_map[slices, :, 6:] = 1
    return label_map


@pytest.mark.parametrize("strict", [False, True])
def test_component_in_range_is_preferred_to_a_larger_outlier(strict):
    kept = keep_largest_components(create_label_map(BESIDE_LIVER, IN_PELVIS), COHORT, SPACING, strict=strict)
    np.testing.assert_array_equal(kept, create_label_map(BESIDE_LIVER))


def test_largest_component_is_kept_without_position_statistics():
    cohort_without_positions = replace(
        COHORT, structures=(replace(KIDNEY, relative_slice_position=None), replace(LIVER, relative_slice_position=None))
    )
    assert (
        keep_largest_components(create_label_map(BESIDE_LIVER, IN_PELVIS), cohort_without_positions, SPACING)
        == create_label_map(IN_PELVIS)
    ).all()


def test_pelvic_kidney_is_kept_and_flagged_but_removed_in_strict_mode():
    raw = create_label_map(IN_PELVIS, slice(25, 26))
    kept = keep_largest_components(raw, COHORT, SPACING)
    assert (kept == create_label_map(IN_PELVIS)).all()
    assert PositionPrior.from_label_map(kept, COHORT, SPACING[0]).position_outliers.tolist() == [True, False]
    assert (
        keep_largest_components(create_label_map(IN_PELVIS), COHORT, SPACING, strict=True) == create_label_map()
    ).all()


def test_no_position_is_an_outlier_without_the_reference_structure():
    kidney_only = create_label_map(IN_PELVIS) % 2
    assert (keep_largest_components(kidney_only, COHORT, SPACING, strict=True) == kidney_only).all()
    assert not PositionPrior.from_label_map(kidney_only, COHORT, SPACING[0]).position_outliers.any()


@pytest.mark.parametrize("seed", range(5))
def test_result_is_invariant_to_field_of_view_and_slice_spacing(seed):
    padding_before, padding_after, upsampling_factor = np.random.default_rng(seed).integers(1, (60, 60, 5))

    def resample(label_map):
        return np.pad(label_map, ((padding_before, padding_after), (0, 0), (0, 0))).repeat(upsampling_factor, 0)

    kept = keep_largest_components(
        resample(create_label_map(BESIDE_LIVER, IN_PELVIS)), COHORT, (10 / upsampling_factor, 10, 10)
    )
    assert (kept == resample(create_label_map(BESIDE_LIVER))).all()


def test_only_removed_voxels_in_range_are_counted():
    raw = create_label_map(BESIDE_LIVER, IN_PELVIS, slice(20, 21))
    kept = create_label_map(BESIDE_LIVER)
    prior = PositionPrior.from_label_map(kept, COHORT, SPACING[0])
    assert prior.count_removed_voxels_in_range(raw, kept).tolist() == [8, 0]
