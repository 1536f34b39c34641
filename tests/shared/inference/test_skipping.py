from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from shared.inference.body_crop import BodyCropPredictor, select_body_range
from shared.inference.slice_sampling import SliceSampling, SliceSamplingPredictor
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.networks.batch_norm import update_running_statistics
from shared.networks.segmenter import Segmenter
from tests.helpers import CPU_FLOAT32_CONTEXT, create_tiny_plan
from tests.shared.inference.helpers import create_threshold_network


def collect_probabilities(predictor, image):
    with patch.dict("shared.inference.sliding_window._BATCH_VOXELS", cpu=1000):  # Many batches, so many slabs.
        return torch.cat(list(predictor.iterate_probability_slabs(image, 2.0)), dim=1)


@given(
    is_bright=st.lists(st.booleans(), min_size=1, max_size=30),
    probe_stride=st.integers(1, 7),
    column_count=st.sampled_from([9, 40]),  # One window for each slice, and several.
)
def test_sampling_keeps_the_components_that_reach_a_probe(is_bright, probe_stride, column_count):
    image = np.zeros((1, len(is_bright), 6, column_count), np.float32)
    image[0, is_bright, 2, 3] = 1
    dense_predictor = SlidingWindowPredictor(create_threshold_network(), CPU_FLOAT32_CONTEXT)
    probabilities = collect_probabilities(
        SliceSamplingPredictor(dense_predictor, SliceSampling(2 * probe_stride)), image
    )
    component_map, _ = ndimage.label(image[0])
    probed_components = np.setdiff1d([*component_map[::probe_stride], component_map[-1]], 0)
    is_found = probabilities.argmax(0).numpy() > 0
    assert is_found[np.isin(component_map, probed_components)].all()
    assert not is_found[image[0] == 0].any()


def test_sampling_skips_empty_slices_and_interpolates_the_foreground():
    image = np.zeros((1, 41, 4, 4), np.float32)
    image[0, :, 1, 1] = np.interp(range(41), [0, 16, 20, 24, 40], [0.3, 0.45, 0.6, 0.45, 0.3])
    network = create_threshold_network()
    batch_sizes = []
    network.classifier.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    dense_predictor = SlidingWindowPredictor(network, CPU_FLOAT32_CONTEXT)
    actual = collect_probabilities(SliceSamplingPredictor(dense_predictor, SliceSampling(9, 4.5)), image)[1, :, 1, 1]
    predicted_indices = sorted([*range(0, 41, 4), 18, 22])
    assert sum(batch_sizes) == len(predicted_indices)
    dense = collect_probabilities(dense_predictor, image)[1, :, 1, 1]
    np.testing.assert_allclose(actual, np.interp(range(41), predicted_indices, dense[predicted_indices]), atol=1e-5)


@given(data=st.data(), side=st.integers(1, 200), stride=st.sampled_from([1, 4, 32]))
def test_body_range_covers_the_body_and_a_patch(data, side, stride):
    body_indices = data.draw(st.lists(st.integers(0, side - 1), max_size=2))
    selected = select_body_range(np.isin(range(side), body_indices), 64, stride)
    assert set(body_indices) <= set(selected)
    assert min(side, 64) <= len(selected) < side + stride


@pytest.mark.parametrize("first_row", [0, 10, 11])
def test_crop_does_not_change_the_probabilities_inside_the_body(first_row):
    plan = replace(create_tiny_plan(), patch_size=(24, 24))
    image = np.zeros((1, 3, 47, 45), np.float32)
    image[:, :, first_row : first_row + 26, 15:] = np.random.default_rng(0).random((3, 26, 30))
    network = Segmenter(plan)
    update_running_statistics(network, [torch.from_numpy(image)], CPU_FLOAT32_CONTEXT, momentum=None)
    dense_predictor = SlidingWindowPredictor(network, CPU_FLOAT32_CONTEXT)
    actual = collect_probabilities(BodyCropPredictor(dense_predictor), image)
    expected = collect_probabilities(dense_predictor, image)
    interior = np.s_[:, :, first_row + 9 : first_row + 17, 24:]  # The receptive field stays inside the crop.
    torch.testing.assert_close(actual[interior], expected[interior])
    assert (actual[0, :, 40:] == 1).all()
    assert (actual[0, :, :, :12] == 1).all()
