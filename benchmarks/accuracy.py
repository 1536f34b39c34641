"""Measure the accuracy of each adaptation method on real scans, through the CLI. Repeat the command to resume.

The target's labels are used only for evaluation.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean

from scipy.stats import spearmanr

from benchmarks.experiment import (
    ALL_SPLITS,
    TEST_SPLIT,
    TRAINING_SPLIT,
    TRIAL_ADAPTATION_STEP_COUNT,
    TRIAL_TRAINING_STEP_COUNT,
    Experiment,
    JsonObject,
    build_option,
    collect_dice_by_case,
    merge_splits,
)
from benchmarks.tables import format_table


@dataclass(frozen=True)
class AdaptationTask:
    """A source and a target dataset, as paths relative to the data directory."""

    source: str
    target: str
    splits: tuple[str, ...] = ALL_SPLITS
    """The target's splits to evaluate."""


TASKS = {
    "ct-mr": AdaptationTask("abdomen/ct", "abdomen/mr"),
    "mr-ct": AdaptationTask("abdomen/mr", "abdomen/ct"),
    "bssfp-lge": AdaptationTask("heart/bssfp", "heart/lge"),
    "lge-bssfp": AdaptationTask("heart/lge", "heart/bssfp"),
    "mmwhs-mr-ct": AdaptationTask("mmwhs/mr", "mmwhs/ct"),
    "mmwhs-ct-mr": AdaptationTask("mmwhs/ct", "mmwhs/mr"),
    "flair-t2": AdaptationTask("brain/flair", "brain/t2"),
    "t2-flair": AdaptationTask("brain/t2", "brain/flair"),
    # There is no domain shift, and the training split is the source model's training set.
    "flair-flair": AdaptationTask("brain/flair", "brain/flair", splits=(TEST_SPLIT,)),
    "hippocampus": AdaptationTask("hippocampus", "hippocampus"),
}
METHODS = ("none", "bn", "ddfp", "gmm-swd", "self-training", "auto", "supervised")

_LOW_DICE = 70
_HIGH_DICE = 85
_HARMFUL_LOSS = 5
_ACCURACY_COLUMNS = (
    "Dice, test",
    "Dice, train",
    "Dice, all",
    "by structure, test",
    "ASD",
    "HD95",
    f"lost over {_HARMFUL_LOSS}",
)
_QUALITY_COLUMNS = (
    "estimate error",
    "in interval",
    "quality ρ",
    f"flagged under {_LOW_DICE}",
    f"flagged over {_HIGH_DICE}",
)


def create_experiment(options: argparse.Namespace, source: str, preset: str) -> Experiment:
    """Return the experiment for a source dataset, in a directory that is unique to the training options."""
    step_count = options.train_steps or (TRIAL_TRAINING_STEP_COUNT if options.trial else None)
    budget_arguments = (*build_option("--steps", step_count), *build_option("--size", options.size))
    suffix = "".join(map(str, budget_arguments)) + "-trial" * options.trial + "-encoder" * bool(options.encoder)
    directory = options.work / f"{source.replace('/', '-')}-{preset}-seed{options.seed}{suffix}"
    train_arguments = ("--preset", preset, "--seed", options.seed, *budget_arguments)
    train_arguments += build_option("--encoder", options.encoder)
    return Experiment(directory, options.data / source, train_arguments, is_trial=options.trial)


def evaluate_method(options: argparse.Namespace, task: AdaptationTask, preset: str, method: str) -> JsonObject:
    """Return the result of one method. `supervised` trains on the target's labels instead of adapting."""
    if method == "supervised":
        return create_experiment(options, task.target, preset).evaluate_supervised()
    is_shortened = options.trial and method in ("self-training", "auto")
    step_arguments = build_option("--steps", options.adapt_steps or is_shortened * TRIAL_ADAPTATION_STEP_COUNT)
    adapt_arguments = ("--method", method, "--seed", options.seed, *step_arguments)
    # Tasks with the same source share an experiment, so the cache key includes the target.
    result_name = f"{task.target.replace('/', '-')}-{method}{''.join(map(str, step_arguments))}"
    experiment = create_experiment(options, task.source, preset)
    return experiment.evaluate_adapted(result_name, options.data / task.target, adapt_arguments, splits=task.splits)


def _format_metric(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def _format_accuracy_cells(result: JsonObject) -> list[str]:
    test_mean = result[TEST_SPLIT]["mean"]
    training_dice = None
    overall_dice = None
    if TRAINING_SPLIT in result:
        training_dice = result[TRAINING_SPLIT]["mean"]["dice"]
        overall_dice = fmean(chain(*collect_dice_by_case(result).values()))
    return [
        *map(_format_metric, (test_mean["dice"], training_dice, overall_dice)),
        " / ".join(_format_metric(metrics["dice"]) for metrics in result[TEST_SPLIT]["structures"].values()),
        *map(_format_metric, (test_mean["asd_mm"], test_mean["hd95_mm"])),
    ]


def _compute_mean_dice_by_case(result: JsonObject) -> dict[str, float]:
    return {name: fmean(dice) for name, dice in collect_dice_by_case(result).items() if dice}


def _format_harmed_count(result: JsonObject, unadapted_result: JsonObject) -> str:
    unadapted_dice = _compute_mean_dice_by_case(unadapted_result)
    losses = [unadapted_dice.get(name, 100) - dice for name, dice in _compute_mean_dice_by_case(result).items()]
    return f"{sum(loss > _HARMFUL_LOSS for loss in losses)} of {len(losses)}"


def _format_calibration_cells(result: JsonObject) -> list[str]:
    quality_by_case = merge_splits(result, "quality")
    pairs = [
        (estimate, dice)
        for name, dice in _compute_mean_dice_by_case(result).items()
        if (estimate := quality_by_case[name].get("expected_dice"))
    ]
    if not pairs:
        return ["–", "–"]
    covered_count = sum(estimate["lower"] <= dice <= estimate["upper"] for estimate, dice in pairs)
    return [
        f"{fmean(abs(estimate['value'] - dice) for estimate, dice in pairs):.1f}",
        f"{covered_count} of {len(pairs)}",
    ]


def _format_quality_cells(result: JsonObject) -> list[str]:
    quality_by_case = merge_splits(result, "quality")
    mean_dice_by_case = _compute_mean_dice_by_case(result)

    def format_flagged_count(case_names: list[str]) -> str:
        flagged_count = sum(bool(quality_by_case[name]["reasons"]) for name in case_names)
        return f"{flagged_count} of {len(case_names)}"

    correlation = "–"
    if TRAINING_SPLIT in result:
        quality_scores = [quality_by_case[name]["score"] or 0 for name in mean_dice_by_case]
        correlation = f"{spearmanr(quality_scores, list(mean_dice_by_case.values())).statistic:.2f}"
    return [
        *_format_calibration_cells(result),
        correlation,
        format_flagged_count([name for name, dice in mean_dice_by_case.items() if dice < _LOW_DICE]),
        format_flagged_count([name for name, dice in mean_dice_by_case.items() if dice > _HIGH_DICE]),
    ]


def evaluate_task(options: argparse.Namespace, task: AdaptationTask, preset: str, methods: Sequence[str]) -> str:
    """Evaluate each method on `task`, and return the results as a titled Markdown table."""
    rows = []
    for method in methods:
        result = evaluate_method(options, task, preset, method)
        seconds = result["model"]["seconds"]
        harmed_count = "–"
        if method not in ("none", "supervised") and "none" in methods:
            harmed_count = _format_harmed_count(result, evaluate_method(options, task, preset, "none"))
        rows.append((method, *_format_accuracy_cells(result), harmed_count, *_format_quality_cells(result), seconds))
    title = f"### {task.source} → {task.target}, `--preset {preset}`, seed {options.seed}"
    return f"{title}\n\n{format_table(('method', *_ACCURACY_COLUMNS, *_QUALITY_COLUMNS, 'seconds'), rows)}"


def add_common_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `create_experiment` and `evaluate_method` read."""
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"), help="Directory for sites and results.")
    parser.add_argument("--seed", type=int, default=0, help="Seed for training and adaptation.")
    parser.add_argument("--size", choices=("small", "large"), help="Network size.")
    parser.add_argument("--encoder", help="Pretrained encoder of `source train`.")
    parser.add_argument("--trial", action="store_true", help="Use small patches, and 800 and 300 steps.")
    parser.add_argument("--train-steps", type=int, help="Override the training step count.")
    parser.add_argument("--adapt-steps", type=int, help="Override the adaptation step count.")


def main() -> None:
    """Print one table for each task, and save the tables in the work directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Directory of the datasets in docs/accuracy.md, in nnU-Net's layout.")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--preset", default="default", help="Preset of `source train`.")
    add_common_options(parser)
    options = parser.parse_args()
    tables = "\n".join(evaluate_task(options, TASKS[name], options.preset, options.methods) for name in options.tasks)
    (options.work / f"table-{options.preset}-seed{options.seed}.md").write_text(tables, "utf-8")
    print(tables)


if __name__ == "__main__":
    main()
