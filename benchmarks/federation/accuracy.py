"""Dice of federated models and of models trained at one site."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.experiment import (
    TEST_SPLIT,
    TRAINING_SPLIT,
    Experiment,
    JsonObject,
    build_option,
    load_or_compute,
    repeat_option,
    run_cli,
)
from benchmarks.tables import format_table

_DEFAULT_HIPPOCAMPUS_STEP_COUNT = 1500


def create_subset(dataset: Path, training_cases: slice, output_directory: Path) -> Path:
    """Link a slice of the training cases, and all test cases, into `output_directory`."""
    for subdirectory in ("imagesTr", "labelsTr", "imagesTs", "labelsTs"):
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
        paths = sorted((dataset / subdirectory).resolve().iterdir())
        if subdirectory.endswith(TRAINING_SPLIT):
            paths = paths[training_cases]
        for path in paths:
            link = output_directory / subdirectory / path.name
            if not link.exists():
                link.symlink_to(path)
    (output_directory / "dataset.json").write_bytes((dataset / "dataset.json").read_bytes())
    return output_directory


def evaluate_federated_model(
    directory: Path, member_datasets: Sequence[Path], test_datasets: Sequence[Path], step_count: int | None
) -> list[float]:
    """Train one model across the members, and return its mean Dice on each test dataset."""

    def train_and_evaluate() -> JsonObject:
        demo_arguments = [
            *repeat_option("--source", member_datasets),
            *("--target", test_datasets[0], "--method", "none"),
            *build_option("--train-steps", step_count),
        ]
        run_cli("demo", "--out", directory, *demo_arguments)
        dice = []
        for index, dataset in enumerate(test_datasets):
            output_directory = directory / f"scored-{index}"
            run_cli("target", "predict", directory / "target", dataset / "imagesTs", output_directory)
            dice.append(run_cli("evaluate", output_directory, dataset / "labelsTs")["mean"]["dice"])
        return {"dice": dice}

    return load_or_compute(directory.with_suffix(".json"), train_and_evaluate)["dice"]


def evaluate_local_model(directory: Path, dataset: Path, step_count: int | None) -> float:
    """Train on one dataset, and return the mean Dice on its test split."""
    experiment = Experiment(directory, dataset, build_option("--steps", step_count))
    return experiment.evaluate_supervised()[TEST_SPLIT]["mean"]["dice"]


def compare_on_hippocampus(options: argparse.Namespace) -> str:
    """Return a table of pooled, local and federated training on subsets of one dataset.

    No site has more than 28 patients: from 30, some are held out, and the rows would train on different patients.
    """
    dataset = options.data / "hippocampus"
    step_count = options.steps or _DEFAULT_HIPPOCAMPUS_STEP_COUNT

    def select_cases(start: int, stop: int) -> Path:
        return create_subset(dataset, slice(start, stop), options.work / f"cases-{start}-{stop}")

    def build_local_row(title: str, name: str, subset: Path) -> tuple[str, int, str]:
        dice = evaluate_local_model(options.work / f"{name}-{step_count}", subset, step_count)
        return title, step_count, f"{dice:.1f}"

    def build_federated_row(title: str, name: str, subsets: list[Path], member_step_count: int) -> tuple[str, int, str]:
        (dice,) = evaluate_federated_model(options.work / f"{name}-{step_count}", subsets, [dataset], member_step_count)
        return title, member_step_count, f"{dice:.1f}"

    equal_subsets = [select_cases(0, 14), select_cases(14, 28)]
    unequal_subsets = [select_cases(14, 40), select_cases(0, 14), select_cases(40, 50)]
    rows = [
        build_local_row("28 patients pooled", "pooled", select_cases(0, 28)),
        build_federated_row("14 + 14", "two", equal_subsets, step_count // 2),
        build_local_row("10 alone", "smallest", unequal_subsets[-1]),
        build_federated_row("26 + 14 + 10", "three-each", unequal_subsets, step_count),
        build_federated_row("26 + 14 + 10", "three", unequal_subsets, step_count // 3),
    ]
    return format_table(("hippocampus", "steps at each site", "Dice"), rows)


def compare_on_abdomen(options: argparse.Namespace) -> str:
    """Return a table that compares one model for each modality with one federated model for both."""
    datasets = [options.data / "abdomen" / modality for modality in ("ct", "mr")]
    step_count = options.steps
    local_dice = [
        evaluate_local_model(options.work / f"{dataset.name}-{step_count}", dataset, step_count) for dataset in datasets
    ]
    federated_dice = evaluate_federated_model(options.work / f"abdomen-{step_count}", datasets, datasets, step_count)
    rows = [
        ("each site's own", *(f"{dice:.1f}" for dice in local_dice)),
        ("federated", *(f"{dice:.1f}" for dice in federated_dice)),
    ]
    return format_table(("abdomen", "CT", "MR"), rows)
