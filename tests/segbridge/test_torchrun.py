"""Two torchrun processes with the gloo backend give the results of a single process."""

import json
import subprocess
import sys

import numpy as np

import segbridge
from tests.helpers import read_voxels

# Lists the gloo threads that remain at exit, which can intermittently abort the process.
CLI_SCRIPT = """
import atexit, pathlib, runpy, sys

def print_gloo_threads():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print("Remaining:", [name for name in names if "gloo" in name], file=sys.stderr)

atexit.register(print_gloo_threads)
runpy.run_module("segbridge", run_name="__main__")
"""


def run_on_two_processes(*arguments):
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    program = ["--no-python", sys.executable, "-P", "-c", CLI_SCRIPT]
    command = [*launcher, "--nproc-per-node", 2, *program, *arguments, "--device", "cpu", "--json"]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "_gloo" not in result.stderr, result.stderr
    assert result.stderr.count("Remaining:") == 2, result.stderr
    return json.loads(result.stdout)


def test_two_processes_match_single_process_in_training_and_prediction(sites, ct_data, tmp_path):
    training_flags = ("--preset", "plain", "--steps", 300, "--dimensions", 2, "--seed", 1)
    assert run_on_two_processes("source", "train", sites.source_directory, ct_data, *training_flags)["number"] == 2
    dice = []
    for model_number in (1, 2):
        sites.target.fetch(sites.source.release(to="south", approved_by="officer", model=model_number).path)
        sites.target.predict(ct_data, tmp_path / str(model_number))
        dice.append(segbridge.evaluate(tmp_path / str(model_number), ct_data / "labelsTr").mean.dice)
    assert dice[1] > dice[0] - 5 > 70

    assert run_on_two_processes("target", "adapt", sites.target_directory, ct_data, "--steps", 3)["number"] == 3
    assert (
        len(run_on_two_processes("target", "predict", sites.target_directory, ct_data, tmp_path / "two")["files"]) == 10
    )
    for name, path in sites.target.predict(ct_data, tmp_path / "one").files.items():
        np.testing.assert_array_equal(read_voxels(path), read_voxels(tmp_path / "two" / f"{name}.nii.gz"))


ONE_UNUSABLE_GPU_SCRIPT = """
import os, torch
from shared.runtime import gpu_probe
from shared.runtime.device import DeviceContext
torch.cuda.device_count = lambda: 2
torch.cuda.set_device = lambda index: None
gpu_probe._probe_gpu = lambda index: "busy" if index == 1 else None
for _ in range(2):  # Before and after the process group exists.
    device_context = DeviceContext.detect()
    ranks = device_context.distributed.all_gather(device_context.distributed.rank)
    os.write(1, f"{device_context.device} {ranks} {device_context.fallback_reason}\\n".encode())
"""


def test_all_processes_use_the_cpu_if_one_gpu_is_unusable():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    program = ["--nproc-per-node", "2", "--no-python", sys.executable, "-c", ONE_UNUSABLE_GPU_SCRIPT]
    result = subprocess.run([*launcher, *program], capture_output=True, text=True, timeout=300)
    lines = [line for line in result.stdout.splitlines() if "Gloo" not in line]
    assert lines == ["cpu [0, 1] process 1: cuda:1: busy"] * 4, result.stderr
    assert result.stderr.count("Using the CPU") == 1
