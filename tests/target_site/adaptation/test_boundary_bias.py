import numpy as np
import pytest
import torch

from target_site.adaptation.boundary_bias import fit_logit_offsets, remove_boundary_bias, restore_boundaries


def draw_squares(*squares):
    label_map = np.zeros((2, 48, 48), np.uint8)
    for class_index, center, radius in squares:
        label_map[0, center - radius : center + radius + 1, center - radius : center + radius + 1] = class_index
    return label_map


@pytest.mark.parametrize("shift", [-2, -1, 1, 2])
def test_small_dilation_and_erosion_are_undone(shift):
    reference = draw_squares((1, 24, 14), (2, 24, 7))
    shifted = draw_squares((1, 24, 14 + shift), (2, 24, 7 - shift))
    np.testing.assert_array_equal(restore_boundaries(shifted, reference), reference)


@pytest.mark.parametrize("shift", [-6, -3, 3, 6])
def test_larger_shift_remains(shift):
    shifted = draw_squares((1, 24, 10 + shift))
    np.testing.assert_array_equal(restore_boundaries(shifted, draw_squares((1, 24, 10))), shifted)


def test_small_components_are_neither_restored_nor_removed():
    label_map = draw_squares((1, 24, 6), (1, 5, 0))
    np.testing.assert_array_equal(restore_boundaries(label_map, draw_squares((1, 24, 6), (1, 40, 0))), label_map)


def test_slice_that_the_reference_misses_keeps_its_labels():
    reference = draw_squares((1, 24, 6))
    label_map = reference[[0, 0]]
    np.testing.assert_array_equal(restore_boundaries(label_map, reference), label_map)


@pytest.mark.parametrize("seed", range(3))
def test_fit_recovers_the_offsets_that_changed_the_counts(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(20_000, 4, generator=generator)
    expected_offsets = torch.cat([torch.zeros(1), 2 * torch.rand(3, generator=generator) - 1])
    count_changes = (logits + expected_offsets).argmax(1).bincount() - logits.argmax(1).bincount()
    torch.testing.assert_close(fit_logit_offsets(logits, count_changes), expected_offsets, atol=0.05, rtol=0)


@pytest.mark.parametrize("offset", [-0.7, 0.7])
def test_dilated_or_eroded_network_regains_most_of_its_volume(target, ct_data, offset):
    def count_foreground_voxels(task, network):
        return np.count_nonzero(task.get_prediction_cache(network).get_raw_prediction(task.cases[0]))

    def check_task(task):
        reference, network = task.source_network(), task.source_network()
        expected_count = count_foreground_voxels(task, reference)
        with torch.no_grad():
            network.classifier.bias[1:] += offset
        initial_error = count_foreground_voxels(task, network) - expected_count
        remove_boundary_bias(network, reference, task)
        assert abs(count_foreground_voxels(task, network) - expected_count) < abs(initial_error) / 2
        return network

    target.adapt(next((ct_data / "imagesTr").iterdir()), method=check_task)
