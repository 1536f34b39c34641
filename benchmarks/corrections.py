"""Measure what fine-tuning gains from corrected cases, on real scans. Repeat the command to resume.

The corrections are the reference labels of cases from the target's training split, which are left out of every
score. The adapted and supervised models are those of `benchmarks.accuracy` with the same options and work directory.
Suggestion, fine-tuning and scoring run in this process, through the functions that the commands call.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.accuracy import TASKS, add_common_options, create_experiment, evaluate_method
from benchmarks.experiment import TEST_SPLIT, TRAINING_SPLIT, JsonObject, load_or_compute
from benchmarks.tables import format_table
from shared.datasets.case import Case
from shared.datasets.discovery import find_dataset
from shared.datasets.reading import read_scan
from shared.errors import raise_input_errors
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.models.loading import load_model
from shared.models.model import Model
from shared.preprocessing.cache import preprocess_cases
from shared.runtime.device import DeviceContext
from shared.runtime.progress import ignore_progress
from shared.training.loop import RunContext
from source_site.validation.scoring import score_case
from target_site.finetuning.case_selection import estimate_uncertainty, extract_features, select_cases
from target_site.finetuning.training import DEFAULT_STEP_COUNT, finetune_network, preprocess_unlabeled_cases
from target_site.finetuning.validation import CONSENSUS_RECIPE, CORRECTIONS_ONLY_RECIPE, CorrectedCase
from target_site.quality.schema import CaseQuality

DEFAULT_TASKS = tuple(name for name, task in TASKS.items() if task.source != task.target)
SELECTIONS = ("suggested", "random")

DiceByCase = dict[str, list[float]]

_MIN_GAP = 0.5
"""In Dice points. A task with a smaller gap has no fraction of it to close."""
_NSD_TOLERANCE_MM = 2.0


class CorrectionExperiment:
    """The fine-tuning runs of one task."""

    def __init__(self, options: argparse.Namespace, task_name: str) -> None:
        self._options = options
        self._task = task = TASKS[task_name]
        self._adapted = evaluate_method(options, task, options.preset, options.method)
        self._device_context = DeviceContext.detect()
        self._experiment = create_experiment(options, task.source, options.preset)
        self._directory = self._experiment.directory / f"corrections-{task_name}-{self._adapted['model']['number']}"
        self._directory.mkdir(exist_ok=True)

    def score_adapted(self) -> JsonObject:
        """Return the adapted model's Dice by split and case."""
        return load_or_compute(self._directory / "adapted.json", lambda: self._score_splits(self._model))

    def score_supervised(self) -> DiceByCase:
        """Return the test Dice of the model that was trained on the target's labels."""

        def score_model() -> JsonObject:
            experiment = create_experiment(self._options, self._task.target, self._options.preset)
            return self._score_cases(load_model(experiment.get_stored_model()), self._cases[TEST_SPLIT])

        return load_or_compute(self._directory / "supervised.json", score_model)

    def evaluate_finetuned(self, selection: str, count: int) -> JsonObject:
        """Return the corrected cases, the validation's verdict, and each recipe's Dice by split and case."""
        step_count = self._options.finetune_steps
        path = self._directory / f"{selection}-{count}-steps{step_count}.json"
        return load_or_compute(path, partial(self._finetune, selection, count, step_count))

    @cached_property
    def _model(self) -> Model:
        return load_model(self._experiment.get_stored_model(self._adapted["model"]))

    @cached_property
    def _cases(self) -> dict[str, Sequence[Case]]:
        cases: dict[str, Sequence[Case]] = {}
        for split in (TRAINING_SPLIT, TEST_SPLIT):
            # `find_dataset` reads only a training split, so each is linked as one.
            dataset = (self._options.data / self._task.target).resolve()
            directory = self._directory / f"data{split}"
            directory.mkdir(exist_ok=True)
            for name in ("images", "labels"):
                (directory / f"{name}Tr").unlink(missing_ok=True)
                (directory / f"{name}Tr").symlink_to(dataset / f"{name}{split}")
            found = find_dataset(directory)
            raise_input_errors(found.problems)
            cases[split] = found.cases
        return cases

    def _select_cases(self, selection: str, count: int) -> list[Case]:
        cases = self._cases[TRAINING_SPLIT]
        if selection == "random":
            return [cases[index] for index in np.random.default_rng(self._options.seed).permutation(len(cases))[:count]]
        qualities = [CaseQuality.model_validate(self._adapted[TRAINING_SPLIT]["quality"][case.name]) for case in cases]
        features = [
            extract_features(read_scan(case), quality, self._model.plan)
            for case, quality in zip(cases, qualities, strict=True)
        ]
        return [cases[index] for index in select_cases(features, list(map(estimate_uncertainty, qualities)), count)]

    def _finetune(self, selection: str, count: int, step_count: int) -> JsonObject:
        model = self._model
        selected_cases = self._select_cases(selection, count)
        other_cases = [replace(case, label=None) for case in self._cases[TRAINING_SPLIT] if case not in selected_cases]
        all_classes = tuple(range(1, len(model.plan.structures) + 1))
        start_time = time.monotonic()
        with tempfile.TemporaryDirectory(dir=self._directory) as directory:
            run = RunContext(self._device_context, Path(directory), self._options.seed)
            corrected_cases = [
                CorrectedCase(case, all_classes, case.name)
                for case in preprocess_cases(selected_cases, model.plan, run.get_path("corrections"), ignore_progress)
            ]
            unlabeled_cases = preprocess_unlabeled_cases(other_cases, model.plan, run, [])
            outcome = finetune_network(model, corrected_cases, unlabeled_cases, step_count, run)
        seconds = round(time.monotonic() - start_time)
        recipes = outcome.networks if self._options.all_recipes else filter(None, [outcome.recipe])
        return {
            "cases": [case.name for case in selected_cases],
            "recipe": outcome.recipe,
            "held_out_dice": outcome.held_out_dice,
            "seconds": seconds,
            "dice": {name: self._score_splits(replace(model, network=outcome.networks[name])) for name in recipes},
        }

    def _score_splits(self, model: Model) -> JsonObject:
        return {split: self._score_cases(model, cases) for split, cases in self._cases.items()}

    def _score_cases(self, model: Model, cases: Sequence[Case]) -> DiceByCase:
        predictor = SlidingWindowPredictor(model.network, self._device_context)
        return {
            case.name: [
                metrics.dice
                for metrics in score_case(case, predictor, model.cohort, _NSD_TOLERANCE_MM).metrics.values()
            ]
            for case in cases
        }


def compute_mean_dice(dice_by_case: DiceByCase, excluded_names: Sequence[str] = ()) -> float:
    """Return the mean over cases and structures."""
    return fmean(dice for name, scores in dice_by_case.items() if name not in excluded_names for dice in scores)


def compute_changes(adapted: JsonObject, finetuned: JsonObject, corrected_names: Sequence[str]) -> tuple[float, float]:
    """Return the change of the mean Dice on the test split, and on all uncorrected cases."""
    test_change = compute_mean_dice(finetuned[TEST_SPLIT]) - compute_mean_dice(adapted[TEST_SPLIT])
    before, after = (
        compute_mean_dice(result[TRAINING_SPLIT] | result[TEST_SPLIT], corrected_names)
        for result in (adapted, finetuned)
    )
    return test_change, after - before


def main() -> None:
    """Print a row for each task and set of corrections as it finishes, and then the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Directory of the datasets in docs/accuracy.md, in nnU-Net's layout.")
    parser.add_argument("--tasks", nargs="+", choices=DEFAULT_TASKS, default=DEFAULT_TASKS)
    parser.add_argument("--counts", nargs="+", type=int, default=(3, 1, 5), help="Numbers of corrected cases.")
    parser.add_argument("--selections", nargs="+", choices=SELECTIONS, default=SELECTIONS)
    parser.add_argument("--preset", default="default", help="Preset of `source train`.")
    parser.add_argument("--method", default="auto", help="Method of `target adapt`.")
    parser.add_argument("--finetune-steps", type=int, default=DEFAULT_STEP_COUNT, help="Steps in each fold.")
    parser.add_argument("--all-recipes", action="store_true", help="Also score the recipes that were not kept.")
    add_common_options(parser)
    options = parser.parse_args()

    recipes = (CONSENSUS_RECIPE, CORRECTIONS_ONLY_RECIPE) if options.all_recipes else ()
    rows = []
    summaries: dict[tuple[int, str], list[tuple[float | None, float]]] = {}
    for task_name in options.tasks:
        experiment = CorrectionExperiment(options, task_name)
        adapted = experiment.score_adapted()
        adapted_dice = compute_mean_dice(adapted[TEST_SPLIT])
        gap = compute_mean_dice(experiment.score_supervised()) - adapted_dice
        for count in options.counts:
            for selection in options.selections:
                result = experiment.evaluate_finetuned(selection, count)
                changes = {
                    name: compute_changes(adapted, dice, result["cases"]) for name, dice in result["dice"].items()
                }
                test_change, overall_change = changes.get(result["recipe"], (0.0, 0.0))
                closed_fraction = test_change / gap if gap >= _MIN_GAP else None
                summaries.setdefault((count, selection), []).append((closed_fraction, overall_change))
                rows.append(
                    (
                        *(task_name, count, selection, result["recipe"] or "rejected"),
                        *(f"{adapted_dice:.1f}", f"{adapted_dice + test_change:.1f}", f"{adapted_dice + gap:.1f}"),
                        "–" if closed_fraction is None else f"{closed_fraction:.0%}",
                        f"{overall_change:+.2f}",
                        *(f"{changes[name][1]:+.2f}" if name in changes else "–" for name in recipes),
                        result["seconds"],
                    )
                )
                print(*rows[-1], flush=True)
    headings = ("task", "cases", "chosen", "recipe", "test, adapted", "test, fine-tuned", "test, supervised")
    print(format_table((*headings, "gap closed", "change, uncorrected", *recipes, "seconds"), rows))
    summary_rows = []
    for (count, selection), results in sorted(summaries.items()):
        fractions = [fraction for fraction, _ in results if fraction is not None]
        overall_changes = [change for _, change in results]
        mean_fraction = f"{fmean(fractions):.0%} on {len(fractions)} task(s)" if fractions else "–"
        summary_rows.append(
            (count, selection, mean_fraction, f"{fmean(overall_changes):+.2f}", f"{min(overall_changes):+.2f}")
        )
    print(format_table(("cases", "chosen", "mean gap closed", "mean change", "worst change"), summary_rows))


if __name__ == "__main__":
    main()
