"""Aggregated member statistics equal the statistics of the combined patients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segbridge import InputError
from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.config.structure import Structure, StructureCode
from shared.mixtures.bank import MixtureBank
from source_site.federation import aggregation
from source_site.federation.messages import DatasetSummary
from source_site.federation.rounds import split_steps_into_rounds
from source_site.training.presets import PRESETS
from tests.helpers import AXIAL_DIRECTIONS

SAMPLE_COUNTS = st.lists(st.integers(10, 60), min_size=2, max_size=5)


def generate_samples(sample_counts):
    return [
        np.random.default_rng(index).normal(index, index + 1, (sample_count, 3))
        for index, sample_count in enumerate(sample_counts)
    ]


@given(SAMPLE_COUNTS)
def test_aggregated_statistics_match_combined_samples(sample_counts):
    groups = generate_samples(sample_counts)
    all_samples = np.concatenate(groups)
    batch_norm_arrays = aggregation.aggregate_batch_norm_statistics(
        [{"a.running_mean": group.mean(0), "a.running_var": group.var(0)} for group in groups], sample_counts
    )
    np.testing.assert_allclose(batch_norm_arrays["a.running_var"], all_samples.var(0), rtol=1e-5)

    banks = [
        MixtureBank(
            np.zeros((1, 3)),
            np.ones((1, 1)),
            group.mean(0)[None, None],
            np.cov(group.T, bias=True)[None, None],
            np.array([[len(group)]]),
        )
        for group in groups
    ]
    bank = aggregation.aggregate_mixture_banks(banks, min_patient_count=10)
    np.testing.assert_allclose(bank.covariances[0, 0], np.cov(all_samples.T, bias=True))
    assert bank.patient_counts.tolist() == [[sum(sample_counts)]]
    assert not len(aggregation.aggregate_mixture_banks(banks, min_patient_count=sum(sample_counts) + 1).positions)

    cohorts = [
        CohortStatistics(len(group), (StructureStatistics(len(group), group.mean(), group.std(), True),), 3, (9, 9, 9))
        for group in groups
    ]
    (structure,) = aggregation.aggregate_cohort_statistics(cohorts, min_patient_count=10).structures
    assert (structure.log_volume_mean, structure.log_volume_std) == pytest.approx(
        (all_samples.mean(), all_samples.std()), abs=1e-3
    )


@pytest.mark.parametrize(
    ("positions", "expected_position"), [((0.2, 0.4), 0.3), ((0.2, 0.8), None), ((0.2, None), None)]
)
def test_slice_position_is_aggregated_only_if_members_agree(positions, expected_position):
    cohorts = [
        CohortStatistics(10, (StructureStatistics(10, 1, 1, True, relative_slice_position=position),), 3, (9, 9, 9))
        for position in positions
    ]
    (structure,) = aggregation.aggregate_cohort_statistics(cohorts, min_patient_count=10).structures
    assert structure.relative_slice_position == expected_position


@given(st.integers(1, 9999), st.integers(1, 200))
def test_rounds_partition_steps_and_meet_minimum_length(step_count, steps_per_round):
    rounds = split_steps_into_rounds(step_count, steps_per_round)
    assert [step for step_range in rounds for step in step_range] == list(range(step_count))
    assert min(map(len, rounds)) >= min(step_count, steps_per_round)


def create_summary(patient_count=10, spacing=2.0, labels=("liver",), channels=("CT",)):
    return DatasetSummary(
        patient_count=patient_count,
        min_patient_count=10,
        channels=channels,
        structures=[Structure(name, value) for value, name in enumerate(labels, start=1)],
        axis_directions=AXIAL_DIRECTIONS,
        spacing=(9, spacing, spacing),
        extent_mm=(200, 150, 150),
        body_size_mm=150,
        has_gpu=False,
    )


def derive_plan(first, second):
    return aggregation.derive_federated_plan({"north": first, "south": second}, PRESETS["default"], None, None)


def test_plan_is_weighted_by_patient_count_and_mismatches_are_reported():
    plan = derive_plan(create_summary(10, 3.0), create_summary(40, 1.5, channels=("MR",)))
    assert (plan.preprocessing.spacing[1], plan.channels) == (1.5, ("CT or MR",))
    with pytest.raises(InputError, match="north has liver; south has Leber"):
        derive_plan(create_summary(), create_summary(labels=("Leber",)))
    with pytest.raises(InputError, match="channels differ"):
        derive_plan(create_summary(channels=("T1", "T2")), create_summary(channels=("T2", "T1")))


def test_plan_takes_each_code_from_the_first_member_that_has_one():
    codes = [StructureCode("SCT", "10200004", meaning) for meaning in ("Liver", "Leber")]
    first, second = (
        create_summary().model_copy(update={"structures": (Structure("liver", 1, code),)}) for code in codes
    )
    assert derive_plan(create_summary(), second).structures[0].code == codes[1]
    assert derive_plan(first, second).structures[0].code == codes[0]
