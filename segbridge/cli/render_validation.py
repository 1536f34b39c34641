"""Human-readable output of a cross-validation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from segbridge.cli.render import render_evaluation
from segbridge.cli.render_release import render_membership_audit
from segbridge.cli.terminal import Renderables, escape_control_characters

if TYPE_CHECKING:
    from source_site.training.cross_validation import ValidationResult


def render_validation(result: ValidationResult) -> Renderables:
    """Yield the output of `source validate`."""
    yield f"{result.folds}-fold cross-validation of {len(result.patients)} patients, on the scans' own grids."
    yield from render_evaluation(result.evaluation)
    yield escape_control_characters(f"Lowest Dice: {', '.join(result.worst_cases)}.")
    yield from render_membership_audit(result.audit, result.verdict)
    if result.models:
        yield f"New releases of model {', '.join(map(str, result.models))} use this Dice and this audit."
    else:
        yield (
            "No stored model has this data and these options. After `segbridge source train` with the same ones, "
            "its releases use this Dice and this audit."
        )
    yield f"Report, with pictures of patients: {result.report}"
