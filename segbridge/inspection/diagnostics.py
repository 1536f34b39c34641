"""The report of `segbridge doctor`."""

import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

import torch

from shared.runtime.device import DeviceContext
from shared.self_test import SelfTestCheck, run_self_test

_PACKAGES = ("numpy", "scipy", "safetensors", "nibabel", "pydicom", "SimpleITK", "grpcio", "flwr")


@dataclass(frozen=True)
class DoctorReport:
    """The installation, the selected device, and the results of the self-test."""

    versions: dict[str, str | None]
    """None for a component that is not installed."""
    device: str
    device_name: str
    fallback_reason: str | None
    """Why a GPU that is present was not selected."""
    precision: str
    threads: int
    checks: list[SelfTestCheck]
    passed: bool


def diagnose_installation(device: str, segbridge_version: str) -> DoctorReport:
    """Select `device` as every command does, and run the self-test on it."""
    device_context = DeviceContext.detect(device)
    checks = run_self_test(device_context)
    return DoctorReport(
        versions={
            "segbridge": segbridge_version,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            **{package: _get_package_version(package) for package in _PACKAGES},
        },
        device=str(device_context.device),
        device_name=torch.cuda.get_device_name(device_context.device) if device_context.is_gpu else _get_cpu_name(),
        fallback_reason=device_context.fallback_reason,
        precision=str(device_context.precision).removeprefix("torch."),
        threads=torch.get_num_threads(),
        checks=checks,
        passed=all(check.passed for check in checks),
    )


def _get_package_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _get_cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
