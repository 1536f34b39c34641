"""Device selection with unusable GPUs. torch's device queries are simulated, so these tests need no GPU."""

import warnings

import pytest
import torch
from torch import nn

from shared.errors import DeviceWarning, InputError
from shared.runtime import device as device_module
from shared.runtime import gpu_probe
from shared.runtime.device import DeviceContext
from shared.training.loop import RunContext, optimise
from tests.helpers import CPU_FLOAT32_CONTEXT

BUSY_ERROR = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
OLD_DRIVER_ERROR = "The NVIDIA driver on your system is too old (found version 12020)"


@pytest.fixture
def simulate_gpus(monkeypatch, tmp_path):
    """Each argument is one GPU's error message, or None for a GPU that works."""

    def install_fake_gpus(*errors):
        def run_kernels(index):
            if index >= len(errors):
                raise RuntimeError("No CUDA GPUs are available")
            if errors[index]:
                raise RuntimeError(f"{errors[index]}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
        monkeypatch.setattr(gpu_probe, "_run_probe_kernels", run_kernels)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(gpu_probe, "_NVIDIA_CONTROL_DEVICE", tmp_path / "nvidiactl")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    device_module._report_fallback.cache_clear()
    return install_fake_gpus


@pytest.mark.parametrize(
    "error", [BUSY_ERROR, OLD_DRIVER_ERROR, "no kernel image is available for execution on the device"]
)
def test_auto_falls_back_to_cpu_and_reports_cause_once(simulate_gpus, caplog, capsys, error):
    simulate_gpus(error)
    with pytest.warns(DeviceWarning, match="Using the CPU") as caught_warnings:
        contexts = [DeviceContext.detect(), DeviceContext.detect()]
    assert {(str(context.device), context.fallback_reason) for context in contexts} == {("cpu", f"cuda:0: {error}")}
    (record,) = caplog.records
    assert (record.msg, len(caught_warnings)) == ("gpu-unavailable", 1)
    assert error in record.fields["reason"]
    assert capsys.readouterr() == ("", "")
    with pytest.raises(InputError) as raised:
        DeviceContext.detect("cuda")
    assert error in str(raised.value)


def test_driver_warning_is_reported_when_device_count_is_zero(simulate_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: warnings.warn(OLD_DRIVER_ERROR, stacklevel=1) or 0)
    with pytest.warns(DeviceWarning, match="too old"):
        assert not DeviceContext.detect().is_gpu


def test_first_usable_gpu_is_selected(simulate_gpus):
    simulate_gpus(BUSY_ERROR, None)
    with pytest.warns(DeviceWarning, match="cuda:0.*busy.*Using cuda:1"):
        assert {str(DeviceContext.detect(name).device) for name in ("auto", "cuda", "cuda:1")} == {"cuda:1"}
    for name, cause in (("cuda:0", "busy"), ("cuda:2", "does not exist")):
        with pytest.raises(InputError, match=cause):
            DeviceContext.detect(name)


@pytest.mark.filterwarnings("error")
def test_machine_without_gpu_emits_no_warning(simulate_gpus, caplog):
    simulate_gpus()
    assert DeviceContext.detect().fallback_reason is None
    assert not caplog.records


def test_cpu_only_torch_build_is_reported_when_gpu_is_present(simulate_gpus, monkeypatch, tmp_path):
    simulate_gpus()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    (tmp_path / "nvidiactl").touch()
    with pytest.warns(DeviceWarning, match="built without CUDA"):
        DeviceContext.detect()


def test_cpu_training_does_not_query_busy_gpu(monkeypatch, tmp_path):
    def raise_busy_error():
        raise RuntimeError(BUSY_ERROR)

    network = nn.Linear(1, 1)
    initial_bias = network.bias.item()
    optimizer = torch.optim.Adam(network.parameters())
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", raise_busy_error)
    optimise(
        network,
        [optimizer],
        lambda rng: network.bias.sum(),
        steps=1,
        stage="fit",
        run=RunContext(CPU_FLOAT32_CONTEXT, tmp_path),
    )
    assert network.bias.item() < initial_bias


@pytest.mark.parametrize("deterministic", [False, True])
def test_cudnn_benchmark_context_preserves_caller_flags(deterministic):
    cudnn = torch.backends.cudnn
    with cudnn.flags(enabled=False, benchmark=False, deterministic=deterministic, allow_tf32=False):
        with DeviceContext(torch.device("cuda"), torch.float32).enable_cudnn_benchmark():
            assert (cudnn.enabled, cudnn.deterministic, cudnn.allow_tf32) == (False, deterministic, False)
            assert cudnn.benchmark is not deterministic
        assert not cudnn.benchmark


def test_unknown_device_is_rejected():
    with pytest.raises(InputError, match="no device 'tpu'"):
        DeviceContext.detect("tpu")
