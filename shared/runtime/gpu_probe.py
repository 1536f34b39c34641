"""Finds a GPU that can run kernels. `torch.cuda.device_count()` also counts GPUs that cannot."""

import os
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch.nn import functional

_NVIDIA_CONTROL_DEVICE = Path("/dev/nvidiactl")


@dataclass(frozen=True)
class ProbeResult:
    """The outcome of a search for a usable GPU."""

    index: int | None = None
    """The first usable GPU, or None."""
    errors: tuple[str, ...] = ()
    """Why each GPU that was tried before it is unusable."""
    is_gpu_present: bool = False
    """Whether the machine has a visible GPU, usable or not."""


def find_usable_gpu(index: int | None = None) -> ProbeResult:
    """Probe GPU `index`, or by default each GPU in order until one runs a kernel."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        device_count = torch.cuda.device_count()
    if device_count == 0:
        return _diagnose_missing_gpu([str(warning.message) for warning in caught_warnings])
    if index is not None and index >= device_count:
        return ProbeResult(None, (f"cuda:{index} does not exist: {device_count} GPU(s) are visible",), True)
    errors: list[str] = []
    for candidate in range(device_count) if index is None else [index]:
        error = _probe_gpu(candidate)
        if error is None:
            return ProbeResult(candidate, tuple(errors), True)
        errors.append(f"cuda:{candidate}: {error}")
    return ProbeResult(None, tuple(errors), True)


def _diagnose_missing_gpu(warning_messages: list[str]) -> ProbeResult:
    """With an outdated driver torch counts no GPU, and reports the cause only as a warning."""
    if warning_messages:
        return ProbeResult(None, tuple(map(_summarize_message, warning_messages)), True)
    is_gpu_present = _NVIDIA_CONTROL_DEVICE.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    if not torch.backends.cuda.is_built():
        return ProbeResult(None, (f"torch {torch.__version__} is built without CUDA",), is_gpu_present)
    # torch warns once per process, but initialization raises the same cause every time.
    return ProbeResult(None, (_probe_gpu(0) or "no GPU is visible",), is_gpu_present)


def _probe_gpu(index: int) -> str | None:
    """Return why GPU `index` is unusable, or None."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            _run_probe_kernels(index)
        except Exception as error:  # torch raises RuntimeError, AssertionError and DeferredCudaCallError.
            # An unsupported architecture is named in a warning; the error says only "no kernel image".
            details = [" ".join(str(warning.message).split()) for warning in caught_warnings[:1]]
            return "; ".join([_summarize_message(str(error) or type(error).__name__), *details])
    return None


@cache  # Only success is cached, so a GPU that was busy is probed again.
def _run_probe_kernels(index: int) -> None:
    """Run a kernel from each of torch, cuDNN, cuBLAS and cuFFT, which load and fail independently."""
    with torch.cuda.device(index):
        values = torch.ones(2, 8, 8, 8, device=torch.device("cuda", index))
        features = functional.conv2d(values, values, padding=3).flatten(1)
        torch.fft.rfft(features @ features.T).abs().sum().item()


def _summarize_message(message: str) -> str:
    """Keep the first line. torch appends generic debugging advice to CUDA errors."""
    return message.strip().partition("\n")[0].rstrip(".")
