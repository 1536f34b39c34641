"""Write and read a report's files, preserving any that a reviewer has edited."""

from contextlib import suppress
from pathlib import Path

from shared.config.options import LabelSelection
from shared.errors import InputError
from shared.html.templates import render_template
from shared.metrics.evaluation import Evaluation
from shared.storage.atomic import write_atomically
from shared.storage.schemas import parse_json
from target_site.report import presentation
from target_site.report.backup import move_to_backup
from target_site.report.baseline_scoring import score_baselines
from target_site.report.schema import Report
from target_site.report.tables import encode_cases_csv, encode_itk_snap_labels, encode_slicer_color_table

REPORT_FILENAME = "report.html"
SLICER_TABLE_FILENAME = "labels.ctbl"

_TABLE_ENCODERS = {
    "cases.csv": encode_cases_csv,
    SLICER_TABLE_FILENAME: encode_slicer_color_table,
    "labels-itksnap.txt": encode_itk_snap_labels,
}
REPORT_FILENAMES = (*_TABLE_ENCODERS, REPORT_FILENAME)
_JSON_START_TAG = '<script id="report" type="application/json">'
_JSON_END_TAG = "</script>"


def write_report(report: Report, output_directory: Path) -> Path:
    """Write the tables and the page, and return the page's path.

    An existing file moves to earlier/ unless the previous report generated it and it is unedited.
    """
    previous_report = None
    with suppress(InputError):
        previous_report = read_report(output_directory)
    for file_name, encode_table in _TABLE_ENCODERS.items():
        table_path = output_directory / file_name
        contents = encode_table(report)
        previous_contents = encode_table(previous_report) if previous_report else None
        if table_path.exists() and table_path.read_bytes() not in (contents, previous_contents):
            move_to_backup(table_path)
        write_atomically(table_path, contents, confidential=True)

    page_path = output_directory / REPORT_FILENAME
    if page_path.exists() and previous_report is None:
        move_to_backup(page_path)
    # Only "<" can end the text of a script element, so it is written as a JSON escape.
    json_element = _JSON_START_TAG + report.model_dump_json().replace("<", "\\u003c") + _JSON_END_TAG
    page = render_template(
        "target_site.report",
        "report.html",
        report=report,
        provenance=report.provenance,
        presentation=presentation,
        json_element=json_element,
    )
    write_atomically(page_path, page, confidential=True)
    return page_path


def read_report(output_directory: Path) -> Report:
    """Parse the JSON that the page embeds.

    Raises:
        InputError: The page is missing or invalid.
    """
    page_path = output_directory / REPORT_FILENAME
    if not page_path.is_file():
        raise InputError(
            f"{output_directory} has no {REPORT_FILENAME}. Give the directory that `segbridge target predict` wrote."
        )
    after_start_tag = page_path.read_bytes().partition(_JSON_START_TAG.encode())[2]
    return parse_json(after_start_tag.partition(_JSON_END_TAG.encode())[0], Report, InputError, page_path)


def add_scores(
    output_directory: Path, scores: Evaluation, references: Path | None = None, labels: LabelSelection | None = None
) -> Path:
    """Rewrite the directory's report with a comparison against reference labels, and return the page's path.

    Args:
        output_directory: The directory that `predict` wrote.
        scores: The evaluation of its results.
        references: The labels that `scores` used. With them, the unadapted model's results are scored too.
        labels: The selection that `scores` used.
    """
    report = read_report(output_directory)
    cases = tuple(case.model_copy(update={"baseline_dice": {}}) for case in report.cases)
    if references:
        cases = score_baselines(report, output_directory, references, labels)
    return write_report(report.model_copy(update={"scores": scores, "cases": cases}), output_directory)
