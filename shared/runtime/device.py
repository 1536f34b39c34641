"""Selection of the device, precision, memory format and allocator settings. No other module sets them."""

import ctypes
import logging
import platform
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shared.errors import DeviceWarning, InputError, TrainingError
from shared.runtime.distributed import DistributedContext, get_local_rank
from shared.runtime.events import GPU_UNAVAILABLE, emit_event
from shared.runtime.gpu_probe import ProbeResult, find_usable_gpu

Module = TypeVar("Module", bound=nn.Module)

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_FLOAT32_STEP_FACTOR = 0.375


@dataclass(frozen=True)
class DeviceContext:
    """The device, autocast precision and process group of a computation."""

    device: torch.device
    precision: torch.dtype
    distributed: DistributedContext = field(default_factory=DistributedContext)
    fallback_reason: str | None = None
    """Why a GPU that is present was not selected."""

    @classmethod
    def detect(cls, device: str = "auto") -> "DeviceContext":
        """Return the fastest supported configuration for `device`: "auto", "cpu", "cuda" or "cuda:N".

        "auto" selects the first GPU that runs a kernel, and otherwise the CPU. It reports an unusable GPU as a
        `DeviceWarning` and as the event "gpu-unavailable".

        Raises:
            InputError: `device` is unknown, or names a GPU that is unusable.
        """
        selected_device, distributed_context, fallback_reason = _select_device(device)
        if selected_device.type == "cuda":  # Streams, graphs and generators all use the current device.
            torch.cuda.set_device(selected_device)
        if fallback_reason and distributed_context.is_main_process:
            _report_fallback(fallback_reason, str(selected_device))
        _configure_allocator()
        precision = torch.bfloat16 if _has_native_bfloat16(selected_device) else torch.float32
        return cls(selected_device, precision, distributed_context, fallback_reason)

    @property
    def is_gpu(self) -> bool:
        """Whether the device is a CUDA GPU."""
        return self.device.type == "cuda"

    def scale_step_limit(self, max_steps: int) -> int:
        """Return `max_steps`, multiplied by 0.375 on a CPU without native bfloat16 to keep the run time similar."""
        if self.is_gpu or self.precision == torch.bfloat16:
            return max_steps
        return round(max_steps * _FLOAT32_STEP_FACTOR)

    def autocast(self) -> torch.autocast:
        """Return the context for forward passes. It is disabled when `precision` is float32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == torch.bfloat16)

    @contextmanager
    def enable_cudnn_benchmark(self) -> Iterator[None]:
        """Let cuDNN benchmark its kernels for work that repeats one set of shapes, unless determinism is requested.

        `cudnn.flags` is not used, because it resets every flag that it is not given.
        """
        cudnn = torch.backends.cudnn
        original_benchmark = cudnn.benchmark
        if self.is_gpu and not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
            cudnn.benchmark = True
        try:
            yield
        finally:
            cudnn.benchmark = original_benchmark

    def prepare_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        """On the CPU, disable torch's check for CUDA graph capture, which initializes even an unusable GPU."""
        if not self.is_gpu:
            for optimizer in optimizers:
                vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None

    def move_batch_to_device(self, tensor: Tensor) -> Tensor:
        """Return a batch of images or a kernel on the device, in the channels-last memory format."""
        return tensor.to(self.device, memory_format=_CHANNELS_LAST.get(tensor.ndim, torch.preserve_format))

    def copy_to_device_async(self, values: np.ndarray | Tensor) -> Tensor:
        """Return `values` on the device, without waiting for the kernels that are queued there."""
        tensor = torch.as_tensor(values)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.is_gpu and tensor.is_cpu else tensor

    @contextmanager
    def fork_rng(self, rng: np.random.Generator) -> Iterator[None]:
        """Seed torch's generator for this device from `rng`, and restore its state on exit."""
        generator = (
            torch.cuda.default_generators[torch.cuda.current_device()] if self.is_gpu else torch.default_generator
        )
        state = generator.get_state()
        generator.manual_seed(int(rng.integers(1 << 62)))
        try:
            yield
        finally:
            generator.set_state(state)

    def move_module_to_device(self, module: Module) -> Module:
        """Move `module` to the device in place, with channels-last kernels, and return it."""
        module.to(self.device)
        for parameter in module.parameters():
            parameter.data = self.move_batch_to_device(parameter.data)
        return module


@contextmanager
def translate_out_of_memory_error() -> Iterator[None]:
    """Convert torch's out-of-memory error to a TrainingError that lists the remedies."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The GPU ran out of memory. Free it and repeat the command, which resumes; or add --device cpu; "
            "or train with --size small."
        ) from error


def _select_device(device: str) -> tuple[torch.device, DistributedContext, str | None]:
    """Return the device, the process group and the fallback reason. Under torchrun, all use a GPU or none does."""
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", device)
    if match is None:
        raise InputError(f"There is no device {device!r}. Use auto, cpu, cuda or cuda:N.")
    index = get_local_rank()
    if index is None and match[1]:
        index = int(match[1])
    probe = ProbeResult() if device == "cpu" else find_usable_gpu(index)
    distributed_context, probes = DistributedContext.join_process_group(probe)
    errors = [
        f"process {rank}: {error}" if distributed_context.world_size > 1 else error
        for rank, result in enumerate(probes)
        for error in result.errors
    ]
    reason = "; ".join(errors) or None
    if probe.index is not None and all(result.index is not None for result in probes):
        return torch.device("cuda", probe.index), distributed_context, reason
    if device.startswith("cuda"):
        raise InputError(f"The device {device!r} cannot be used: {reason}. Correct that, or use --device cpu.")
    return torch.device("cpu"), distributed_context, reason if any(result.is_gpu_present for result in probes) else None


@cache  # A service selects its device for every scan, and reports each distinct reason once.
def _report_fallback(reason: str, device: str) -> None:
    message = f"A GPU cannot be used ({reason}). Using {'the CPU' if device == 'cpu' else device}."
    emit_event(GPU_UNAVAILABLE, logging.WARNING, reason=message, device=device)
    warnings.warn(message, DeviceWarning, stacklevel=3)


def _has_native_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _configure_allocator() -> None:
    """Stop glibc from returning freed activations to the kernel, which causes page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
