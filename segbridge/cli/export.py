"""The `segbridge export` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from segbridge.api.site import AnySite
from segbridge.cli.parameters import JsonFlag, ModelNumber, SiteDirectory
from segbridge.cli.render_release import render_verdict
from segbridge.cli.terminal import Renderables, escape_control_characters, print_result

if TYPE_CHECKING:
    from segbridge.onnx_export.command import ExportResult


def export_model(
    site_directory: SiteDirectory,
    output_directory: Annotated[
        Path, Argument(metavar="OUT", help="The directory for model.onnx, its label table and an example script.")
    ],
    approved_by: Annotated[str, Option("--approved-by", help="The person who approved this export.")],
    model_number: ModelNumber = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model and its preprocessing as one ONNX file, if the site's release policy permits it."""
    result = AnySite(site_directory).export(output_directory, approved_by=approved_by, model=model_number)
    print_result(result, _render_export, as_json)


def _render_export(result: ExportResult) -> Renderables:
    yield from render_verdict(result.verdict)
    yield escape_control_characters(f"Model {result.model}, approved by {result.approval.approver_name}: {result.path}")
    yield f"SHA-256: {result.sha256}"
    yield "The file is neither signed nor encrypted. Anyone who has it can run the model and read its weights."
    yield escape_control_characters(f"To run it: python {result.example} {result.path} SCAN.nii.gz OUTPUT.nii.gz")
