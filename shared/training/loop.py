"""The training loop, shared by source training and every adaptation method."""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shared.runtime.device import DeviceContext
from shared.runtime.progress import Progress, ignore_progress
from shared.training.checkpoint import load_checkpoint, save_checkpoint
from shared.training.cuda_graph import CudaGraphStep
from shared.training.stages import Stage

CHECKPOINT_SECONDS = 30.0
_WARMUP_FRACTION = 0.03

LossFunction = Callable[[Generator], Tensor]
"""Samples a batch with the generator, and returns its loss."""


@dataclass(frozen=True, eq=False)
class LossHistory:
    """The loss at each step of one call of `optimise`."""

    stage: str
    losses: np.ndarray


@dataclass(frozen=True)
class RunContext:
    """The device, directory, seed and progress callback of one long-running job."""

    device_context: DeviceContext
    directory: Path
    """Holds checkpoints and intermediate files. A job that is given the same directory resumes."""
    seed: int = 0
    progress: Progress = ignore_progress
    loss_histories: list[LossHistory] = field(default_factory=list)
    """Each completed call of `optimise` appends one."""

    def create_rng(self, key: str, step: int = 0) -> Generator:
        """Return a generator that depends only on the seed, `key` and `step`, so that a resumed run is reproducible.

        `key` is a constant such as `Stage.key`, never a progress label.
        """
        return np.random.default_rng([self.seed, zlib.crc32(key.encode()), step])

    def get_path(self, key: str, suffix: str = "") -> Path:
        """Return this process's path for the intermediate files of `key`, a constant such as `Stage.key`."""
        distributed_context = self.device_context.distributed
        subdirectory = "" if distributed_context.is_main_process else f"process-{distributed_context.rank}"
        return self.directory / subdirectory / ("-".join(key.lower().split()) + suffix)


def compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Return the multiplier of the peak learning rate: a linear warm-up, and then a linear decay to zero."""
    return min((step + 1) / (_WARMUP_FRACTION * step_count + 1), 1 - step / step_count)


@dataclass(frozen=True)
class StagedLoss:
    """A loss function in two parts, so that a CUDA graph can capture the second.

    `compute_loss` must always receive the same shapes, and must not synchronize with the host.
    """

    sample_inputs: Callable[[Generator], Sequence[Tensor]]
    compute_loss: Callable[..., Tensor]

    def __call__(self, rng: Generator) -> Tensor:
        """Sample inputs and return their loss."""
        return self.compute_loss(*self.sample_inputs(rng))


class _LossModule(nn.Module):
    """Wraps a loss function in a module, so that DDP can average its gradients over the processes."""

    def __init__(self, network: nn.Module, loss_function: LossFunction) -> None:
        super().__init__()
        self.network = network
        self.loss_function = loss_function

    def forward(self, rng: Generator) -> Tensor:
        return self.loss_function(rng)


def _create_step_function(
    network: nn.Module, optimizers: Sequence[Optimizer], loss_function: LossFunction, device_context: DeviceContext
) -> Callable[[Generator], Tensor]:
    """Return a function that runs one optimization step and returns its loss."""

    def update_parameters(loss: Tensor) -> Tensor:
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        network.zero_grad()
        return loss.detach()

    device_context.prepare_optimizers(optimizers)
    if device_context.distributed.world_size > 1:
        parallel_loss = DistributedDataParallel(_LossModule(network, loss_function), find_unused_parameters=True)
        return lambda rng: update_parameters(parallel_loss(rng))
    if device_context.is_gpu and isinstance(loss_function, StagedLoss):
        graph_step = CudaGraphStep(lambda *inputs: update_parameters(loss_function.compute_loss(*inputs)), optimizers)
        return lambda rng: graph_step(*loss_function.sample_inputs(rng))
    return lambda rng: update_parameters(loss_function(rng))


def optimise(
    network: nn.Module,
    optimisers: Sequence[Optimizer],
    draw_loss: LossFunction,
    *,
    steps: int,
    stage: Stage | str,
    run: RunContext,
    constant_learning_rate: bool = False,
    step_range: range | None = None,
    eval_modules: Sequence[nn.Module] = (),
) -> None:
    """Minimize the loss of random batches, resuming from the stage's checkpoint if there is one.

    Args:
        network: Trained in place, and left in evaluation mode.
        optimisers: Their initial learning rates are the peaks of the schedule.
        draw_loss: Samples a batch with the given generator, and returns its loss.
        steps: The total number of steps.
        stage: Names the checkpoint and the progress messages, and seeds the generators.
        run: The job's device, directory, seed and progress callback.
        constant_learning_rate: Disables the warm-up and the decay.
        step_range: Run only these steps, and write no checkpoint. The caller keeps the state between calls.
        eval_modules: Submodules that stay in evaluation mode, such as batch-norm layers with frozen statistics.
    """
    stage = Stage.from_value(stage)
    device_context = run.device_context
    distributed_context = device_context.distributed
    checkpoint_path = run.get_path(stage.key, ".safetensors")
    checkpoint = distributed_context.run_on_main_process(
        lambda: checkpoint_path.read_bytes() if checkpoint_path.exists() else None
    )
    restored_losses = load_checkpoint(checkpoint, network, optimisers) if checkpoint else torch.zeros(0)
    losses = torch.cat([restored_losses, torch.zeros(steps - len(restored_losses))]).to(device_context.device)
    remaining_steps = range(len(restored_losses), steps) if step_range is None else step_range
    saves_checkpoints = distributed_context.is_main_process and step_range is None
    seed_key = stage.key if distributed_context.is_main_process else f"{stage.key} {distributed_context.rank}"
    parameter_groups = [group for optimizer in optimisers for group in optimizer.param_groups]
    peak_learning_rates = [group.setdefault("peak", group["lr"]) for group in parameter_groups]
    network.train()
    for module in eval_modules:
        module.eval()
    run_step = _create_step_function(network, optimisers, draw_loss, device_context)

    last_save_time = time.monotonic()
    run.progress(stage.label, remaining_steps.start, steps)
    with device_context.enable_cudnn_benchmark():
        for step in remaining_steps:
            factor = 1 if constant_learning_rate else compute_learning_rate_factor(step, steps)
            for group, peak_learning_rate in zip(parameter_groups, peak_learning_rates, strict=True):
                group["lr"] = peak_learning_rate * factor
            with device_context.fork_rng(run.create_rng(f"{seed_key} torch", step)):
                losses[step] = run_step(run.create_rng(seed_key, step))
            is_checkpoint_due = step + 1 == steps or time.monotonic() - last_save_time >= CHECKPOINT_SECONDS
            if saves_checkpoints and is_checkpoint_due:
                save_checkpoint(checkpoint_path, losses[: step + 1], network, optimisers)
                last_save_time = time.monotonic()
            run.progress(stage.label, step + 1, steps)

    if distributed_context.world_size > 1:  # The processes' batch-norm statistics differ.
        for buffer in network.buffers():
            torch.distributed.broadcast(buffer, 0)
    network.eval()
    first_step = step_range.start if step_range else 0
    run.loss_histories.append(LossHistory(stage.label, losses[first_step : remaining_steps.stop].cpu().numpy()))
