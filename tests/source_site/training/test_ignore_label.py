"""nnU-Net's ignore label is excluded from the loss, the statistics, the mixture bank, the audit and the metrics."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import segbridge
from shared.augmentation.intensity import LESION_DOMAIN_RANDOMIZATION
from shared.config.structure import Structure
from shared.datasets.discovery import find_dataset
from shared.networks.segmenter import Segmenter
from shared.preprocessing.cache import preprocess_cases
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, save_array
from shared.runtime.progress import ignore_progress
from shared.training.losses import compute_dice_cross_entropy_loss
from shared.training.patch_sampler import PatchSampler, SpatialAugmentationConfig
from source_site.mixtures.crops import extract_crop_features
from source_site.training.cohort_statistics import measure_cohort
from tests.helpers import CPU_FLOAT32_CONTEXT, create_block_case, create_tiny_plan, save_nifti
from tests.label_files import IMAGE, LIVER, SPLEEN, get_dice


def write_dataset(root, labels, affine=None):
    save_nifti(root / "imagesTr/a_0000.nii", IMAGE, affine)
    save_nifti(root / "labelsTr/a.nii", labels.astype(np.uint8), affine)
    (root / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "organ": 1, "ignore": 2}}))


def create_partial_case(directory, ignored_region):
    case = create_block_case(directory)
    targets = np.array(case.load_label_map())
    targets[ignored_region] = IGNORED_CLASS
    return case.attach_label_map(save_array(directory / "partial.npy", targets))


@pytest.mark.parametrize("labels", [None, {"organ": 1}])
def test_ignored_voxels_are_excluded_from_structures_and_metrics(tmp_path, labels):
    write_dataset(tmp_path, LIVER + 2 * SPLEEN)
    save_nifti(tmp_path / "out/a.nii", (LIVER | SPLEEN).astype(np.uint8))
    assert [label.name for label in segbridge.check(tmp_path, labels=labels).labels] == ["organ"]
    assert get_dice(segbridge.evaluate(tmp_path / "out", tmp_path / "labelsTr", labels=labels)) == {"organ": 100}


def test_fully_ignored_case_is_reported(tmp_path):
    write_dataset(tmp_path, np.full(IMAGE.shape, 2))
    assert "every voxel has the ignore label" in segbridge.check(tmp_path).problems[0]


def test_single_annotated_slice_is_preserved_by_downsampling(tmp_path):
    write_dataset(tmp_path, np.where(np.arange(6) == 1, LIVER, 2), np.diag([2, 2, 2 / 3, 1]))
    plan = create_tiny_plan(structures=(Structure("organ", 1),))
    (case,) = preprocess_cases(find_dataset(tmp_path).cases, plan, tmp_path / "cache", ignore_progress)
    first_slice, second_slice = case.load_targets()
    assert np.bincount(first_slice.ravel()).tolist() == [13 * 11 - 30, 30]
    assert (second_slice == IGNORED_CLASS).all()


def test_loss_depends_only_on_annotated_voxels():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 3, 8, 8, generator=generator, requires_grad=True)
    targets = torch.randint(3, (2, 8, 8), generator=generator)
    targets[..., 5:] = IGNORED_CLASS
    loss = compute_dice_cross_entropy_loss(logits, targets)
    torch.testing.assert_close(loss, compute_dice_cross_entropy_loss(logits[..., :5], targets[..., :5]))
    loss.backward()
    assert not logits.grad[..., 5:].any()
    assert compute_dice_cross_entropy_loss(logits, torch.full_like(targets, IGNORED_CLASS)) == 0


def test_patches_preserve_ignored_voxels_and_contain_annotated_voxels(tmp_path):
    case = create_partial_case(tmp_path, np.s_[np.arange(10) != 4, :, :])
    assert len(case.foreground_coordinates) == 2
    batch = PatchSampler([case], create_tiny_plan(), CPU_FLOAT32_CONTEXT).draw(np.random.default_rng(0), 16)
    assert (batch.classes != IGNORED_CLASS).all()
    sampler = PatchSampler(
        [case],
        create_tiny_plan(3),
        CPU_FLOAT32_CONTEXT,
        SpatialAugmentationConfig(),
        LESION_DOMAIN_RANDOMIZATION,
        0.5,
        copy_paste_classes=(2,),
    )
    assert sampler.draw(np.random.default_rng(0), 16).classes.unique().tolist() == [0, 1, 2, IGNORED_CLASS]


def test_cohort_statistics_omit_structure_adjacent_to_ignored_voxels(tmp_path):
    case = create_partial_case(tmp_path, np.s_[:, :, 15:])
    complete_statistics, truncated_statistics = measure_cohort(
        [case], ["a"], create_tiny_plan(), min_patient_count=1
    ).structures
    assert complete_statistics.log_volume_mean == pytest.approx(math.log(6 * 8 * 5 * 8 / 1000), abs=0.05)
    assert truncated_statistics is None


def test_crop_features_exclude_ignored_voxels(tmp_path):
    case = create_partial_case(tmp_path, np.s_[5:])
    network = Segmenter(create_tiny_plan()).fuse_for_inference()

    def count_voxels(preprocessed_case):
        return sum(
            crop.compute_statistics(3).voxel_counts
            for crop in extract_crop_features(network, preprocessed_case, CPU_FLOAT32_CONTEXT)
        ).tolist()

    complete_case = replace(case, label_file=tmp_path / "case-labels.npy", annotated_coordinates=None)
    assert count_voxels(case) == [count // 2 for count in count_voxels(complete_case)]
