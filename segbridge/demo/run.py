"""The demo's sequence of commands: pair, train, release, serve, fetch, adapt, predict, evaluate and fine-tune."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from segbridge.demo.federation import run_federation
from segbridge.demo.phantoms import write_phantoms
from segbridge.demo.processes import CommandRunner
from segbridge.inspection.check import summarize_dataset
from shared.errors import raise_input_errors
from shared.metrics.evaluation import Evaluation, evaluate_predictions
from shared.runtime.device import DeviceContext
from shared.runtime.progress import ignore_progress
from target_site.adaptation.registry import get_method
from target_site.corrections.store import CorrectionStore
from target_site.report.writer import REPORT_FILENAME, add_scores

_PHANTOM_TRAINING_STEP_COUNT = 2000
_PHANTOM_ADAPTATION_STEP_COUNT = 450
_PHANTOM_FINETUNING_STEP_COUNT = 20
_SOURCE_VOXEL_SCALE = 1.25
"""The source's spacing sets the patch size, and so the time of every step."""
_READER_NAME = "demo"
_SOURCE_NAME = "demo-source"
_TARGET_NAME = "demo-target"


@dataclass(frozen=True)
class DemoDatasets:
    """The labeled source datasets, of which several are federated, and the target dataset."""

    sources: Sequence[Path]
    target: Path


@dataclass(frozen=True)
class DemoOptions:
    """The options that the demo passes to the training and adaptation commands."""

    method: str
    preset: str
    training_step_count: int | None
    adaptation_step_count: int | None
    seed: int


@dataclass(frozen=True)
class DemoResult:
    """The demo's output paths, and its metrics before and after adaptation if the target has test labels."""

    method: str
    synthetic: bool
    predictions: Path
    report: Path
    before: Evaluation | None
    after: Evaluation | None
    correction_count: int = 0
    """How many suggested cases were corrected with their true labels. Only phantoms are."""
    finetuned: Evaluation | None = None
    """The metrics after fine-tuning on them. None if there was none, or validation rejected it."""


def run_demo(
    output_directory: Path, datasets: DemoDatasets | None, options: DemoOptions, log_message: Callable[[str], None]
) -> DemoResult:
    """Run both sites in `output_directory`, on `datasets` or, if that is None, on generated phantoms."""
    get_method(options.method)  # Reject an unknown method before training.
    is_synthetic = datasets is None
    if datasets is None:
        log_message("No data was given, so the demo uses synthetic phantoms: CT-like to train on, MR-like to adapt to.")
        datasets = _write_phantom_datasets(output_directory / "data")
        options = _apply_phantom_step_counts(options)
    _check_images(_find_subdirectory(datasets.target, "imagesTr", "images"))

    runner = CommandRunner(log_message)
    source_directory = output_directory / "source"
    target_directory = output_directory / "target"
    _create_paired_sites(runner, source_directory, target_directory)
    _delete_earlier_corrections(target_directory)
    _train_and_release(runner, source_directory, target_directory, datasets.sources, options)
    with runner.run_server("source", "serve", source_directory, "--listen", "127.0.0.1:0") as address:
        runner.run_command("target", "fetch", target_directory, address)

    test_images = _find_subdirectory(datasets.target, "imagesTs")
    unadapted_directory = output_directory / "unadapted"
    adapted_directory = output_directory / "predictions"
    adaptation_flags = ["--method", options.method, *_build_run_flags(options.adaptation_step_count, options.seed)]
    runner.run_command("target", "predict", target_directory, test_images, unadapted_directory)
    runner.run_command("target", "adapt", target_directory, datasets.target, *adaptation_flags)
    runner.run_command("target", "predict", target_directory, test_images, adapted_directory)
    result = DemoResult(
        method=options.method,
        synthetic=is_synthetic,
        predictions=adapted_directory,
        report=adapted_directory / REPORT_FILENAME,
        before=_evaluate_if_labeled(unadapted_directory, datasets.target / "labelsTs"),
        after=_evaluate_if_labeled(adapted_directory, datasets.target / "labelsTs"),
    )
    return _run_correction_round(runner, output_directory, datasets.target, options, result) if is_synthetic else result


def _run_correction_round(
    runner: CommandRunner, output_directory: Path, dataset: Path, options: DemoOptions, result: DemoResult
) -> DemoResult:
    """Fine-tune on the true labels of the suggested phantoms, and evaluate the new model if it is kept."""
    target_directory = output_directory / "target"
    corrections_directory = output_directory / "corrections"
    corrections_directory.mkdir(exist_ok=True)
    for case in runner.run_command("target", "suggest", target_directory, dataset)["cases"]:
        shutil.copy(dataset / "labelsTr" / f"{case['name']}.nii.gz", corrections_directory)
    step_count = min(_PHANTOM_FINETUNING_STEP_COUNT, options.training_step_count or 1)
    flags = [
        "--corrections",
        corrections_directory,
        "--reader",
        _READER_NAME,
        *_build_run_flags(step_count, options.seed),
    ]
    finetuning = runner.run_command("target", "finetune", target_directory, dataset, *flags)
    result = replace(result, correction_count=finetuning["case_count"])
    if finetuning["model"] is None:
        return result
    finetuned_directory = output_directory / "finetuned"
    runner.run_command("target", "predict", target_directory, dataset / "imagesTs", finetuned_directory)
    return replace(result, finetuned=_evaluate_if_labeled(finetuned_directory, dataset / "labelsTs"))


def _delete_earlier_corrections(target_directory: Path) -> None:
    """`adapt` would apply those of an earlier run of the demo, and so would no longer show adaptation alone."""
    store = CorrectionStore(target_directory)
    for scan_digest, revision in store.list_latest_revisions().items():
        if revision.reader == _READER_NAME:
            store.delete_scan(scan_digest)


def _write_phantom_datasets(directory: Path) -> DemoDatasets:
    write_dataset = partial(write_phantoms, train_count=12, test_count=6, seed=0, progress=ignore_progress)
    source = write_dataset(directory / "ct", "ct", voxel_scale=_SOURCE_VOXEL_SCALE)
    return DemoDatasets([source], write_dataset(directory / "mr", "mr"))


def _apply_phantom_step_counts(options: DemoOptions) -> DemoOptions:
    scale_step_limit = DeviceContext.detect().scale_step_limit
    return replace(
        options,
        training_step_count=options.training_step_count or scale_step_limit(_PHANTOM_TRAINING_STEP_COUNT),
        adaptation_step_count=options.adaptation_step_count or scale_step_limit(_PHANTOM_ADAPTATION_STEP_COUNT),
    )


def _check_images(directory: Path) -> None:
    summary = summarize_dataset(directory, channels=(), labels=None, model=None, sheet=None, progress=ignore_progress)
    raise_input_errors(summary.problems)


def _create_paired_sites(runner: CommandRunner, source_directory: Path, target_directory: Path) -> None:
    runner.run_command("source", "init", source_directory, "--name", _SOURCE_NAME)
    runner.run_command("target", "init", target_directory, "--name", _TARGET_NAME)
    runner.run_command("trust", source_directory, target_directory / "card.json")
    runner.run_command("trust", target_directory, source_directory / "card.json")


def _train_and_release(
    runner: CommandRunner,
    source_directory: Path,
    target_directory: Path,
    datasets: Sequence[Path],
    options: DemoOptions,
) -> None:
    training_flags = ["--preset", options.preset, *_build_run_flags(options.training_step_count, options.seed)]
    release_flags: list[object] = ["--to", _TARGET_NAME, "--approved-by", "demo"]
    if len(datasets) == 1:
        runner.run_command("source", "train", source_directory, *datasets, *training_flags)
    else:
        target_card_path = target_directory / "card.json"
        release_flags += run_federation(runner, source_directory, datasets, target_card_path, training_flags)
    runner.run_command("source", "release", source_directory, *release_flags)


def _evaluate_if_labeled(prediction_directory: Path, reference_directory: Path) -> Evaluation | None:
    """Evaluate the predictions and add the metrics to their report, or return None if there are no references."""
    if not reference_directory.is_dir():
        return None
    evaluation = evaluate_predictions(prediction_directory, reference_directory, None, ignore_progress)
    add_scores(prediction_directory, evaluation, reference_directory)
    return evaluation


def _find_subdirectory(root: Path, *names: str) -> Path:
    """Return the first of `names` that is a directory in `root`, or else `root`."""
    return next((root / name for name in names if (root / name).is_dir()), root)


def _build_run_flags(step_count: int | None, seed: int) -> list[object]:
    flags: list[object] = []
    if step_count:
        flags += ["--steps", step_count]
    if seed:
        flags += ["--seed", seed]
    return flags
