"""`segbridge target suggest`, `finetune` and `corrections`."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from segbridge.api.target import Target
from segbridge.cli.option_flags import add_option_flags
from segbridge.cli.parameters import JsonFlag, SiteDirectory
from segbridge.cli.terminal import (
    Renderables,
    build_table,
    create_progress_display,
    escape_control_characters,
    exit_on_errors,
    print_message,
    print_result,
)
from shared.config.options import FinetuningOptions, LabelImportOptions, SuggestionOptions

if TYPE_CHECKING:
    from target_site.corrections.decisions import CorrectionSummary
    from target_site.finetuning.label_import import LabelImportResult
    from target_site.finetuning.pipeline import FinetuningResult
    from target_site.finetuning.suggestion import SuggestionResult

app = Typer(help="The corrections that readers have made at this site.", no_args_is_help=True)

OptionalImages = Annotated[
    Path | None,
    Argument(metavar="IMAGES", help="A directory of scans. By default, the latest that this site has segmented."),
]
CaseName = Annotated[str, Argument(metavar="CASE", help="The name or ID that `corrections list` shows.")]
ReaderName = Annotated[str, Option("--reader", metavar="NAME", help="The person who decides.")]
RevisionNumber = Annotated[int | None, Option("--revision", help="Fail unless this is the case's latest revision.")]


@add_option_flags(SuggestionOptions)
def suggest_cases(
    site_directory: SiteDirectory, images: OptionalImages = None, as_json: JsonFlag = False, **keywords: Any
) -> None:
    """List the cases whose correction would help most: both uncertain and representative."""
    with create_progress_display() as progress:
        result = Target(site_directory).suggest(images, progress=progress, **keywords)
    print_result(result, _render_suggestions, as_json)
    exit_on_errors(result.problems)


@add_option_flags(FinetuningOptions)
def finetune_model(
    site_directory: SiteDirectory,
    images: OptionalImages = None,
    corrections: Annotated[
        Path | None, Option(metavar="LABELS", help="Label files to import first, as `corrections import` does.")
    ] = None,
    as_json: JsonFlag = False,
    **keywords: Any,
) -> None:
    """Learn from the accepted corrections and the unlabeled scans. Repeat the command to resume it."""
    with create_progress_display() as progress:
        result = Target(site_directory).finetune(images, corrections=corrections, progress=progress, **keywords)
    print_result(result, _render_finetuning, as_json)


@app.command("list")
def list_corrections(site_directory: SiteDirectory, as_json: JsonFlag = False) -> None:
    """Show the latest revision of each reviewed scan."""
    result = {"corrections": Target(site_directory).list_corrections()}
    print_result(result, lambda result: _render_corrections(result["corrections"]), as_json)


@app.command("import")
@add_option_flags(LabelImportOptions)
def import_corrections(
    site_directory: SiteDirectory,
    corrections: Annotated[Path, Argument(metavar="LABELS", help="A label file, or a directory of them.")],
    images: OptionalImages = None,
    as_json: JsonFlag = False,
    **keywords: Any,
) -> None:
    """Store label files as accepted corrections of their scans."""
    with create_progress_display() as progress:
        result = Target(site_directory).import_corrections(corrections, images, progress=progress, **keywords)
    print_result(result, _render_import, as_json)
    exit_on_errors(result.problems)


@app.command("accept")
def accept_correction(
    site_directory: SiteDirectory,
    case: CaseName,
    reader: ReaderName,
    revision: RevisionNumber = None,
    as_json: JsonFlag = False,
) -> None:
    """Accept a case's latest mask as its reference label, such as one that came back from the PACS."""
    result = Target(site_directory).accept_correction(case, reader=reader, revision=revision)
    print_result(result, lambda summary: _render_corrections([summary]), as_json)


@app.command("reject")
def reject_correction(
    site_directory: SiteDirectory,
    case: CaseName,
    reader: ReaderName,
    revision: RevisionNumber = None,
    as_json: JsonFlag = False,
) -> None:
    """Reject a case's latest mask, so that it is not learned. Its history is kept."""
    result = Target(site_directory).reject_correction(case, reader=reader, revision=revision)
    print_result(result, lambda summary: _render_corrections([summary]), as_json)


@app.command("delete")
def delete_correction(site_directory: SiteDirectory, case: CaseName, as_json: JsonFlag = False) -> None:
    """Delete a case's revisions, and the site's copy of its scan."""
    result = Target(site_directory).delete_correction(case)
    message = f"Deleted {result.revision} revision(s) of {result.case}."
    print_message(result, escape_control_characters(message), as_json)


def _render_suggestions(result: "SuggestionResult") -> Renderables:
    if not result.cases:
        yield "Every scan already has an accepted correction."
        return
    rows = []
    for case in result.cases:
        estimate = case.quality.expected_dice if case.quality else None
        score = case.quality.score if case.quality else None
        rows.append((case.name, "" if score is None else score, f"{estimate.value:.0f}" if estimate else ""))
    yield build_table(("case to correct", "quality score", "estimated Dice"), rows)
    criterion = "at random" if result.selection_method == "random" else "as uncertain and representative"
    yield f"Chosen {criterion}, from {result.candidate_count} scan(s) without an accepted correction."
    yield "Correct them with `segbridge target review` or in your own editor, then run `segbridge target finetune`."


def _render_finetuning(result: "FinetuningResult") -> Renderables:
    yield from (escape_control_characters(f"Skipped {reason.rstrip('.')}.") for reason in result.skipped)
    if result.held_out_dice:
        rows = [
            (name, f"{dice:.1f}", "kept" if name == result.recipe else "")
            for name, dice in result.held_out_dice.items()
        ]
        yield build_table(("recipe", "Dice on held-out corrections", ""), rows)
    if result.model:
        yield (
            f"Model {result.model.number} is in use: model {result.base_model}, fine-tuned on {result.case_count} "
            f"corrected case(s) of {result.patient_count} patient(s). Run `segbridge target predict` again."
        )
    elif result.held_out_dice:
        yield f"Fine-tuning did not reliably improve on model {result.base_model}, so the model in use is unchanged."
    else:
        yield "Every accepted mask is the model's own unedited output, so there is nothing to learn."


def _render_import(result: "LabelImportResult") -> Renderables:
    yield from (escape_control_characters(f"Skipped {reason}.") for reason in result.skipped)
    if result.corrections:
        yield from _render_corrections(result.corrections)


def _render_corrections(summaries: Sequence["CorrectionSummary"]) -> Renderables:
    if not summaries:
        yield "This site has no correction."
        return
    rows = [
        (
            summary.id,
            summary.case,
            summary.revision,
            summary.status,
            summary.origin,
            summary.reader,
            ", ".join(summary.structures or ("all",)),
            f"{fmean(summary.dice.values()):.1f}" if summary.dice else "",
        )
        for summary in summaries
    ]
    yield build_table(("ID", "case", "revision", "status", "origin", "reader", "covers", "model's Dice"), rows)
