"""An evaluation as rows of text, for the terminal and for HTML pages."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shared.metrics.confidence_interval import Interval
    from shared.metrics.evaluation import Evaluation

EVALUATION_HEADINGS = ("structure", "Dice", "NSD", "HD95 (mm)", "ASD (mm)")


def build_evaluation_rows(evaluation: Evaluation) -> list[tuple[str, ...]]:
    """Return the cells under `EVALUATION_HEADINGS` for each structure, and then for the mean."""
    intervals = (evaluation.dice_intervals, evaluation.nsd_intervals, evaluation.hd95_intervals)
    entries = [
        (name, metrics, [by_name.get(name) for by_name in intervals]) for name, metrics in evaluation.structures.items()
    ]
    mean_intervals = [evaluation.mean_dice_interval, evaluation.mean_nsd_interval, evaluation.mean_hd95_interval]
    entries.append(("mean", evaluation.mean, mean_intervals))
    return [
        (
            name,
            *map(_format_estimate, (metrics.dice, metrics.nsd, metrics.hd95_mm), metric_intervals),
            _format_estimate(metrics.asd_mm, None),
        )
        for name, metrics, metric_intervals in entries
    ]


def describe_evaluation(evaluation: Evaluation) -> str:
    """Return the table's caption."""
    return (
        f"Means over {len(evaluation.cases)} case(s), each with its 95% interval. "
        f"NSD is the surface Dice at a tolerance of {evaluation.nsd_tolerance_mm:g} mm."
    )


def _format_estimate(value: float | None, interval: Interval | None) -> str:
    if value is None:
        return "–"
    return f"{value:.1f} ({interval[0]:.1f}–{interval[1]:.1f})" if interval else f"{value:.1f}"
