"""Case selection, the marginal loss, the folds and the choice of a recipe."""

import numpy as np
import pytest
import torch

from shared.preprocessing.preprocessed_case import IGNORED_CLASS
from shared.training.losses import compute_dice_cross_entropy_loss
from target_site.finetuning.case_selection import select_cases
from target_site.finetuning.partial_labels import ClassSets, compute_marginal_loss
from target_site.finetuning.validation import CorrectedCase, select_recipe, split_folds
from tests.helpers import create_block_case


def test_selection_covers_each_uncertain_cluster_once_and_skips_an_outlier():
    centers = [(0, 0)] * 6 + [(5, 0)] * 6 + [(0, 5)] * 6 + [(12, 12)]
    features = [(point,) for point in np.array(centers) + np.random.default_rng(0).normal(0, 0.1, (19, 2))]
    uncertainties = [30] * 6 + [20] * 6 + [2] * 6 + [35]
    assert [index // 6 for index in select_cases(features, uncertainties, 2)] == [0, 1]
    assert [index // 6 for index in select_cases(features, uncertainties, 1, reviewed_indices=[0])] == [1]


def test_selection_of_identical_cases_returns_each_at_most_once():
    assert select_cases([(np.ones(2),)] * 3, [5, 9, 5], 7, reviewed_indices=[0]) == [1, 2]


def test_marginal_loss_equals_the_supervised_loss_for_complete_labels():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 4, 6, 6, generator=generator)
    label_maps = torch.randint(4, (2, 6, 6), generator=generator)
    label_maps[0, :2] = IGNORED_CLASS
    actual = compute_marginal_loss(logits, label_maps, torch.from_numpy(ClassSets(4).allowed_classes))
    torch.testing.assert_close(actual, compute_dice_cross_entropy_loss(logits, label_maps))


def test_partial_label_does_not_teach_background_on_other_structures(tmp_path):
    case = create_block_case(tmp_path)
    is_covered = case.load_targets() == 1
    np.save(tmp_path / "partial.npy", is_covered.astype(np.uint8))
    class_sets = ClassSets(3)
    encoded = class_sets.encode_case(case.attach_label_map(tmp_path / "partial.npy"), (1,), tmp_path / "encoded.npy")
    logits = torch.zeros(1, 3, *is_covered.shape, requires_grad=True)
    label_maps = torch.from_numpy(encoded.load_targets()).long()[None]

    compute_marginal_loss(logits, label_maps, torch.from_numpy(class_sets.allowed_classes)).backward()

    background, covered, other = logits.grad[0][:, ~is_covered]
    assert (covered > 0).all() and (other < 0).all()
    assert (other <= background).all()


def test_folds_keep_patients_together_and_never_hold_out_unedited_outputs(tmp_path):
    case = create_block_case(tmp_path)
    cases = [CorrectedCase(case, (1, 2), key, is_independent=key != "e") for key in "abacde"]
    folds = split_folds(cases, tmp_path)
    assert sorted(case.patient_key for fold in folds for case in fold.held_out_cases) == list("aabcd")
    for fold in folds:
        held_out_keys = {case.patient_key for case in fold.held_out_cases}
        assert {case.patient_key for case in fold.training_cases} == set("abcde") - held_out_keys


@pytest.mark.parametrize("slice_range", [slice(None), slice(4, 5)], ids=["volume", "one slice"])
def test_one_patient_is_split_into_disjoint_parts_that_both_contain_structures(tmp_path, slice_range):
    case = create_block_case(tmp_path)
    targets = np.full(case.shape, IGNORED_CLASS, np.uint8)
    targets[slice_range] = case.load_targets()[slice_range]
    np.save(tmp_path / "targets.npy", targets)
    for fold in split_folds([CorrectedCase(case.attach_label_map(tmp_path / "targets.npy"), (1, 2), "a")], tmp_path):
        parts = [corrected.case.load_targets() for corrected in (*fold.training_cases, *fold.held_out_cases)]
        np.testing.assert_array_equal(np.minimum(*parts), targets)
        assert (np.maximum(*parts) == IGNORED_CLASS).all()
        assert all({1, 2} <= set(np.unique(part)) for part in parts)


@pytest.mark.parametrize(
    ("consensus", "corrections_only", "patient_count", "expected"),
    [
        ([71, 71, 71], [73, 72, 72], 3, "corrections-only"),
        ([71, 71, 71], [73, 72, 72], 2, "consensus"),
        ([71, 71, 71], [90, 90, 70], 3, "consensus"),
        ([69, 70, 70], [60, 75, 80], 3, None),
    ],
)
def test_recipe_without_unlabeled_scans_must_win_on_every_case(consensus, corrections_only, patient_count, expected):
    assert (
        select_recipe([70] * 3, {"consensus": consensus, "corrections-only": corrections_only}, patient_count)
        == expected
    )
