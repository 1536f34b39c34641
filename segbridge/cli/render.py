"""Human-readable output for datasets, models, predictions and metrics."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from segbridge.cli.terminal import Renderables, build_table, escape_control_characters
from shared.io.scan import format_shape
from shared.metrics.table import EVALUATION_HEADINGS, build_evaluation_rows, describe_evaluation
from shared.models.store import MODEL_PAGE_FILENAME
from source_site.validation.hold_out import parse_dice_metrics

if TYPE_CHECKING:
    from segbridge.demo.run import DemoResult
    from segbridge.inspection.check import DataSummary
    from shared.metrics.evaluation import Evaluation
    from shared.metrics.segmentation import SegmentationMetrics
    from shared.models.store import StoredModel
    from target_site.prediction.result import PredictionResult

_MAX_FLAGGED_ROW_COUNT = 10
_MISSING_VALUE = "–"


def render_data_summary(summary: DataSummary) -> Renderables:
    """Yield the output of `check`."""
    yield f"{summary.cases} readable case(s) from {summary.patients} patient(s)."
    if summary.cases:
        spacing = " × ".join(f"{size_mm:.3g}" for size_mm in summary.median_spacing_mm)
        spacing_suffix = f" of {spacing} mm" if spacing else ""
        yield escape_control_characters(f"Channels: {', '.join(summary.channels)}.")
        yield f"Median size: {format_shape(summary.median_shape)} voxels{spacing_suffix}."
    if summary.labels:
        rows = [(label.name, label.value, label.cases) for label in summary.labels]
        yield build_table(("label", "value", "cases"), rows)
    elif summary.cases:
        yield "No labels: these scans can be used for adaptation and prediction, but not for training."
    yield from _render_skipped_files(summary.skipped)
    yield from (escape_control_characters(f"Warning: {warning}") for warning in summary.warnings)
    if summary.fits_model is not None:
        yield _describe_compatibility(summary)
    if summary.sheet:
        yield f"Contact sheet: {summary.sheet}"
    counts = {"problem": len(summary.problems), "warning": len(summary.warnings)}
    findings = " and ".join(f"{count} {kind}(s)" for kind, count in counts.items() if count)
    yield f"{findings or 'No problems'} found."


def _describe_compatibility(summary: DataSummary) -> str:
    if not summary.cases:
        return "No scan can be read, so none was compared with the model."
    if not summary.fits_model:
        subject = "Not all scans"
    elif summary.problems:
        subject = "The readable scans"
    else:
        subject = "All scans"
    return f"{subject} fit the model's channels, spacing and coverage."


def render_trained_model(model: StoredModel) -> Renderables:
    """Yield the output of `source train`."""
    metadata = model.read_metadata()
    yield (
        f"Model {model.number}: a {metadata.plan.size} {metadata.plan.dimension_count}D network, "
        f"trained for {metadata.step_count} steps on {model.provenance.case_count} case(s). "
        "Nothing leaves this site until `segbridge source release`."
    )
    if held_out_dice := parse_dice_metrics(model.provenance.metrics, metadata.plan):
        scores = zip(metadata.plan.structures, held_out_dice.structure_dice, strict=True)
        rows = [(structure.name, _MISSING_VALUE if dice is None else dice) for structure, dice in scores]
        yield build_table(("structure", f"held-out Dice, {held_out_dice.patient_count} patient(s)"), rows)
    yield "`segbridge source validate`, with the same options, measures Dice and audits privacy on every patient."
    yield f"Loss curves: {model.folder / MODEL_PAGE_FILENAME}"


def render_adapted_model(model: StoredModel) -> Renderables:
    """Yield the output of `target adapt`."""
    provenance = model.provenance
    if provenance.candidates:
        rows = [
            (
                candidate.name,
                f"{candidate.score:.1f}",
                "" if candidate.p_value is None else f"{candidate.p_value:g}",
                "selected" if candidate.is_selected else "",
            )
            for candidate in provenance.candidates
        ]
        yield build_table(("candidate", "quality score", "p-value", ""), rows)
        yield (
            "The quality score (0 to 100) measures the segmentations' agreement and plausibility, without labels. "
            "The p-value is that of a paired test of a gain over the best earlier candidate."
        )
    if provenance.base_model_number:
        yield (
            f"Model {model.number}: the adapted model {provenance.base_model_number}, fine-tuned on the corrections "
            f"of {provenance.corrected_patient_count} patient(s)."
        )
    else:
        yield (
            f"Model {model.number}: model {provenance.parent_model_number} after {provenance.method} "
            f"on {provenance.case_count} scan(s)."
        )
    if model.standby:
        yield f"It was stored on standby. `segbridge use SITE {model.number}` makes it the model in use."
    yield from (f"{name}: {value:g}" for name, value in provenance.metrics.items())
    yield f"Loss curves and candidates: {model.folder / MODEL_PAGE_FILENAME}"


def render_models(listing: dict[str, Any]) -> Renderables:
    """Yield the output of `models`. `listing` has the keys of that command's JSON output."""
    if not listing["models"]:
        yield "This site has no model."
        return
    rows = [_build_model_row(model, is_active=model.number == listing["in_use"]) for model in listing["models"]]
    yield build_table(("model", "created (UTC)", "method", "cases", "parent model", ""), rows)


def _build_model_row(model: StoredModel, *, is_active: bool) -> tuple[object, ...]:
    provenance = model.provenance
    selection = "".join(f": {candidate.name}" for candidate in provenance.candidates if candidate.is_selected)
    settings = "".join(f", {name}={value}" for name, value in provenance.settings.items())
    return (
        model.number,
        f"{model.created:%Y-%m-%d %H:%M}",
        provenance.method + selection + settings,
        provenance.case_count or "",
        provenance.parent_model_number or "",
        "in use" if is_active else "",
    )


def render_predictions(result: PredictionResult) -> Renderables:
    """Yield the output of `target predict`, with the flagged cases of lowest quality score first."""
    from target_site.report.presentation import format_dice_estimate, format_review_reason

    yield from _render_skipped_files(result.skipped)
    estimates = [quality.expected_dice for quality in result.quality.values() if quality.expected_dice]
    flagged_cases = sorted((quality.score or 0, name) for name, quality in result.quality.items() if quality.reasons)
    rows = []
    for score, case_name in flagged_cases[:_MAX_FLAGGED_ROW_COUNT]:
        quality = result.quality[case_name]
        estimate_text = format_dice_estimate(quality.expected_dice) if quality.expected_dice else _MISSING_VALUE
        rows.append((case_name, estimate_text if estimates else score, format_review_reason(quality.reasons[0])))
    if rows:
        score_heading = "expected Dice (80% interval)" if estimates else "quality score"
        yield build_table(("review first", score_heading, "reason"), rows)
    yield f"{len(result.files)} case(s) segmented with model {result.model}; {len(flagged_cases)} need review."
    if estimates:
        lowest_estimate = min(estimates, key=lambda estimate: estimate.value)
        yield (
            f"Expected Dice, an estimate made without labels: {fmean(estimate.value for estimate in estimates):.0f} "
            f"on average. The lowest, with its 80% interval, is {format_dice_estimate(lowest_estimate)}."
        )
    elif any(quality.score is not None for quality in result.quality.values()):
        yield "The model is uncalibrated: its quality score only orders the cases, and is not a measure of accuracy."
    yield f"Report: {result.report}"


def render_evaluation(evaluation: Evaluation) -> Renderables:
    """Yield the output of `evaluate`."""
    yield build_table(EVALUATION_HEADINGS, build_evaluation_rows(evaluation))
    yield describe_evaluation(evaluation)
    if evaluation.missed_or_invented:
        yield (
            f"{evaluation.missed_or_invented} structure(s) are in only one of the prediction and the reference: "
            "Dice is 0, and surface distances are undefined."
        )
    if evaluation.unscored:
        yield f"{len(evaluation.unscored)} prediction(s) have no reference and were not evaluated."


def render_demo(result: DemoResult) -> Renderables:
    """Yield the output of `demo`."""
    if result.before and result.after:
        rows = [
            _build_dice_row(name, result.before.structures.get(name), metrics)
            for name, metrics in result.after.structures.items()
        ]
        rows.append(_build_dice_row("mean", result.before.mean, result.after.mean))
        headings = ("Dice on the target", "before", f"after {result.method}")
        if finetuned := result.finetuned:
            dice = [finetuned.structures.get(name) for name in result.after.structures] + [finetuned.mean]
            rows = [
                (*row, _format_metric(metrics.dice if metrics else None))
                for row, metrics in zip(rows, dice, strict=True)
            ]
        yield build_table((*headings, f"after {result.correction_count} corrections") if finetuned else headings, rows)
        if result.correction_count and not finetuned:
            yield f"Fine-tuning on {result.correction_count} corrections was rejected: it did not improve their Dice."
    else:
        yield "The target has no test labels, so nothing was evaluated."
    if result.synthetic:
        yield "These scans are synthetic phantoms: the metrics do not predict accuracy on real scans."
    yield f"Segmentations: {result.predictions}"
    yield f"Open the report: {result.report}"


def _build_dice_row(name: str, before: SegmentationMetrics | None, after: SegmentationMetrics) -> tuple[str, ...]:
    return name, _format_metric(before.dice if before else None), _format_metric(after.dice)


def _render_skipped_files(descriptions: Sequence[str]) -> Renderables:
    return (escape_control_characters(f"Skipped {description}.") for description in descriptions)


def _format_metric(value: float | None) -> str:
    return _MISSING_VALUE if value is None else f"{value:.1f}"
