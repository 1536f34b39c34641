from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference

from shared.inference.sliding_window import SlidingWindowPredictor
from shared.networks.batch_norm import update_running_statistics
from shared.networks.segmenter import Segmenter
from tests.helpers import CPU_FLOAT32_CONTEXT, create_tiny_plan


def generate_image(shape):
    return np.random.default_rng(0).random((1, *shape), np.float32)


def predict_probabilities(network, image, overlap):
    with patch.dict("shared.inference.sliding_window._BATCH_VOXELS", cpu=5000):  # Many batches, so many slabs.
        predictor = SlidingWindowPredictor(network, CPU_FLOAT32_CONTEXT, overlap=overlap)
        return torch.cat(list(predictor.iterate_probability_slabs(image, 2.0)), dim=1)


@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 45), st.integers(1, 45)),
    dimension_count=st.sampled_from([2, 3]),
    overlap=st.sampled_from([0.0, 0.5, 0.8]),
)
def test_tiling_preserves_voxel_positions(shape, dimension_count, overlap):
    """A pointwise network's output cannot depend on the tiling."""
    plan = create_tiny_plan(dimension_count)
    image = generate_image(shape)
    network = Segmenter(plan)
    network.backbone = type(network.classifier)(plan.input_channel_count, 8, 1)
    volume = torch.from_numpy(image[0])
    if dimension_count == 2:  # At a slice spacing of 2 mm, the 4 mm gap is an offset of two slices.
        neighbors = [volume[(torch.arange(shape[0]) + offset).clamp(0, shape[0] - 1)] for offset in (-2, 0, 2)]
        expected = network(torch.stack(neighbors, 1)).transpose(0, 1)
    else:
        expected = network(volume[None, None])[0]
    actual = predict_probabilities(network, image, overlap)
    torch.testing.assert_close(actual, expected.softmax(0), atol=1e-5, rtol=0)


def test_gaussian_blending_matches_monai():
    plan = create_tiny_plan(3)
    image = generate_image((16, 32, 40))
    network = Segmenter(plan)
    update_running_statistics(network, [torch.from_numpy(image)[None]], CPU_FLOAT32_CONTEXT, momentum=None)
    with torch.no_grad():
        expected = sliding_window_inference(
            torch.from_numpy(image)[None],
            plan.patch_size,
            4,
            lambda windows: network(windows).softmax(1),
            0.5,
            "gaussian",
            1 / 6,
        )[0]
    interior = (slice(None), slice(2, -2), slice(4, -4), slice(4, -4))  # MONAI clamps its weights at the border.
    actual = predict_probabilities(network, image, 0.5)
    assert (actual - expected)[interior].abs().max() == pytest.approx(0, abs=0.01)
