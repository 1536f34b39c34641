"""The commands that need no site: `check`, `inspect`, `evaluate` and `phantoms`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from segbridge.api import tools
from segbridge.cli import render, render_release
from segbridge.cli.option_flags import create_flag, parse_label_selection
from segbridge.cli.parameters import Channels, JsonFlag, Labels, ReferenceLabels, Seed
from segbridge.cli.terminal import create_progress_display, exit_on_errors, print_message, print_result
from shared.config.options import DEFAULT_NSD_TOLERANCE_MM, ValidationOptions

SheetPath = Annotated[Path, Option("--sheet", help="The contact sheet's PNG file. It contains patient images.")]

app = Typer()


@app.command("check")
def check_dataset(
    dataset_path: Annotated[Path, Argument(metavar="DATA", help="A dataset, a directory of scans, or a scan.")],
    labels: Labels = None,
    channels: Channels = None,
    bundle_path: Annotated[
        Path | None, Option("--bundle", help="Also check that the scans are compatible with this bundle's model.")
    ] = None,
    sheet_path: SheetPath = Path("contact-sheet.png"),
    skip_sheet: Annotated[bool, Option("--no-sheet", help="Write no contact sheet.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Summarize a dataset, list every problem in it, and draw a contact sheet."""
    with create_progress_display() as progress:
        summary = tools.check(
            dataset_path,
            labels=parse_label_selection(labels),
            channels=channels or (),
            bundle=bundle_path,
            sheet=None if skip_sheet else sheet_path,
            progress=progress,
        )
    print_result(summary, render.render_data_summary, as_json)
    exit_on_errors(summary.problems)


@app.command("inspect")
def inspect_bundle(
    bundle_path: Annotated[Path, Argument(metavar="BUNDLE", help="A bundle file from `segbridge source release`.")],
    html_path: Annotated[
        Path | None, Option("--html", help="Also write a printable one-page summary for a privacy officer.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a bundle's issuer, model card, contents and privacy verdict."""
    print_result(tools.inspect(bundle_path, html=html_path), render_release.render_inspection, as_json)


@app.command("evaluate")
def evaluate_predictions(
    prediction_directory: Annotated[
        Path, Argument(metavar="PREDICTIONS", help="The directory of predicted segmentations.")
    ],
    reference_directory: ReferenceLabels,
    labels: Labels = None,
    update_report: Annotated[bool, Option("--report", help="Add the metrics to the predictions' report.")] = False,
    nsd_tolerance: Annotated[float, create_flag(ValidationOptions, "nsd_tolerance")] = DEFAULT_NSD_TOLERANCE_MM,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate segmentations against reference labels: Dice, surface Dice, and ASD and HD95 in mm."""
    with create_progress_display() as progress:
        evaluation = tools.evaluate(
            prediction_directory,
            reference_directory,
            labels=parse_label_selection(labels),
            report=update_report,
            nsd_tolerance=nsd_tolerance,
            progress=progress,
        )
    print_result(evaluation, render.render_evaluation, as_json)


@app.command("phantoms")
def write_phantoms(
    output_directory: Annotated[Path, Argument(metavar="OUT", help="A new or empty directory for the dataset.")],
    contrast: Annotated[str, Option(help="The simulated modality: ct or mr.")] = "ct",
    train_count: Annotated[int, Option("--train", min=1, help="The number of cases in imagesTr/.")] = 12,
    test_count: Annotated[int, Option("--test", min=0, help="The number of cases in imagesTs/.")] = 6,
    seed: Seed = 0,
    as_dicom: Annotated[bool, Option("--dicom", help="Write each image as a DICOM study.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a synthetic labeled dataset of abdominal phantoms."""
    with create_progress_display() as progress:
        tools.phantoms(
            output_directory,
            contrast=contrast,
            train=train_count,
            test=test_count,
            seed=seed,
            dicom=as_dicom,
            progress=progress,
        )
    message = f"{train_count} + {test_count} synthetic {contrast} phantoms are in {output_directory}."
    print_message({"folder": output_directory}, message, as_json)
