"""The folds, the pooled Dice and the audit of a cross-validation, on simulated scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from protocol.bundle.manifest import AuditResult
from segbridge import InputError
from shared.metrics.evaluation import aggregate_case_metrics
from shared.metrics.segmentation import SegmentationMetrics
from source_site.privacy.audit import PatientEntry, evaluate_fold_attacks
from source_site.privacy.policy import select_audit
from source_site.validation.folds import assign_folds
from source_site.validation.record import ValidatedPatient, ValidationRecord


def create_audit(auc, lower_bound, upper_bound, fold_count=None):
    bounds = {"auc_lower_bound": lower_bound, "auc_upper_bound": upper_bound}
    return (AuditResult(attack="weights", auc=auc, member_count=9, held_out_count=9, fold_count=fold_count, **bounds),)


def simulate_audit(rng, patient_count, fold_count, leakage, difficulty_std):
    """A score is a patient's difficulty, plus a model's offset, plus unit noise, plus `leakage` for a member."""
    difficulties = rng.normal(0, difficulty_std, patient_count)
    folds = []
    for fold_index in range(fold_count):
        is_held_out = np.arange(patient_count) % fold_count == fold_index
        scores = difficulties + rng.normal(0, 10) + rng.normal(size=patient_count) + leakage * ~is_held_out
        entries = zip(is_held_out.tolist(), scores.tolist(), strict=True)
        folds.append([PatientEntry(case_names=(), is_held_out=flag, attack_scores={"x": x}) for flag, x in entries])
    (result,) = evaluate_fold_attacks(folds)
    return result


@given(
    patients=st.lists(st.sampled_from("abcdefghijkl"), min_size=2),
    fold_count=st.integers(2, 12),
    seed=st.integers(0, 9),
)
def test_folds_partition_the_patients_evenly(patients, fold_count, seed):
    if fold_count > len(set(patients)):
        with pytest.raises(InputError, match=f"got ({fold_count}|1)"):
            assign_folds(patients, fold_count, seed)
        return
    folds = assign_folds(patients, fold_count, seed)
    assert sorted(patient for fold in folds for patient in fold) == sorted(set(patients))
    assert len(folds) == fold_count
    assert np.ptp([len(fold) for fold in folds]) <= 1
    assert assign_folds(patients[::-1], fold_count, seed) == folds


def test_default_fold_count_is_five_or_the_patient_count():
    assert [len(assign_folds(patients, None, 0)) for patients in ("abcdefg", "abc")] == [5, 3]


@pytest.mark.parametrize(("fold_count", "leakage", "difficulty_std"), [(5, 0, 0), (5, 1, 0), (2, 1, 0), (5, 2, 2)])
def test_audit_is_unbiased_and_its_interval_covers_the_true_auc(fold_count, leakage, difficulty_std):
    rng = np.random.default_rng(0)
    true_auc = stats.norm.cdf(leakage / np.sqrt(2 + 2 * difficulty_std**2))
    results = [simulate_audit(rng, 20, fold_count, leakage, difficulty_std) for _ in range(300)]
    assert np.mean([result.auc for result in results]) == pytest.approx(true_auc, abs=0.015)
    assert np.mean([result.auc_lower_bound <= true_auc <= result.auc_upper_bound for result in results]) >= 0.93


def test_a_failed_audit_is_superseded_only_by_one_that_passed_or_has_more_folds():
    passed, inconclusive, failed = create_audit(0.5, 0.4, 0.6), create_audit(0.6, 0.4, 0.8), create_audit(0.9, 0.6, 1)
    assert select_audit([(), inconclusive], 0.7) == inconclusive
    assert select_audit([failed, passed], 0.7) == passed
    assert select_audit([passed, failed], 0.7) == failed
    assert select_audit([(), failed, inconclusive], 0.7) == failed
    five_folds = create_audit(0.6, 0.4, 0.8, fold_count=5)
    assert select_audit([failed, five_folds], 0.7) == failed
    assert select_audit([(), create_audit(0.9, 0.6, 1, fold_count=2), five_folds], 0.7) == five_folds
    assert select_audit([(), create_audit(0.9, 0.6, 1, fold_count=5), five_folds], 0.7)[0].auc == 0.9


def test_released_dice_counts_each_patient_once_and_omits_small_pools():
    dice = {
        "a1": {"liver": 10, "cyst": 50},
        "a2": {"liver": 30, "cyst": 50},
        "b": {"liver": 80, "cyst": 50},
        "c": {"liver": 50},
    }
    cases = {
        name: {key: SegmentationMetrics(value, None, None) for key, value in scores.items()}
        for name, scores in dice.items()
    }
    record = ValidationRecord(
        fold_count=2,
        patients=[ValidatedPatient(case_names=names, fold_number=1) for names in (("a1", "a2"), ("b",), ("c",))],
        evaluation=aggregate_case_metrics(cases, ["liver", "cyst"], 2.0),
        audit=create_audit(0.5, 0.1, 0.9),
    )
    assert record.pool_dice(3).structure_dice == {"liver": 50}
    assert record.pool_dice(2).structure_dice == {"liver": 50, "cyst": 50}
    assert record.pool_dice(4) is None
