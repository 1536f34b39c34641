"""Run nnU-Net v2 from its own virtual environment, with a 2D plan that has the cost of segbridge's."""

import json
import math
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.experiment import JsonObject
from benchmarks.speed.workload import Workload

_SCRIPT_DIRECTORY = Path(__file__).with_name("nnunet_scripts")
_DATASET_NAME = "Dataset001_Bench"
_WIDTHS = (16, 24, 48, 96, 160, 192)
"""Narrower than segbridge's, because nnU-Net concatenates its skip connections. Multiples of 8 vectorize fully."""


@dataclass(frozen=True)
class NnUnet:
    """An nnU-Net installation, and the directory for the data and results of one training run."""

    bin_directory: Path
    directory: Path

    @property
    def model_directory(self) -> Path:
        """The directory of the trained model's plans and checkpoint."""
        return self.directory / "results" / _DATASET_NAME / "nnUNetTrainerNoMirroring__nnUNetPlans__2d"

    def train(
        self,
        workload: Workload,
        *,
        max_step_count: float = math.inf,
        seconds: float = math.inf,
        case_count: int | None = None,
    ) -> JsonObject:
        """Train from the dataset's files until either limit, and return the `step_count` and the elapsed `seconds`.

        The time includes planning and preprocessing, as segbridge's does. By default, all cases are used.
        """
        shutil.rmtree(self.directory, ignore_errors=True)
        raw_directory = self.directory / "raw" / _DATASET_NAME
        for name in ("imagesTr", "labelsTr"):
            (raw_directory / name).mkdir(parents=True)
            for path in sorted((workload.dataset / name).iterdir())[:case_count]:
                shutil.copyfile(path, raw_directory / name / path.name)
        shutil.copyfile(workload.dataset / "dataset.json", raw_directory / "dataset.json")
        result_path = self.directory / "training.json"
        start_time = time.time()
        limits = {"max_step_count": max_step_count, "deadline": start_time + seconds}
        self._run_script("train.py", json.dumps(_derive_plan(workload) | limits | {"result_path": str(result_path)}))
        result = json.loads(result_path.read_text())
        return {"step_count": result["step_count"], "seconds": result["end_time"] - start_time}

    def count_flops_per_pixel(self) -> float:
        """Return the cost of the trained network's forward pass."""
        return float(self._run_script("count_flops.py", self.model_directory).split()[-1])

    def copy_with_spacing(self, directory: Path, spacing: tuple[float, ...]) -> "NnUnet":
        """Return a copy of the trained model with `spacing` and the current thread count.

        With two values, nnU-Net keeps a scan's slices. With three, it resamples them too.
        """
        copy = NnUnet(self.bin_directory, directory)
        shutil.copytree(self.model_directory, copy.model_directory, dirs_exist_ok=True)
        plans_path = copy.model_directory / "plans.json"
        plans = json.loads(plans_path.read_text())
        plans["configurations"]["2d"] |= {"spacing": spacing} | _create_resampling_entries()
        plans_path.write_text(json.dumps(plans))
        return copy

    def predict(self, image_directory: Path, output_directory: Path, mode: str = "sequential") -> None:
        """Segment a directory of scans. `mode` is "sequential" or "workers"."""
        output_directory.mkdir(parents=True, exist_ok=True)
        self._run_script("predict.py", self.model_directory, image_directory, output_directory, mode)

    def _run_script(self, name: str, *arguments: object) -> str:
        environment = {
            f"nnUNet_{key}": str(self.directory.resolve() / key) for key in ("raw", "preprocessed", "results")
        }
        thread_count = str(torch.get_num_threads())
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "nnUNet_def_n_proc", "nnUNet_n_proc_DA"), thread_count)
        command = [self.bin_directory.absolute() / "python", _SCRIPT_DIRECTORY / name, *arguments]
        return subprocess.check_output(list(map(str, command)), env=os.environ | environment, text=True)


def _derive_plan(workload: Workload) -> JsonObject:
    """Return the overrides of nnU-Net's plans file that give it segbridge's spacing, cost and pixels per batch."""
    plan = workload.model.plan
    stage_count = len(plan.network.strides)
    # As in nnU-Net's own plans, a patch covers the median slice. With segbridge's patch it would need four windows.
    median_shape = np.median([case.shape[1:] for case in workload.cases], axis=0)
    patch_size = np.ceil(median_shape / plan.network.total_stride).astype(int) * plan.network.total_stride
    configuration = {
        "spacing": plan.preprocessing.spacing[1:],
        "patch_size": patch_size.tolist(),
        "batch_size": round(plan.batch_size * math.prod(plan.patch_size) / patch_size.prod()),
    }
    architecture = {
        "n_stages": stage_count,
        "features_per_stage": _WIDTHS[:stage_count],
        "kernel_sizes": [(3, 3)] * stage_count,
        "strides": plan.network.strides,
        "n_conv_per_stage": [2] * stage_count,
        "n_conv_per_stage_decoder": [1] * (stage_count - 1),
    }
    return {"configuration": configuration | _create_resampling_entries(), "architecture": architecture}


def _create_resampling_entries() -> JsonObject:
    """Return the linear resampling of nnU-Net's `torchres` planners, which is much faster than its default splines."""
    entries: JsonObject = {}
    for kind in ("data", "seg", "probabilities"):
        options = {"is_seg": kind == "seg", "force_separate_z": False, "num_threads": torch.get_num_threads()}
        entries |= {f"resampling_fn_{kind}": "resample_torch_fornnunet", f"resampling_fn_{kind}_kwargs": options}
    return entries
