"""Accelerated code paths against float32 on a CPU. This file runs on a GPU machine without imaging libraries."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from shared.augmentation.intensity import LESION_DOMAIN_RANDOMIZATION
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.io.scan import Geometry
from shared.networks.batch_norm import compute_mean_and_variance
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import PreprocessedCase, save_array
from shared.runtime.device import DeviceContext
from shared.self_test import run_self_test
from shared.training import loop, patch_sampler
from shared.training.loop import RunContext
from shared.training.patch_sampler import PatchSampler, SpatialAugmentationConfig
from shared.training.supervised import Trainer, TrainingConfig
from source_site.training.planning import derive_plan
from target_site.adaptation.methods.sliced_wasserstein import compute_sliced_wasserstein, sample_directions

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def generate_noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("shape", "spacing", "dimensions"),
    [
        ((32, 32, 1), (1, 1, 5), 3),
        ((32, 32, 2), (1, 1, 1), 3),
        ((32, 32, 5), (1, 1, 5), 3),
        ((24, 40, 8), (1, 1, 1), 3),
        ((32, 32, 16), (1, 1, 1), 3),
        ((35, 50, 35), (1, 1, 1), 3),
        ((64, 40, 12), (1, 1, 5), 2),
        ((2, 64, 12), (1, 1, 5), 2),
    ],
)
def test_autocast_weight_gradients_match_float32_for_each_layer(device, shape, spacing, dimensions):
    plan = derive_plan(
        [Geometry(shape, np.diag([*spacing, 1.0]))], ("CT",), {1: "a"}, size="small", dimension_count=dimensions
    )
    network = Segmenter(plan)
    device_context = DeviceContext.detect(device)
    inputs = {}
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.register_forward_pre_hook(lambda layer, arguments: inputs.update({layer: arguments[0].detach()}))
    network(generate_noise(plan.batch_size, plan.input_channel_count, *plan.patch_size))
    for layer, features in list(inputs.items()):
        output = layer(features)
        output_gradient = generate_noise(*output.shape) - 0.5
        (expected,) = torch.autograd.grad(output, layer.weight, output_gradient)
        with device_context.autocast():
            output = device_context.move_module_to_device(layer)(device_context.move_batch_to_device(features))
        (actual,) = torch.autograd.grad(
            output, layer.weight, device_context.move_batch_to_device(output_gradient).to(output.dtype)
        )
        assert (actual.cpu() - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("precision", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("spatial_shape", [(9, 8), (4, 5, 6)])
def test_channel_statistics_and_gradients_match_autograd(device, precision, tolerance, spatial_shape):
    features = (
        DeviceContext.detect(device)
        .move_batch_to_device(generate_noise(3, 5, *spatial_shape).to(precision))
        .requires_grad_()
    )
    variance, mean = torch.var_mean(features.float(), (0, *range(2, features.ndim)), correction=0)
    actual = torch.stack(compute_mean_and_variance(features))
    expected = torch.stack([mean, variance])
    output_gradient = generate_noise(2, 5).to(device)
    torch.testing.assert_close(actual, expected)
    actual_gradient = torch.autograd.grad(actual, features, output_gradient)[0].float()
    expected_gradient = torch.autograd.grad(expected, features, output_gradient)[0].float()
    assert (actual_gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_self_test_passes(device, precision):
    checks = run_self_test(replace(DeviceContext.detect(device), precision=precision))
    assert len(checks) == 12
    assert [check for check in checks if not check.passed] == []


@pytest.mark.parametrize("factor", [0.0, 2.0])
def test_self_test_detects_wrong_gradient_in_one_layer(monkeypatch, factor):
    move_module = DeviceContext.move_module_to_device

    def move_module_and_corrupt_gradient(self, network):
        weight = move_module(self, network).backbone.narrow[0].weight
        if weight.requires_grad:
            weight.register_hook(lambda gradient: gradient * factor)
        return network

    monkeypatch.setattr(DeviceContext, "move_module_to_device", move_module_and_corrupt_gradient)
    checks = run_self_test(DeviceContext.detect("cpu"))
    assert [check.quantity for check in checks if not check.passed] == ["gradients"] * 4


@needs_gpu
def test_auto_selects_usable_gpu():
    assert DeviceContext.detect("auto").is_gpu


@needs_gpu
def test_sliced_wasserstein_on_gpu_matches_cpu():
    points = generate_noise(2, 500, 5)
    directions = sample_directions(20, 5, np.random.default_rng(0))
    on_gpu = compute_sliced_wasserstein(*points.cuda(), directions.cuda())
    torch.testing.assert_close(on_gpu.cpu(), compute_sliced_wasserstein(*points, directions))


@pytest.fixture(params=[2, 3])
def plan_and_cases(request, tmp_path):
    label_map = np.zeros((16, 48, 40), np.uint8)
    label_map[3:-3, 10:30, 8:22] = 1
    image = 0.2 + 0.4 * label_map[None] + 0.2 * generate_noise(1, *label_map.shape).numpy()
    case = PreprocessedCase("case", save_array(tmp_path / "image.npy", image.astype(np.float16)), (1.0, 1.0, 1.0))
    plan = derive_plan(
        [Geometry((40, 48, 16), np.eye(4))], ("CT",), {1: "a"}, size="small", dimension_count=request.param
    )
    return plan, [case.attach_label_map(save_array(tmp_path / "labels.npy", label_map))]


@needs_gpu
@pytest.mark.parametrize("cache_fraction", [0.2, 0.0])
def test_gpu_patches_and_probabilities_match_cpu(plan_and_cases, monkeypatch, cache_fraction):
    monkeypatch.setattr(patch_sampler, "_GPU_CACHE_FRACTION", cache_fraction)
    plan, cases = plan_and_cases
    results = []
    for device_context in (DeviceContext.detect("cpu"), DeviceContext.detect("cuda")):
        batch = PatchSampler(cases, plan, device_context, SpatialAugmentationConfig()).draw(np.random.default_rng(0))
        predictor = SlidingWindowPredictor(Segmenter(plan), replace(device_context, precision=torch.float32))
        probabilities = torch.cat(list(predictor.iterate_probability_slabs(cases[0].load_image(), 1.0)), dim=1)
        results.append([tensor.cpu().float() for tensor in (batch.images, batch.classes, probabilities)])
    for on_cpu, on_gpu in zip(*results, strict=True):
        assert (on_cpu - on_gpu).abs().mean() < 1e-3


@needs_gpu
@pytest.mark.parametrize("use_plain_adam", [False, True])
def test_cuda_graph_losses_match_eager_losses(plan_and_cases, tmp_path, monkeypatch, use_plain_adam):
    plan, cases = plan_and_cases
    device_context = replace(DeviceContext.detect("cuda"), precision=torch.float32)
    config = TrainingConfig(
        LESION_DOMAIN_RANDOMIZATION,
        learning_rate=1e-3,
        use_plain_adam=use_plain_adam,
        lesion_intensity_augmentation=LESION_DOMAIN_RANDOMIZATION,
    )

    def train_and_get_losses(name):
        run = RunContext(device_context, tmp_path / name)
        Trainer(device_context.move_module_to_device(Segmenter(plan)), cases, config, (1,), run).train(16, "fit")
        return run.loss_histories[0].losses

    graph_losses = train_and_get_losses("graph_losses")
    monkeypatch.setattr(loop, "CudaGraphStep", lambda step, optimizers: step)
    np.testing.assert_allclose(graph_losses, train_and_get_losses("eager"), rtol=0.03)
    assert graph_losses[-4:].mean() < graph_losses[:4].mean()


@needs_gpu
def test_training_steps_do_not_synchronize_with_gpu(plan_and_cases, tmp_path):
    plan, cases = plan_and_cases
    device_context = DeviceContext.detect("cuda")
    is_checked_by_step = []

    def set_sync_debug_mode(stage, completed_count, total_count):
        is_checked_by_step.append(
            5 <= completed_count < 10
        )  # After the graph is captured, and before the last checkpoint.
        torch.cuda.set_sync_debug_mode("error" if is_checked_by_step[-1] else "default")

    config = TrainingConfig(LESION_DOMAIN_RANDOMIZATION)
    run = RunContext(device_context, tmp_path, progress=set_sync_debug_mode)
    try:
        Trainer(device_context.move_module_to_device(Segmenter(plan)), cases, config, (), run).train(12, "fit")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(is_checked_by_step) == 5
