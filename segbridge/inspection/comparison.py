"""`compare`: paired Wilcoxon signed-rank tests between sets of predictions, with Holm's correction."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from shared.errors import InputError
from shared.html.figures import escape_mathtext, get_class_color, save_figure
from shared.metrics.evaluation import Evaluation

MAX_DIRECTORY_COUNT = 100

_Scores = list[tuple[float, ...]]
"""One row for each case, with one Dice score for each set of predictions."""


@dataclass(frozen=True)
class PairedDice:
    """Two sets of Dice scores for the same cases, in the same order.

    Attributes:
        first: The scores of the first set of predictions.
        second: The scores of the second set.
        p_value: Two-sided, without correction for multiple comparisons.
        adjusted_p_value: After Holm's correction. The means of all pairs are one family of tests, and the
            structures of all pairs are another.
    """

    first: tuple[float, ...]
    second: tuple[float, ...]
    p_value: float
    adjusted_p_value: float


@dataclass(frozen=True)
class PairComparison:
    """The tests between two sets of predictions.

    Attributes:
        first_index: The index of the first set in `Comparison.directories`.
        second_index: The index of the second set.
        mean: Each case's mean over its structures.
        structures: The scores by structure name.
    """

    first_index: int
    second_index: int
    mean: PairedDice
    structures: dict[str, PairedDice]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        mean: That of the first pair, which is the only one for two directories.
        structures: Those of the first pair.
        directories: The directories of predictions, in the order given.
        pairs: Every tested pair. Those with the first directory come first.
    """

    mean: PairedDice
    structures: dict[str, PairedDice]
    directories: tuple[str, ...]
    pairs: tuple[PairComparison, ...]


def check_directory_count(directory_count: int) -> None:
    """Raise InputError unless that many directories of predictions can be compared."""
    if not 2 <= directory_count <= MAX_DIRECTORY_COUNT:
        raise InputError(f"Got {directory_count} directories of predictions, expected 2 to {MAX_DIRECTORY_COUNT}.")


def compare_evaluations(
    evaluations: Sequence[Evaluation], directories: Sequence[str], *, against_first: bool = False
) -> Comparison:
    """Test every pair of `evaluations`, or with `against_first` only the first against each other one.

    Only the cases that are in all evaluations count, so a set of predictions has the same scores in every pair.
    """
    mean_scores, scores_by_structure = _collect_scores(evaluations)
    index_pairs = [pair for pair in combinations(range(len(evaluations)), 2) if pair[0] == 0 or not against_first]
    mean_tests = _test_family([(mean_scores, pair) for pair in index_pairs])
    structure_tests = iter(
        _test_family([(scores, pair) for pair in index_pairs for scores in scores_by_structure.values()])
    )
    pairs = tuple(
        PairComparison(*pair, mean_test, {name: next(structure_tests) for name in scores_by_structure})
        for pair, mean_test in zip(index_pairs, mean_tests, strict=True)
    )
    return Comparison(pairs[0].mean, pairs[0].structures, tuple(directories), pairs)


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjusted p-values in the input's order. They control the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted_p_values = np.empty(len(order))
    adjusted_p_values[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted_p_values.clip(max=1).tolist()


def _collect_scores(evaluations: Sequence[Evaluation]) -> tuple[_Scores, dict[str, _Scores]]:
    """Return the cases' means, and their scores by structure.

    A structure that is a false positive in one set scores 0 there, and 100 in each set that correctly omits it.
    """
    mean_scores: _Scores = []
    scores_by_structure: dict[str, _Scores] = {}
    for case_name in sorted(set.intersection(*(set(evaluation.cases) for evaluation in evaluations))):
        case_metrics = [evaluation.cases[case_name] for evaluation in evaluations]
        rows = {
            name: tuple(metrics[name].dice if name in metrics else 100.0 for metrics in case_metrics)
            for name in dict.fromkeys(name for metrics in case_metrics for name in metrics)
        }
        for name, row in rows.items():
            scores_by_structure.setdefault(name, []).append(row)
        if rows:
            mean_scores.append(tuple(map(fmean, zip(*rows.values(), strict=True))))
    if not mean_scores:
        raise InputError("The sets of predictions have no scored case in common. Predict the same cases in each.")
    return mean_scores, scores_by_structure


def _test_family(tests: Sequence[tuple[_Scores, tuple[int, int]]]) -> list[PairedDice]:
    """Test two columns of each table of scores, and correct for the number of tests. Equal columns have p = 1."""
    samples = [[tuple(row[index] for row in scores) for index in index_pair] for scores, index_pair in tests]
    p_values = [1.0 if first == second else float(stats.wilcoxon(first, second).pvalue) for first, second in samples]
    return [
        PairedDice(first, second, p_value, adjusted_p_value)
        for (first, second), p_value, adjusted_p_value in zip(samples, p_values, adjust_p_values(p_values), strict=True)
    ]


def draw_box_plots(comparison: Comparison, path: Path) -> Path:
    """Save one box plot for each directory, for each structure and for the mean, and return `path`."""
    directory_count = len(comparison.directories)
    first_pairs = comparison.pairs[: directory_count - 1]
    groups = [(name, [pair.structures[name] for pair in first_pairs]) for name in comparison.structures]
    groups.append(("mean", [pair.mean for pair in first_pairs]))
    figure = Figure((min(40, 2 + 0.7 * directory_count * len(groups)), 4.5), layout="constrained")
    axes = figure.subplots()
    positions = np.arange(len(groups))
    box_spacing = 0.72 / directory_count
    legend_handles = []
    for index in range(directory_count):
        artists = axes.boxplot(
            [tests[index - 1].second if index else tests[0].first for _, tests in groups],
            positions=positions + box_spacing * (index - (directory_count - 1) / 2),
            widths=box_spacing * 5 / 6,
            patch_artist=True,
            boxprops={"facecolor": get_class_color(index + 1)},
            medianprops={"color": "black"},
        )
        legend_handles.append(artists["boxes"][0])
    tick_labels = [
        escape_mathtext(name) + (f"\np = {tests[0].p_value:.2g}" if directory_count == 2 else "")
        for name, tests in groups
    ]
    axes.set_xticks(positions, tick_labels)
    axes.set_ylabel("Dice")
    titles = list(map(escape_mathtext, comparison.directories))
    figure.legend(legend_handles, titles, loc="outside upper center", ncols=min(directory_count, 3))
    return save_figure(figure, path)
