"""Ablate each anatomical rule: the Dice that it adds to the unadapted model's results and pseudo-labels.

A rule is disabled by clearing the cohort statistic that enables it. Scores are of the primary network, on the working
grid of the target's training split. The source models are those of `benchmarks.accuracy` with the same options.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.accuracy import TASKS, AdaptationTask, add_common_options, create_experiment
from benchmarks.tables import format_row, format_table
from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.datasets.discovery import find_dataset
from shared.inference.auxiliary import create_predictor
from shared.metrics.segmentation import compute_dice_by_class
from shared.models.loading import load_model
from shared.postprocessing.connected_components import keep_largest_components
from shared.preprocessing.cache import preprocess_cases
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.device import DeviceContext
from shared.runtime.progress import ignore_progress
from target_site.adaptation.pseudo_labels import compute_pseudo_label

StatisticsEdit = Callable[[StructureStatistics], StructureStatistics]

DISABLED_RULES: dict[str, StatisticsEdit] = {
    "one component": lambda item: replace(item, is_single_component=False),
    "minimum volume": lambda item: replace(item, log_volume_mean=item.log_volume_mean - 20),
    "position": lambda item: replace(item, relative_slice_position=None),
    "air": lambda item: replace(item, is_air_free=False),
}
_SHIFTED_TASKS = tuple(name for name, task in TASKS.items() if task.source != task.target)


def score_postprocessing(raw_label_map: np.ndarray, case: PreprocessedCase, cohort: CohortStatistics) -> list[float]:
    """Return the mean Dice of the result and of the pseudo-label that `cohort` gives for `raw_label_map`."""
    label_maps = (
        keep_largest_components(raw_label_map, cohort, case.spacing),
        compute_pseudo_label(raw_label_map, case, cohort, exclude_uncertain=False),
    )
    targets = case.load_targets()
    return [np.nanmean(compute_dice_by_class(label_map, targets, len(cohort.structures))) for label_map in label_maps]


def measure_rule_gains(options: argparse.Namespace, task: AdaptationTask) -> np.ndarray:
    """Return (rules, 2): the mean Dice with all rules minus that without one, for results and for pseudo-labels."""
    model = load_model(create_experiment(options, task.source, "default").get_stored_model())
    predictor = create_predictor(model.network, model.plan, DeviceContext.detect())
    cohorts = [model.cohort] + [
        replace(model.cohort, structures=tuple(item and edit(item) for item in model.cohort.structures))
        for edit in DISABLED_RULES.values()
    ]
    scores = []
    with tempfile.TemporaryDirectory() as directory:
        cases = find_dataset(options.data / task.target).cases
        for case in preprocess_cases(cases, model.plan, Path(directory), ignore_progress):
            raw_label_map = predictor.predict_label_map(case.load_image(), case.spacing[0])
            scores.append([score_postprocessing(raw_label_map, case, cohort) for cohort in cohorts])
    mean_scores = np.nanmean(scores, axis=0)
    return mean_scores[0] - mean_scores[1:]


def main() -> None:
    """Print one row for each task. A cell is the gain in results, then in pseudo-labels."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Directory of the datasets in docs/accuracy.md, in nnU-Net's layout.")
    parser.add_argument("--tasks", nargs="+", choices=_SHIFTED_TASKS, default=_SHIFTED_TASKS)
    add_common_options(parser)
    options = parser.parse_args()
    print(format_table(("task", *DISABLED_RULES)), end="")
    for name in options.tasks:
        gains = measure_rule_gains(options, TASKS[name])
        cells = [f"{result_gain:+.1f} / {label_gain:+.1f}" for result_gain, label_gain in gains]
        print(format_row((name, *cells)), end="", flush=True)


if __name__ == "__main__":
    main()
