"""The model and the cases that all speed benchmarks use. Both are cached in the work directory."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.experiment import CLI_COMMAND, Experiment, load_or_compute, run_cli
from benchmarks.speed.float32_cli import FLOAT32_CLI_COMMAND
from shared.datasets.discovery import find_dataset
from shared.models.loading import load_model
from shared.models.model import Model
from shared.preprocessing.cache import preprocess_cases
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.device import DeviceContext
from shared.runtime.progress import ignore_progress

_TRAINING_STEP_COUNT = 500  # Enough to find every organ. If one is missing, `predict` makes a second pass.
_ADAPTATION_STEP_COUNT = 12
_ADAPTATION_CASE_COUNT = 3
_CASE_COUNT = 8


@dataclass(frozen=True)
class Workload:
    """The inputs of a speed benchmark."""

    dataset: Path
    work_directory: Path
    target_site: Path
    """Its active model is an adapted default model, with auxiliary networks."""
    model: Model
    """The source's model."""
    cases: list[PreprocessedCase]
    device_context: DeviceContext
    """The CPU in float32, which is the only precision in which nnU-Net runs there."""
    cli_command: tuple[str, ...]
    """Runs segbridge without bfloat16."""
    nnunet_bin_directory: Path


def prepare_workload(dataset: Path, work_directory: Path, nnunet_bin_directory: Path) -> Workload:
    """Train and adapt a model briefly on the CPU, and preprocess the first cases of `dataset`."""
    experiment = Experiment(work_directory, dataset, ("--steps", _TRAINING_STEP_COUNT, "--device", "cpu"))
    model = load_model(experiment.get_stored_model())
    load_or_compute(work_directory / "adapted.json", lambda: _adapt_model(experiment))
    selected_cases = find_dataset(dataset).cases[:_CASE_COUNT]
    cases = preprocess_cases(selected_cases, model.plan, work_directory / "cache", ignore_progress)
    detected_context = DeviceContext.detect("cpu")
    cli_command = CLI_COMMAND if detected_context.precision == torch.float32 else FLOAT32_CLI_COMMAND
    device_context = replace(detected_context, precision=torch.float32)
    return Workload(
        dataset, work_directory, experiment.target_site, model, cases, device_context, cli_command, nnunet_bin_directory
    )


def _adapt_model(experiment: Experiment) -> dict[str, object]:
    image_directory = experiment.directory / "adaptation-images"
    image_directory.mkdir(exist_ok=True)
    for path in sorted((experiment.source_dataset / "imagesTr").iterdir())[:_ADAPTATION_CASE_COUNT]:
        shutil.copyfile(path, image_directory / path.name)
    arguments = ("--method", "self-training", "--steps", _ADAPTATION_STEP_COUNT, "--device", "cpu")
    return run_cli("target", "adapt", experiment.target_site, image_directory, *arguments)
