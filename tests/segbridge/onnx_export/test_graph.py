"""The ONNX graph, against the NumPy and torch implementation of each step."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import GraphProto, helper, numpy_helper
from torch import nn
from torch.nn import functional

from segbridge import SiteError
from segbridge.onnx_export.model import build_onnx_model
from segbridge.onnx_export.network import convert_network, create_session
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.io.scan import Geometry, Scan
from shared.networks.layers import CONVOLUTION
from shared.networks.prompts import FrequencyPrompt
from shared.networks.segmenter import Segmenter, fork_rng_with_seed
from shared.preprocessing.resampling import preprocess_image
from tests.helpers import CPU_FLOAT32_CONTEXT, ORIENTATIONS, create_tiny_plan


def create_convolution_session(plan):
    """Return a network that is one convolution, and its session. Writing its graph here avoids the slow exporter."""
    network = Segmenter(plan)
    network.backbone = nn.Identity()
    with fork_rng_with_seed(0):
        layer = CONVOLUTION[plan.dimension_count](plan.input_channel_count, plan.class_count, 3, padding=1, bias=False)
        nn.init.normal_(layer.weight)
    network.classifier = layer
    graph = GraphProto(
        node=[helper.make_node("Conv", ["window", "weight"], ["logits"], pads=[1] * 2 * plan.dimension_count)],
        input=[{"name": "window"}],
        output=[{"name": "logits"}],
        initializer=[numpy_helper.from_array(layer.weight.detach().numpy(), "weight")],
    )
    return network, create_session(build_onnx_model(network, graph, {}))


def assert_matches_torch(session, network, voxels, affine):
    image, grid = preprocess_image(Scan(voxels, Geometry(voxels.shape[1:], affine)), network.plan)
    slabs = SlidingWindowPredictor(network, CPU_FLOAT32_CONTEXT).iterate_probability_slabs(image, grid.spacing[0])
    resampled = functional.interpolate(torch.cat(list(slabs), 1)[None], grid.native_shape, mode="trilinear")[0]
    expected_probabilities = np.stack([grid.orientation.apply_inverse(volume) for volume in resampled.numpy()])
    labels, probabilities = session.run(None, {"voxels": voxels, "affine": affine})
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=3e-3)
    assert expected_probabilities.std((1, 2, 3)).max() > 0.02
    assert (labels == np.take(network.plan.label_values, probabilities.argmax(0))).mean() > 0.999


def create_affine(rng, orientation):
    """Return a slightly oblique, anisotropic affine with the axis order and signs of `orientation`."""
    affine = np.eye(4)
    directions = np.eye(3)[:, orientation[:, 0]] * orientation[:, 1] + rng.normal(0, 0.1, (3, 3))
    affine[:3, :3] = directions * rng.uniform(1, 4, 3)
    return affine


@pytest.mark.parametrize(
    ("dimension_count", "preprocessing_changes"),
    [
        (2, {}),
        (3, {}),
        (2, {"intensity_normalization": "window", "slice_shape": (20, 36)}),
        (3, {"intensity_normalization": "standard-score"}),
    ],
)
def test_probabilities_match_torch_in_all_orientations(dimension_count, preprocessing_changes):
    plan = create_tiny_plan(dimension_count, channels=("CT", "MR"))
    network, session = create_convolution_session(
        replace(plan, preprocessing=replace(plan.preprocessing, **preprocessing_changes))
    )
    rng = np.random.default_rng(dimension_count)
    for orientation in ORIENTATIONS[:: 5 if preprocessing_changes else 1]:
        voxels = rng.uniform(0, 1500, (2, *rng.integers(4, 28, 3))).astype(np.float32)
        voxels[0] = np.maximum(voxels[0] - 1200, -1000)  # Clipped air.
        voxels[0, 0] = rng.choice([-3000, -1000])  # With or without padding.
        voxels[:, 1, 1, :3] = np.nan, np.inf, -np.inf
        assert_matches_torch(session, network, voxels, create_affine(rng, orientation))


def test_large_flipped_scan_is_normalized_from_the_same_subsample():
    network, session = create_convolution_session(create_tiny_plan())
    voxels = np.random.default_rng(0).random((1, 200, 200, 180), np.float32)
    voxels[:, ::2] *= 0.5  # A subsample from the wrong end has other percentiles.
    assert_matches_torch(session, network, voxels, np.diag([0.2, -0.2, 0.1, 1]))


def test_single_slice_and_class_selection():
    network, session = create_convolution_session(create_tiny_plan())
    inputs = {"voxels": np.random.default_rng(0).random((1, 30, 20, 1), np.float32), "affine": np.diag([3.0, 3, 1, 1])}
    assert_matches_torch(session, network, *inputs.values())
    labels, probabilities = session.run(None, inputs)
    for classes in ([], [2, 0]):
        outputs = session.run(None, inputs | {"classes": np.array(classes, np.int64)})
        np.testing.assert_array_equal(outputs[0], labels)
        np.testing.assert_array_equal(outputs[1], probabilities[classes])


def test_invalid_input_fails_with_its_cause():
    _, session = create_convolution_session(create_tiny_plan())
    inputs = {"voxels": np.random.default_rng(0).random((1, 9, 9, 9), np.float32), "affine": np.eye(4)}
    for changes, message in (
        ({"affine": np.diag([1.0, 0, 1, 1])}, "finite and invertible"),
        ({"affine": np.ones((4, 4))}, "finite and invertible"),
        ({"affine": np.eye(4) * 10_000}, "give affine in mm"),
        ({"voxels": np.ones((1, 9, 9, 9), np.float32)}, "must not be blank"),
        ({"voxels": np.full((1, 9, 9, 9), np.nan, np.float32)}, "must not be blank"),
        ({"voxels": np.ones((2, 9, 9, 9), np.float32)}, "invalid dimensions for input: voxels"),
    ):
        with pytest.raises(Exception, match=message):
            session.run(None, inputs | changes)


def test_frequency_prompt_is_exported():
    network = Segmenter(create_tiny_plan(patch_size=(20, 24)))
    with fork_rng_with_seed(0):
        network.prompt = FrequencyPrompt(network.plan.patch_size)
        for parameter in (network.prompt.domain, network.prompt.fusion[-1].weight):
            nn.init.normal_(parameter, std=0.5)
        nn.init.normal_(network.classifier.weight, std=10)
    session = create_session(build_onnx_model(network.eval(), convert_network(network), {}))
    voxels = np.random.default_rng(0).random((1, 40, 15, 3), np.float32)
    assert_matches_torch(session, network, voxels, np.diag([2.0, -2, 5, 1]))


class DivergingLayer(nn.Module):
    def forward(self, images):
        return images if torch.compiler.is_exporting() else 2 * images


def test_network_that_onnx_does_not_reproduce_is_rejected():
    network = Segmenter(create_tiny_plan())
    network.backbone, network.classifier = DivergingLayer(), nn.ReLU()
    with pytest.raises(SiteError, match=r"'unet' cannot be converted to ONNX.*differ by 0\.5"):
        convert_network(network)
