"""`segbridge doctor`, and how the command line reports an unusable GPU."""

import json
import subprocess
import sys

import torch

import segbridge

SCRIPT = """
import torch
from shared.runtime import gpu_probe
from segbridge.cli.app import main
def raise_driver_error(index):
    raise RuntimeError("the driver is too old")
torch.cuda.device_count = lambda: 1
gpu_probe._run_probe_kernels = raise_driver_error
{setup}
main()
"""
WARNING = "A GPU cannot be used (cuda:0: the driver is too old). Using the CPU."


def run_doctor(*arguments, setup=""):
    script = SCRIPT.format(setup=setup)
    return subprocess.run([sys.executable, "-c", script, "doctor", *arguments], capture_output=True, text=True)


def test_doctor_reports_unusable_gpu_and_passes_on_cpu():
    result = run_doctor("--json")
    assert (result.returncode, result.stderr) == (0, f"Warning: {WARNING}\n")
    report = json.loads(result.stdout)
    assert (report["device"], report["passed"], len(report["checks"])) == ("cpu", True, 12)
    assert report["versions"]["torch"] == torch.__version__


def test_failed_self_test_exits_with_1_and_gpu_warning_is_logged_as_json():
    setup = """
from segbridge.cli import service
from segbridge.cli import app
from shared.runtime.device import DeviceContext
app.show_device_warnings = lambda: (service.show_device_warnings(), service.enable_event_logging())
DeviceContext.move_batch_to_device = lambda self, tensor: tensor.flip(-1)
"""
    result = run_doctor(setup=setup)
    event, error = result.stderr.splitlines()
    assert (result.returncode, json.loads(event)["reason"]) == (1, WARNING)
    assert error.startswith("Error: The self-test failed on cpu")
    assert "FAILED" in result.stdout


def test_doctor_reports_exceptions_and_preserves_rng_state(monkeypatch):
    def raise_kernel_error(*arguments):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(torch, "baddbmm", lambda *arguments, **options: raise_kernel_error())
    random_state = torch.get_rng_state()
    report = segbridge.doctor(device="cpu")
    assert not report.passed
    assert {check.exception for check in report.checks if not check.passed} == {"RuntimeError: no kernel image"}
    assert torch.equal(torch.get_rng_state(), random_state)
