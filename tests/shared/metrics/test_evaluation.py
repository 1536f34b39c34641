"""Dice, surface distances and confidence intervals against MONAI and SciPy, and their aggregation."""

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import (
    compute_average_surface_distance,
    compute_dice,
    compute_hausdorff_distance,
    compute_surface_dice,
)
from scipy import ndimage, stats
from scipy.spatial.distance import cdist

import segbridge
from shared.metrics.confidence_interval import compute_dice_interval
from shared.metrics.evaluation import aggregate_case_metrics
from shared.metrics.segmentation import SegmentationMetrics, compute_mask_metrics
from tests.helpers import ORIENTATIONS, save_nifti


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(seed=st.integers(0, 2**32), slice_count=st.sampled_from([1, 3, 14]))
def test_dice_nsd_asd_and_hd95_match_monai(seed, slice_count):
    rng = np.random.default_rng(seed)
    fields = ndimage.gaussian_filter(rng.normal(size=(2, 22, 18, slice_count)), 2, axes=(1, 2, 3))
    masks = np.stack([field > np.quantile(field, 0.75) for field in fields])
    spacing = rng.uniform(0.5, 6, 3)
    tolerance_mm = rng.uniform(0, 12)
    metrics = compute_mask_metrics(*masks, np.diag([*spacing, 1]), tolerance_mm)
    mask_tensors = [torch.from_numpy(mask.squeeze())[None, None] for mask in masks]
    tensor_spacing = spacing[: mask_tensors[0].ndim - 2].tolist()
    assert metrics.dice == pytest.approx(100 * compute_dice(*mask_tensors).item(), rel=1e-4)
    assert metrics.asd_mm == pytest.approx(
        compute_average_surface_distance(*mask_tensors, True, True, spacing=tensor_spacing).item(), rel=1e-4
    )
    assert metrics.nsd == pytest.approx(
        100 * compute_surface_dice(*mask_tensors, [tolerance_mm], True, spacing=tensor_spacing).item(), rel=1e-4
    )
    assert metrics.hd95_mm == pytest.approx(
        compute_hausdorff_distance(*mask_tensors, True, percentile=95, spacing=tensor_spacing).item(), rel=1e-4
    )


@given(seed=st.integers(0, 2**32), order=st.sampled_from("CF"))
def test_asd_on_sheared_grid_matches_pairwise_distances(seed, order):
    rng = np.random.default_rng(seed)
    masks = rng.random((2, 15, 11, 9)) < rng.uniform(0.01, 0.2, (2, 1, 1, 1))
    affine = np.eye(4)
    affine[:3, :3] = np.diag(rng.uniform(0.5, 4, 3)) + rng.uniform(-0.2, 0.2, (3, 3))
    distances = cdist(*(np.argwhere(mask & ~ndimage.binary_erosion(mask)) @ affine[:3, :3].T for mask in masks))
    metrics = compute_mask_metrics(*(np.array(mask, order=order) for mask in masks), affine)
    assert metrics.asd_mm == pytest.approx(np.concatenate([distances.min(0), distances.min(1)]).mean())


@pytest.mark.parametrize("outlier_count", [1, 8, 9, 30])
def test_distances_of_distant_voxels_match_pairwise_distances(outlier_count):
    masks = np.zeros((2, 40, 12, 12), bool)
    masks[0, 1:5, 2:9, 2:8] = masks[1, 2:5, 1:9, 3:9] = True
    masks[0, 25:].flat[np.random.default_rng(0).choice(15 * 12 * 12, outlier_count, replace=False)] = True
    spacing = (1.5, 1.0, 2.0)
    distances = cdist(*(np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in masks))
    directed_distances = (distances.min(0), distances.min(1))
    metrics = compute_mask_metrics(*masks, np.diag([*spacing, 1]))
    assert metrics.asd_mm == pytest.approx(np.concatenate(directed_distances).mean())
    assert metrics.hd95_mm == pytest.approx(max(np.percentile(values, 95) for values in directed_distances))


def create_label_map(*values):
    volume = np.zeros((12, 6, 6), np.uint8)
    for value in values:
        volume[3 * value : 3 * value + 2, 1:4, 1:3] = value
    return volume


def test_missed_structure_scores_zero_and_absent_structure_is_omitted(tmp_path):
    for name, predicted, reference in (
        ("a", create_label_map(1), create_label_map(1, 2)),
        ("b", create_label_map(1), create_label_map(1)),
    ):
        save_nifti(tmp_path / f"predictions/{name}.nii.gz", predicted)
        save_nifti(tmp_path / f"labels/{name}.nii", reference)
    result = segbridge.evaluate(tmp_path / "predictions", tmp_path / "labels")
    assert result.mean.dice == pytest.approx(200 / 3)
    assert (result.mean.asd_mm, result.structures["label_2"].asd_mm, result.missed_or_invented) == (0, None, 1)
    assert (result.structures["label_1"].nsd, result.structures["label_2"].nsd) == (100, 0)


def test_nsd_includes_a_distance_equal_to_the_tolerance(tmp_path):
    affine = np.diag([1.2, 1.2, 1.2, 1])  # 1.2 is slightly larger as a float32.
    for name, shift in (("reference", 0), ("prediction", 1)):
        nibabel.save(nibabel.Nifti1Image(np.roll(create_label_map(1), shift, 0), affine), tmp_path / f"{name}.nii")
    paths = (tmp_path / "prediction.nii", tmp_path / "reference.nii")
    assert [segbridge.evaluate(*paths, nsd_tolerance=tolerance).mean.nsd for tolerance in (1.19, 1.2)] == [50, 100]
    for tolerance in (-1, float("nan"), float("inf")):
        with pytest.raises(segbridge.InputError, match="nsd_tolerance"):
            segbridge.evaluate(*paths, nsd_tolerance=tolerance)


def test_masks_are_compared_in_world_coordinates(tmp_path):
    reference = save_nifti(tmp_path / "reference.nii", create_label_map(1, 2))
    nibabel.save(nibabel.load(reference).as_reoriented(ORIENTATIONS[21]), tmp_path / "prediction.nii")
    assert segbridge.evaluate(tmp_path / "prediction.nii", reference).mean.dice == 100


def test_missing_prediction_is_rejected(tmp_path):
    for path in ("predictions/a.nii", "labels/a.nii", "labels/b.nii"):
        save_nifti(tmp_path / path, create_label_map(1))
    with pytest.raises(segbridge.InputError, match=r"have no prediction .*: b\."):
        segbridge.evaluate(tmp_path / "predictions", tmp_path / "labels")


def test_dice_interval_matches_t_interval_over_cases():
    dice = np.random.default_rng(0).uniform(60, 90, (7, 3))
    expected = stats.ttest_1samp(dice.mean(axis=1), 0).confidence_interval()
    cases = [[SegmentationMetrics(score, None, None) for score in case] for case in dice]
    assert compute_dice_interval(cases) == pytest.approx(tuple(expected))
    assert compute_dice_interval(cases[:1]) is None


def test_intervals_count_a_patient_with_two_scans_once():
    values = np.random.default_rng(0).uniform(40, 60, (6, 3))
    scores = {
        f"{patient}-{scan}": {"liver": SegmentationMetrics(dice, None, hd95_mm, nsd)}
        for patient, (dice, hd95_mm, nsd) in enumerate(values)
        for scan in "ab"
    }
    result = aggregate_case_metrics(scores, ["liver", "absent"], 2.0, {name: name[0] for name in scores})
    expected = np.transpose(stats.ttest_1samp(values, 0).confidence_interval())
    for intervals, interval in zip(
        (result.dice_intervals, result.hd95_intervals, result.nsd_intervals), expected, strict=True
    ):
        assert intervals == {"liver": pytest.approx(tuple(interval))}
