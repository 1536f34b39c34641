"""After SIGKILL or a full disk, repeating a command must give the result of an uninterrupted run."""

import itertools
import os
import resource
import shutil
import signal
import sys
from functools import partial

import nibabel
import numpy as np
import pytest
import torch

from segbridge import SiteError, TrainingError
from shared.training import loop
from tests.forked_cli import run_forked_cli
from tests.helpers import hash_directory, run_cli


def schedule_kill_at_rename(kill_index):
    """Write a checkpoint at every step, and kill this process just before its atomic rename number `kill_index`."""
    loop.CHECKPOINT_SECONDS = 0
    rename_counter = itertools.count(1)

    def kill_at_rename(event, arguments):
        if event == "os.rename" and ".partial-" in str(arguments[0]) and next(rename_counter) == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_rename)


def hash_result_files(root):
    """Return the digest of each file under `root`, including partial ones, except those with timestamps."""
    return {
        name: digest
        for name, digest in hash_directory(root).items()
        if not (name.endswith(("record.json", "report.html", "jobs.sqlite")) or "/log." in name)
    }


# Each killed run resumes from the previous one, and must still reach its own kill index.
@pytest.mark.parametrize(
    ("command_name", "kill_indices"),
    [("train", (12, 6, 6)), ("fetch", (1, 3, 4)), ("adapt", (4, 9, 4)), ("predict", (2, 3, 2))],
)
def test_command_resumes_to_identical_result_after_kills_and_full_disk(
    sites, ct_data, mr_data, tmp_path, command_name, kill_indices
):
    if command_name != "fetch":
        sites.target.fetch(sites.bundle)
    reference_root = shutil.copytree(sites.root, tmp_path / "reference")
    initial_digests = hash_result_files(sites.root)
    with sites.source.serve("127.0.0.1:0") as address:
        arguments = {
            "train": ["source", "train", "source", ct_data, "--steps", "20"],
            "fetch": ["target", "fetch", "target", address],
            "adapt": ["target", "adapt", "target", mr_data, "--steps", "12", "--method", "gmm-swd"],
            "predict": ["target", "predict", "target", mr_data, "out"],
        }[command_name]
        assert run_cli(*arguments, cwd=reference_root).returncode == 0

        limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (300, 300))
        disk_full = run_forked_cli(*arguments, cwd=sites.root, setup=limit_file_size)
        assert (disk_full.returncode, "Traceback" in disk_full.stdout) == (1, False), disk_full.stdout
        for kill_index in kill_indices:
            killed = run_forked_cli(*arguments, cwd=sites.root, setup=partial(schedule_kill_at_rename, kill_index))
            assert killed.returncode == -signal.SIGKILL, (kill_index, killed.stdout)
        persistent_digests = {path: digest for path, digest in initial_digests.items() if "/cache/" not in path}
        assert persistent_digests.items() <= hash_result_files(sites.root).items()
        assert run_forked_cli(*arguments, cwd=sites.root).returncode == 0
    assert hash_result_files(sites.root) == hash_result_files(reference_root)
    assert sites.target.log().entries


def test_running_adaptation_blocks_adaptation_but_not_prediction(target, mr_data, tmp_path):
    def run_concurrent_commands(stage, completed_count, total_count):
        if stage == "Recalibrating" and not completed_count:
            with pytest.raises(SiteError, match="Another command"):
                target.adapt(mr_data, method="none")
            assert len(target.predict(mr_data, tmp_path / "out").files) == 4

    assert target.adapt(mr_data, method="bn", steps=2, progress=run_concurrent_commands).number == 2
    assert (tmp_path / "out").exists()


def test_gpu_out_of_memory_error_suggests_cpu_device(target, mr_data):
    def raise_out_of_memory(stage, completed_count, total_count):
        raise torch.OutOfMemoryError

    with pytest.raises(TrainingError, match="--device cpu"):
        target.adapt(mr_data, progress=raise_out_of_memory)


@pytest.mark.parametrize("axis_length", [1000, 30000])
def test_oversized_header_shape_is_rejected_under_memory_limit(tmp_path, axis_length):
    header = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.int16), np.eye(4)).header
    header.set_data_shape((axis_length,) * 3)
    header["vox_offset"] = 352
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    matrix = "TransformMatrix = 1 0 0 0 1 0 0 0 1"
    shape = f"DimSize = {axis_length} {axis_length} {axis_length}"
    (tmp_path / "b.mha").write_text(f"NDims = 3\n{matrix}\n{shape}\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n")
    result = run_cli(
        "check", tmp_path, "--no-sheet", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30,) * 2)
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "2 problem(s)" in result.stdout
