"""Keep the results of different tasks or sites out of one directory, whose label tables describe all its files."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import mkdtemp

from protocol.site.directory import Site
from shared.config.plan import Plan
from shared.errors import InputError
from shared.io.writers.registry import list_output_suffixes
from target_site.report.tables import format_slicer_name
from target_site.report.writer import REPORT_FILENAME, REPORT_FILENAMES, SLICER_TABLE_FILENAME, read_report


def claim_output_directory(site: Site, plan: Plan, output_directory: Path, *, archive: bool) -> None:
    """Ensure that writing this site's results and label tables leaves earlier results correctly described.

    Args:
        site: The site that is about to write.
        plan: The plan whose structures the new label tables will list.
        output_directory: The directory to write to. It need not exist.
        archive: Move conflicting results, with their report and label tables, to a new directory under `earlier/`.

    Raises:
        InputError: The directory holds conflicting results, and `archive` is false.
    """
    output_suffixes = list_output_suffixes()
    results = [path for path in output_directory.glob("*") if path.name.endswith(output_suffixes)]
    conflict = _find_conflict(site, plan, output_directory) if results else None
    if conflict is None:
        return
    if not archive:
        raise InputError(
            f"{output_directory} holds {conflict}. Choose another output directory, "
            "or add --overwrite to move those results and their label tables to earlier/."
        )
    (output_directory / "earlier").mkdir(exist_ok=True)
    destination = Path(mkdtemp(prefix=f"{datetime.now(UTC):%Y-%m-%d}-", dir=output_directory / "earlier"))
    destination.chmod(output_directory.stat().st_mode)
    # The report moves last, so an interrupted move is detected as the same conflict.
    for path in (*results, *(output_directory / name for name in REPORT_FILENAMES)):
        if path.exists():
            path.replace(destination / path.name)


def _find_conflict(site: Site, plan: Plan, output_directory: Path) -> str | None:
    """Describe the directory's earlier results if they have other label values or come from another site."""
    report = None
    with suppress(InputError):
        report = read_report(output_directory)
    if report:
        existing = {(structure.value, format_slicer_name(structure.name)) for structure in report.structures}
    else:
        existing = _read_slicer_table(output_directory / SLICER_TABLE_FILENAME)
    expected = {(structure.value, format_slicer_name(structure.name)) for structure in plan.structures}
    if not existing <= expected:
        return f"results with the labels {_format_labels(existing)}, but this model has {_format_labels(expected)}"
    if report and report.bundle_sha256 not in {model.provenance.job_id for model in site.models.list_models()}:
        return f"the results and the {REPORT_FILENAME} of another site"
    return None


def _read_slicer_table(path: Path) -> set[tuple[int, str]]:
    rows = map(str.split, path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else ())
    return {(int(row[0]), row[1]) for row in rows if len(row) > 1 and row[0].isdecimal() and int(row[0])}


def _format_labels(labels: set[tuple[int, str]]) -> str:
    return ", ".join(f"{name}={value}" for value, name in sorted(labels))
