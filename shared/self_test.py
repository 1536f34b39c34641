"""Compares a device's training step and prediction with float32 on the CPU."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shared.config.network import NetworkConfig
from shared.config.plan import Plan
from shared.config.preprocessing import PreprocessingConfig
from shared.config.structure import Structure
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.networks.batch_norm import update_running_statistics
from shared.networks.prompts import FrequencyPrompt
from shared.networks.segmenter import Segmenter, fork_rng_with_seed
from shared.runtime.device import DeviceContext
from shared.runtime.distributed import DistributedContext
from shared.training.cuda_graph import EAGER_STEP_COUNT
from shared.training.loop import RunContext, StagedLoss, optimise
from shared.training.losses import compute_dice_cross_entropy_loss
from shared.training.optimizers import create_optimizers

_REFERENCE_CONTEXT = DeviceContext(torch.device("cpu"), torch.float32)
_TOLERANCES = {
    torch.float32: {"loss": 0.002, "gradients": 0.05, "prediction": 0.005},  # Allows for cuDNN's TF32.
    torch.bfloat16: {"loss": 0.01, "gradients": 0.3, "prediction": 0.03},
}


@dataclass(frozen=True)
class SelfTestCheck:
    """One quantity of one network, compared with the reference."""

    network: str
    quantity: str
    """One of loss, gradients and prediction."""
    relative_error: float | None
    """The norm of the difference over the norm of the reference, or None if the computation raised."""
    tolerance: float
    passed: bool
    exception: str | None = None


def run_self_test(device_context: DeviceContext) -> list[SelfTestCheck]:
    """Compare small 2D and 3D networks on the device, with and without a prompt, with the CPU's float32 results."""
    device_context = replace(device_context, distributed=DistributedContext())
    checks = []
    for dimension_count in (2, 3):
        for has_prompt in (False, True):
            name = f"{dimension_count}D with prompt" if has_prompt else f"{dimension_count}D"
            network = _create_network(dimension_count, has_prompt=has_prompt)
            checks += _run_checks(name, ("loss", "gradients"), partial(_compare_training_step, network), device_context)
            checks += _run_checks(name, ("prediction",), partial(_compare_prediction, network), device_context)
    return checks


def _run_checks(
    name: str,
    quantities: tuple[str, ...],
    compute_errors: Callable[[DeviceContext], tuple[float, ...]],
    device_context: DeviceContext,
) -> list[SelfTestCheck]:
    tolerances = _TOLERANCES[device_context.precision]
    try:
        errors = compute_errors(device_context)
    except Exception as exception:  # Any failure of the device is a result of the test.
        message = f"{type(exception).__name__}: {exception}"
        return [SelfTestCheck(name, quantity, None, tolerances[quantity], False, message) for quantity in quantities]
    return [
        SelfTestCheck(name, quantity, error, tolerances[quantity], error <= tolerances[quantity])
        for quantity, error in zip(quantities, errors, strict=True)
    ]


def _create_network(dimension_count: int, *, has_prompt: bool) -> Segmenter:
    plan = Plan(
        size="small",
        channels=("CT",),
        structures=(Structure("first", 1), Structure("second", 2)),
        preprocessing=PreprocessingConfig(((1, 0, 0), (0, 1, 0), (0, 0, 1)), (1, 1, 1), keep_thick_slices=False),
        patch_size=(32, 32) if dimension_count == 2 else (8, 16, 16),
        batch_size=4,
        neighbor_slice_count=0,
        neighbor_gap_mm=0,
        network=NetworkConfig((16, 32), ((1,) * dimension_count, (2,) * dimension_count)),
    )
    network = Segmenter(plan)
    if has_prompt:
        with fork_rng_with_seed(0):
            network.prompt = FrequencyPrompt(plan.patch_size)
            # The last layer starts at zero, which would zero the gradients of the layers before it.
            nn.init.normal_(network.prompt.fusion[-1].get_parameter("weight"), std=0.1)
    images, _ = _generate_batch((plan.batch_size, *plan.patch_size), seed=0)
    update_running_statistics(network, [images], _REFERENCE_CONTEXT, momentum=None)
    return network


def _generate_batch(shape: tuple[int, ...], *, seed: int) -> tuple[Tensor, Tensor]:
    """Return noisy images (batch, 1, *spatial) whose intensity depends on their label maps (batch, *spatial)."""
    rng = np.random.default_rng(seed)
    label_maps = rng.integers(3, size=(shape[0], *(side // 4 for side in shape[1:])))
    for axis in range(1, len(shape)):
        label_maps = label_maps.repeat(4, axis)
    images = 0.1 + 0.4 * label_maps + rng.normal(0, 0.05, shape)
    return torch.from_numpy(images).float()[:, None], torch.from_numpy(label_maps)


class _GradientRecorder(Optimizer):
    """Copies the gradients at each step, which also works inside a CUDA graph."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.gradients = [torch.zeros_like(parameter) for parameter in self.param_groups[0]["params"]]

    def step(self, closure: Any = None) -> Any:
        for gradient, parameter in zip(self.gradients, self.param_groups[0]["params"], strict=True):
            gradient.copy_(parameter.grad)


def _compare_training_step(network: Segmenter, device_context: DeviceContext) -> tuple[float, float]:
    """Return the errors of the loss and of the gradients at the last step, which a GPU replays from a graph."""
    step_count = EAGER_STEP_COUNT + 2 if device_context.is_gpu else 1
    shape = (network.plan.batch_size, *network.plan.patch_size)
    batches = [_generate_batch(shape, seed=seed) for seed in reversed(range(step_count))]
    loss, gradients = _run_training_steps(device_context.move_module_to_device(network.copy()), batches, device_context)

    reference = network.copy().train()
    images, label_maps = batches[-1]
    expected_loss = compute_dice_cross_entropy_loss(reference(images), label_maps)
    expected_loss.backward()
    # Compared by layer, so that an error in one kernel is not averaged away. The prompt is one group.
    gradients_by_layer: dict[str, list[tuple[Tensor, Any]]] = {}
    for (name, parameter), gradient in zip(reference.named_parameters(), gradients, strict=True):
        layer_name = "prompt" if name.startswith("prompt.") else name.rpartition(".")[0]
        gradients_by_layer.setdefault(layer_name, []).append((gradient, parameter.grad))
    errors = [_compute_relative_error(*zip(*pairs, strict=True)) for pairs in gradients_by_layer.values()]
    return _compute_relative_error([loss], [expected_loss]), float(np.max(errors))


def _run_training_steps(
    network: Segmenter, batches: list[tuple[Tensor, Tensor]], device_context: DeviceContext
) -> tuple[Tensor, list[Tensor]]:
    """Run the training loop and its optimizers at learning rate 0. Return the last loss and gradients."""
    remaining_batches = iter(batches)

    def fetch_batch(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        images, label_maps = next(remaining_batches)
        return device_context.move_batch_to_device(images), device_context.copy_to_device_async(label_maps)

    def compute_loss(images: Tensor, label_maps: Tensor) -> Tensor:
        with device_context.autocast():
            logits = network(images)
        return compute_dice_cross_entropy_loss(logits, label_maps)

    recorder = _GradientRecorder(network.parameters())
    optimizers = [recorder, *create_optimizers(network, device_context, learning_rate=0.0, weight_decay=0.0)]
    loss = StagedLoss(fetch_batch, compute_loss)
    with tempfile.TemporaryDirectory() as directory:
        run = RunContext(device_context, Path(directory))
        optimise(network, optimizers, loss, steps=len(batches), stage="Self-test", run=run)
    return torch.tensor(run.loss_histories[0].losses[-1]), recorder.gradients


def _compare_prediction(network: Segmenter, device_context: DeviceContext) -> tuple[float]:
    """Return the error of the class probabilities of a volume that needs several windows."""
    images, _ = _generate_batch((1, 8, 16, 72), seed=1)
    actual = _predict_probabilities(network, images[0], device_context)
    expected = _predict_probabilities(network, images[0], _REFERENCE_CONTEXT)
    return (_compute_relative_error([actual], [expected]),)


def _predict_probabilities(network: Segmenter, image: Tensor, device_context: DeviceContext) -> Tensor:
    slabs = SlidingWindowPredictor(network, device_context).iterate_probability_slabs(image.numpy(), slice_spacing=1.0)
    return torch.cat(list(slabs), dim=1)


def _compute_relative_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    actual_values = torch.cat([tensor.detach().cpu().flatten() for tensor in actual])
    expected_values = torch.cat([tensor.detach().flatten() for tensor in expected])
    return float((actual_values - expected_values).norm() / expected_values.norm())
