import numpy as np
import pytest
import torch
from torch import nn

from shared.networks.batch_norm import update_running_statistics
from shared.networks.prompts import FrequencyPrompt
from shared.networks.segmenter import Segmenter
from shared.networks.shapes import compute_weight_shapes
from tests.helpers import CPU_FLOAT32_CONTEXT, create_tiny_plan


def generate_noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dimension_count", [2, 3])
def test_unet_spec_shapes_match_state_dict(dimension_count):
    plan = create_tiny_plan(dimension_count)
    expected_shapes = {name: tuple(tensor.shape) for name, tensor in Segmenter(plan).state_dict().items()}
    assert compute_weight_shapes(plan) == expected_shapes


@pytest.mark.parametrize("dimension_count", [2, 3])
def test_batch_norm_fusion_preserves_output(dimension_count):
    plan = create_tiny_plan(dimension_count)
    network = Segmenter(plan)
    images = generate_noise(2, plan.input_channel_count, *plan.patch_size)
    update_running_statistics(network, [images], CPU_FLOAT32_CONTEXT, momentum=None)
    torch.testing.assert_close(network.fuse_for_inference()(images), network(images), atol=1e-4, rtol=1e-4)


def test_plan_rejects_feature_maps_that_trigger_conv3d_gradient_bug():
    with pytest.raises(ValueError, match="too small"):
        create_tiny_plan(3, patch_size=(4, 16, 16))


@pytest.mark.parametrize("patch_size", [(16, 12), (8, 12, 10)])
def test_prompt_starts_as_identity_and_scales_only_amplitudes(patch_size):
    prompt = FrequencyPrompt(patch_size, alpha=0.2)
    images = generate_noise(2, 3, *patch_size)
    torch.testing.assert_close(prompt(images), images, atol=1e-5, rtol=0)
    with torch.no_grad():
        prompt.domain[..., 2] = np.log(6)
    axes = tuple(range(2, images.ndim))
    expected = np.fft.rfftn(images.numpy(), axes=axes)
    expected[..., 2] *= 0.2 * 6 + 0.8
    np.testing.assert_allclose(np.fft.rfftn(prompt(images).detach().numpy(), axes=axes), expected, atol=1e-3)


@pytest.mark.parametrize("patch_size", [(16, 12), (4, 6, 8)])
def test_prompt_matrix_products_match_convolutions(patch_size):
    prompt = FrequencyPrompt(patch_size, alpha=0.0)
    spectrum = torch.fft.rfft(generate_noise(3, 1, *patch_size))
    nn.init.constant_(prompt.fusion[-1].weight, 0.3)
    nn.init.constant_(prompt.fusion[-1].bias, 0.1)
    branches = prompt.amplitude_branch(spectrum.abs().log1p()), prompt.phase_branch(spectrum.angle())
    expected = prompt.fusion(torch.cat([*branches, torch.ones(spectrum.shape)], dim=1)).exp()
    torch.testing.assert_close(prompt.compute_gain(spectrum), expected, rtol=1e-3, atol=1e-3)


def test_prompt_gain_depends_on_image():
    prompt = FrequencyPrompt((16, 16))
    nn.init.ones_(prompt.fusion[-1].weight)
    gains = prompt.compute_gain(torch.fft.rfft2(generate_noise(2, 1, 16, 16)))
    assert (gains[0] - gains[1]).abs().max() > 0.1


def test_running_statistics_use_momentum_or_unweighted_mean():
    batches = [generate_noise(4, 2, 5, 5, seed=seed) + seed for seed in range(3)]
    means = torch.stack([batch.mean((0, 2, 3)) for batch in batches])
    layer = nn.BatchNorm2d(2)
    update_running_statistics(layer, batches, CPU_FLOAT32_CONTEXT, momentum=0.1)
    torch.testing.assert_close(layer.running_mean, torch.tensor([0.081, 0.09, 0.1]) @ means)
    update_running_statistics(layer, batches, CPU_FLOAT32_CONTEXT, momentum=None)
    torch.testing.assert_close(layer.running_mean, means.mean(0))
