"""Pooling crop statistics into a mixture bank, with scikit-learn as the oracle."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

from shared.mixtures.bank import COVARIANCE_RIDGE
from shared.mixtures.latents import compute_class_statistics
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import PreprocessedCase, save_array
from shared.training.loop import RunContext
from source_site.mixtures.crops import select_confident_voxels, select_slice_sample
from source_site.mixtures.fitting import CellStatistics, fit_pooled_bank
from tests.helpers import CPU_FLOAT32_CONTEXT, create_tiny_plan

GRID_SHAPE = (6, 1, 1)


def add_crop(statistics, cell, patient, features, labels):
    moments = compute_class_statistics(torch.from_numpy(features), torch.from_numpy(labels), statistics.class_count)
    statistics.add_crop((cell, 0, 0), str(patient), moments, moments.count)


def assert_matches_sklearn(mean, covariance, features):
    oracle = GaussianMixture(1, covariance_type="full", reg_covar=COVARIANCE_RIDGE, init_params="random").fit(features)
    np.testing.assert_allclose(mean, oracle.means_[0], atol=1e-9)
    np.testing.assert_allclose(covariance, oracle.covariances_[0], atol=1e-9)


def test_pooled_3d_bank_has_a_mixture_in_every_cell_of_a_scan_two_crops_wide(tmp_path):
    """Without overlap, the crops' centers would be at 1/4 and 3/4 of each axis, and never in the middle cell."""
    shape = (16, 32, 32)
    image_file = save_array(tmp_path / "image.npy", np.random.default_rng(0).random((1, *shape)).astype(np.float16))
    label_file = save_array(tmp_path / "labels.npy", np.ones(shape, np.uint8))
    case = PreprocessedCase("case", image_file, (2.0, 2.0, 2.0)).attach_label_map(label_file)
    network = Segmenter(create_tiny_plan(3))
    run = RunContext(CPU_FLOAT32_CONTEXT, tmp_path)
    bank = fit_pooled_bank(network, [case] * 2, ["first", "second"], run, min_patient_count=2)
    assert len(bank.positions) == 3**3
    assert set(bank.patient_counts[bank.weights > 0]) == {2}  # Overlapping crops of one patient count once.


def test_pooled_components_match_sklearn_fit_on_all_voxels():
    rng = np.random.default_rng(0)
    statistics = CellStatistics(class_count=3, feature_count=4)
    labels = rng.choice(3, (10, 200), p=(0.7, 0.2, 0.1))
    features = rng.normal(size=(10, 200, 4)) @ rng.normal(size=(4, 4)) + 3 * labels[..., None]
    for patient in range(10):
        add_crop(statistics, 0, patient, features[patient], labels[patient])
    bank = statistics.build_pooled_bank(GRID_SHAPE, min_patient_count=10)
    np.testing.assert_allclose(bank.weights[0], np.bincount(labels.ravel()) / labels.size)
    for class_index in range(3):
        assert_matches_sklearn(
            bank.means[0, class_index], bank.covariances[0, class_index], features[labels == class_index]
        )


def test_sparse_cell_merges_into_nearest_dense_cell():
    rng = np.random.default_rng(0)
    statistics = CellStatistics(class_count=1, feature_count=2)
    features = {cell: rng.normal(cell, 1, (patient_count, 20, 2)) for cell, patient_count in ((0, 10), (4, 10), (5, 2))}
    for cell, crops in features.items():
        for patient, crop in enumerate(crops):
            add_crop(statistics, cell, patient, crop, np.zeros(20, int))
    bank = statistics.build_pooled_bank(GRID_SHAPE, min_patient_count=10)
    np.testing.assert_allclose(bank.positions[:, 0], [0.5 / 6, 4.5 / 6])
    assert_matches_sklearn(
        bank.means[1, 0], bank.covariances[1, 0], np.concatenate([features[4], features[5]]).reshape(-1, 2)
    )


@given(seed=st.integers(0, 2**32), patient_count=st.integers(10, 25))
def test_each_component_pools_at_least_min_patients(seed, patient_count):
    """Each patient's features are a one-hot vector, so a component's mean identifies its contributors."""
    rng = np.random.default_rng(seed)
    statistics = CellStatistics(class_count=4, feature_count=patient_count)
    patients_by_class = [set() for _ in range(4)]
    for patient in range(patient_count):
        for cell in rng.choice(6, rng.integers(1, 5), replace=False):
            labels = np.flatnonzero(rng.random(4) < (1, 0.7, 0.3, 0.05))
            add_crop(statistics, cell, patient, np.eye(patient_count)[[patient] * len(labels)], labels)
            for class_index in labels:
                patients_by_class[class_index].add(patient)
    bank = statistics.build_pooled_bank(GRID_SHAPE, min_patient_count=10)
    bank.validate(class_count=4, feature_count=patient_count)
    contributors = (bank.means > 0).sum(-1)
    np.testing.assert_array_equal(contributors, bank.patient_counts)
    np.testing.assert_array_equal(contributors >= 10, bank.weights > 0)
    assert not contributors[bank.weights == 0].any()
    assert bank.weights.any(axis=0).tolist() == [len(patient_ids) >= 10 for patient_ids in patients_by_class]


def test_class_below_confidence_threshold_keeps_its_top_voxels():
    confidence = torch.cat([torch.linspace(0.9, 1, 1000), torch.linspace(0.1, 0.5, 100)])
    is_selected = select_confident_voxels(confidence, torch.tensor([0] * 1000 + [1] * 100))
    assert torch.equal(is_selected[:1000], confidence[:1000] > 0.97)
    assert torch.nonzero(is_selected[1000:]).flatten().tolist() == list(range(68, 100))


@given(st.integers(1, 200), st.lists(st.tuples(st.integers(0, 199), st.integers(1, 90)), max_size=3))
def test_slice_sample_is_even_and_keeps_every_class(slice_count, class_extents):
    target_map = np.zeros((slice_count, 2, 4), np.uint8)
    for index, (start, length) in enumerate(class_extents):
        target_map[start : start + length, 0, index] = index + 1
    sample = select_slice_sample(target_map)
    assert sample.stop == slice_count
    for class_index in np.unique(target_map):
        has_class = (target_map == class_index).any(axis=(1, 2))
        assert has_class[sample].sum() >= min(8, has_class.sum())


def test_slice_sample_of_a_thick_organ_skips_most_slices():
    target_map = np.zeros((160, 2, 2), np.uint8)
    target_map[40:80, 0] = 1
    assert select_slice_sample(target_map) == range(0, 160, 5)
