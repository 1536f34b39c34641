"""Wording and derived values for the page. They are not stored, so a rewritten page always has the current ones."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from shared.html.display import BASE_COLOR_COUNT, get_structure_color
from target_site.quality.clinical_wording import reword_review_reason
from target_site.quality.schema import DiceEstimate
from target_site.report.schema import CaseEntry, CaseReview, Report, ReviewStatus

_RANGE_EXPONENT = 1.375
"""Widens ±2 released standard deviations to ±2.75. Rounding shifts the mean by up to 0.5, and 2 can be 2.24."""
_MIN_LOG_VOLUME_ERROR = 0.005
_REVIEW_TEMPLATES: dict[ReviewStatus, str] = {
    "accepted": "Accepted by {reader} on {date}",
    "corrected": "Corrected by {reader} on {date}",
    "rejected": "Rejected by {reader} on {date}",
    "draft": "Edited by {reader} on {date}, and not yet accepted",
    "pending": "A segmentation imported on {date} awaits a reader's decision",
    "edited": "File edited in another program on {date}, by an unrecorded reader",
}


class DiceComparison(NamedTuple):
    """The mean true Dice before and after adaptation, over the cases that have both."""

    case_count: int
    before: float
    after: float


def format_structure_name(name: str) -> str:
    """Return `name` with spaces for its underscores."""
    return name.replace("_", " ")


def format_review_reason(reason: str) -> str:
    """Return a reason of `CaseQuality.reasons` in the wording for clinicians."""
    return format_structure_name(reword_review_reason(reason))


def format_dice_estimate(estimate: DiceEstimate) -> str:
    """Return text such as "84 (76–90)"."""
    return f"{estimate.value:.0f} ({estimate.lower:.0f}–{estimate.upper:.0f})"


def describe_review(review: CaseReview) -> str:
    """Return text such as "Corrected by A. Reader on 2027-01-31"."""
    text = _REVIEW_TEMPLATES[review.status].format(reader=review.reader, date=f"{review.created_at:%Y-%m-%d}")
    return f"{text}, for only some slices or structures" if review.is_partial else text


def compute_reference_range(reference_volumes_ml: tuple[float, float, float]) -> tuple[float, float]:
    """Return a range in mL that contains the source cohort's unrounded mean ±2 standard deviations of log volume."""
    _, mean_ml, upper_ml = reference_volumes_ml
    factor = (upper_ml / mean_ml) ** _RANGE_EXPONENT * math.exp(_MIN_LOG_VOLUME_ERROR)
    return _round_to_two_digits(mean_ml / factor, math.floor), _round_to_two_digits(mean_ml * factor, math.ceil)


def compare_true_dice(report: Report) -> DiceComparison | None:
    """Average over cases and structures, as `evaluate` does. Return None if no case was scored before adaptation."""
    cases = [case for case in report.cases if report.get_baseline_dice(case) and report.get_true_dice(case)]
    cases = [case for case in cases if not (case.review and case.review.status == "edited")]  # No model's result.
    if not cases:
        return None
    return DiceComparison(
        case_count=len(cases),
        before=fmean(dice for case in cases for dice in report.get_baseline_dice(case).values()),
        after=fmean(dice for case in cases for dice in report.get_true_dice(case).values()),
    )


def build_display_data(report: Report) -> dict[str, object]:
    """Return what report.js needs besides the stored report. `cases` is in the order of `report.cases`."""
    return {
        "ranges": [
            (structure.name, compute_reference_range(structure.reference_volumes_ml))
            for structure in report.structures
            if structure.reference_volumes_ml
        ],
        "cases": [
            {
                "reasons": list(map(format_review_reason, case.quality.reasons)),
                "needsReview": case.needs_review,
                "review": describe_review(case.review) if case.review else "",
                "legend": _build_legend(case),
            }
            for case in report.cases
        ],
    }


def _build_legend(case: CaseEntry) -> list[tuple[str, str, str]]:
    """Return the name, displayed name and outline color of each structure of the model that segmented `case`."""
    has_repeating_colors = any(not plane.slice_fractions for plane in case.planes)  # As older views do.
    return [
        (
            name,
            format_structure_name(name),
            get_structure_color(index % BASE_COLOR_COUNT if has_repeating_colors else index),
        )
        for index, name in enumerate(case.quality.structures)
    ]


def _round_to_two_digits(value: float, round_to_integer: Callable[[float], int]) -> float:
    exponent = math.floor(math.log10(value)) - 1
    return round(round_to_integer(value / 10**exponent) * 10.0**exponent, -exponent)
