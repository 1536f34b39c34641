"""`target predict` against nnU-Net v2, from files to files, including the start of each process."""

import math
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch.nn import functional

from benchmarks.experiment import JsonObject, load_or_compute, read_peak_memory_mib
from benchmarks.speed.nnunet import NnUnet
from benchmarks.speed.timing import BenchmarkCase, Comparison, check_agreement, compare_speed
from benchmarks.speed.workload import Workload
from shared.io.formats import nifti
from shared.io.scan import Geometry
from shared.networks.cost import count_trainable_flops
from target_site.report.writer import REPORT_FILENAME

_NNUNET_CASE_COUNT = 2
_NNUNET_STEP_COUNT = 25  # An untrained network's label maps are noise, which is slow to compress.
_LARGE_SHAPE = (512, 512, 600)
_MEMORY_POLL_SECONDS = 0.02


def compare_prediction(workload: Workload, repeat_count: int) -> Comparison:
    """Segment the test split. Both programs keep its thick slices."""
    in_plane_spacing = workload.model.plan.preprocessing.spacing[1:]
    return _compare_commands(workload, workload.dataset / "imagesTs", in_plane_spacing, repeat_count)


def compare_large_prediction(workload: Workload, repeat_count: int) -> Comparison:
    """Segment one 512×512×600 CT. Both programs resample its thin slices to the plan's spacing."""
    spacing = workload.model.plan.preprocessing.spacing
    return _compare_commands(workload, prepare_large_ct(workload), spacing, repeat_count)


def prepare_nnunet(workload: Workload) -> NnUnet:
    """Train nnU-Net briefly on first use, and check that its network costs as much as segbridge's primary one."""
    nnunet = NnUnet(workload.nnunet_bin_directory, workload.work_directory / "nnunet")

    def train_and_measure() -> JsonObject:
        training = nnunet.train(workload, max_step_count=_NNUNET_STEP_COUNT, case_count=_NNUNET_CASE_COUNT)
        return training | {"flops": nnunet.count_flops_per_pixel()}

    baseline_flops = load_or_compute(workload.work_directory / "nnunet.json", train_and_measure)["flops"]
    flops = count_trainable_flops(workload.model.network) / math.prod(workload.model.plan.patch_size)
    check_agreement("the relative FLOPs per pixel", abs(baseline_flops / flops - 1), tolerance=0.05)
    return nnunet


def prepare_large_ct(workload: Workload) -> Path:
    """Upsample the first test case on first use, and return the directory that holds it."""
    path = workload.work_directory / "large-images/large_0000.nii.gz"
    if not path.exists():
        image = nibabel.Nifti1Image.from_filename(min((workload.dataset / "imagesTs").iterdir()))
        voxels = torch.from_numpy(image.get_fdata(dtype=np.float32))
        upsampled = functional.interpolate(voxels[None, None], _LARGE_SHAPE, mode="trilinear")[0, 0].round_().short()
        affine = image.affine @ np.diag([*np.divide(image.shape, _LARGE_SHAPE), 1])
        contents = nifti.encode_volume(upsampled.numpy(), Geometry(_LARGE_SHAPE, affine))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents)
    return path.parent


def _compare_commands(
    workload: Workload, image_directory: Path, spacing: tuple[float, ...], repeat_count: int
) -> Comparison:
    """The two models differ, so only the names and shapes of their output files are checked."""
    nnunet = prepare_nnunet(workload).copy_with_spacing(workload.work_directory / "nnunet-copy", spacing)
    expected_shapes = {name.replace("_0000", ""): shape for name, shape in _read_shapes(image_directory).items()}
    output_directory = workload.work_directory / "predictions"
    peak_memory_mib = []

    def check_and_delete_outputs() -> None:
        shapes = _read_shapes(output_directory)
        if shapes != expected_shapes:
            raise SystemExit(f"{output_directory} has files with shapes {shapes}, expected {expected_shapes}.")
        shutil.rmtree(output_directory)

    def run_segbridge() -> None:
        arguments = ("target", "predict", workload.target_site, image_directory, output_directory, "--device", "cpu")
        peak_memory_mib.append(_measure_peak_memory_mib([*workload.cli_command, *map(str, arguments), "--json"]))
        if not (output_directory / REPORT_FILENAME).exists():
            raise SystemExit(f"{output_directory} has no {REPORT_FILENAME}.")
        check_and_delete_outputs()

    def run_baseline(mode: str) -> None:
        nnunet.predict(image_directory, output_directory, mode)
        check_and_delete_outputs()

    shutil.rmtree(output_directory, ignore_errors=True)
    baselines = {mode: partial(run_baseline, mode) for mode in ("sequential", "workers")}
    comparison = compare_speed(BenchmarkCase(run_segbridge, baselines, "the same files and shapes"), repeat_count)
    return comparison.add_note(f"segbridge's peak memory: {max(peak_memory_mib) / 1024:.2f} GiB")


def _measure_peak_memory_mib(command: Sequence[str]) -> float:
    """Run `command` and poll its peak resident set size. `ru_maxrss` would include that of this process."""
    peak_memory_mib = 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.returncode is None:
            with suppress(IndexError):  # A process that has exited has no memory statistics.
                peak_memory_mib = read_peak_memory_mib(process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_MEMORY_POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak_memory_mib


def _read_shapes(directory: Path) -> dict[str, tuple[int, ...]]:
    return {path.name: nibabel.Nifti1Image.from_filename(path).shape for path in directory.glob("*.nii.gz")}
