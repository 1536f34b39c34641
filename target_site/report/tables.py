"""A report's cases as a CSV file, and its structures as label tables for viewers."""

import csv
import io

from shared.datasets.scan_identity import ScanIdentity
from target_site.quality.schema import DiceEstimate
from target_site.report.schema import Report, StructureLegend

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def encode_cases_csv(report: Report) -> bytes:
    """Return one row per case, as UTF-8 with a byte-order mark. Without it, Excel misreads non-ASCII names.

    A column is present only if some case has a value for it. An older report therefore encodes to the bytes that its
    version wrote, by which `write_report` recognizes an unedited file.
    """
    names = dict.fromkeys(structure.name for structure in report.structures)
    names |= dict.fromkeys(name for case in report.cases for name in case.quality.structures)
    has_removed_volumes = any(case.quality.removed_ml for case in report.cases)
    has_identities = any(case.identity for case in report.cases)
    has_expected_dice = any(case.quality.expected_dice for case in report.cases)
    has_reviews = any(case.review for case in report.cases)
    baseline_names = dict.fromkeys(name for case in report.cases for name in report.get_baseline_dice(case))
    rows: list[dict[str, object]] = []
    for case in report.cases:
        quality = case.quality
        review = case.review
        row: dict[str, object] = {
            "case": case.name,
            "file": case.file_name,
            "model": case.model_number,
            "quality": quality.score,
            "needs_review": "yes" if quality.reasons or (review and review.status == "rejected") else "no",
            "reasons": " | ".join(quality.reasons),
        }
        row |= {f"{name}_ml": quality.volumes_ml.get(name) for name in names}
        row |= {f"{name}_quality": quality.structures.get(name) for name in names}
        if report.scores:
            row |= {"dice": report.compute_mean_true_dice(case)}
            row |= {f"{name}_dice": report.get_true_dice(case).get(name) for name in report.scores.structures}
        if has_removed_volumes:
            row |= {f"{name}_ml_removed": quality.removed_ml.get(name) for name in names}
        if has_expected_dice:
            row |= _tabulate_estimate("expected_dice", quality.expected_dice)
            for name in names:
                row |= _tabulate_estimate(f"{name}_expected_dice", quality.structure_expected_dice.get(name))
        if baseline_names:
            row |= {"dice_before": report.compute_mean_baseline_dice(case)}
            row |= {f"{name}_dice_before": case.baseline_dice.get(name) for name in baseline_names}
        if has_reviews:
            row |= {"review_status": review and review.status, "reader": review and review.reader}
            row |= {f"{name}_ml_corrected": review and review.volumes_ml.get(name) for name in names}
        if has_identities:
            row |= (case.identity or ScanIdentity()).model_dump()
        rows.append(row)
    stream = io.StringIO()
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_format_cell, rows[0] if rows else ["case"]))
    writer.writerows(map(_format_cell, row.values()) for row in rows)
    return stream.getvalue().encode("utf-8-sig", errors="replace")


def encode_slicer_color_table(report: Report) -> bytes:
    """Return the structures in 3D Slicer's .ctbl format."""
    lines = ["# Color table file labels.ctbl\n", "0 background 0 0 0 0\n"]
    for structure in report.structures:
        lines.append(f"{structure.value} {format_slicer_name(structure.name)} {_format_rgb(structure)} 255\n")
    return "".join(lines).encode()


def format_slicer_name(name: str) -> str:
    """Return `name` with underscores for its spaces, as 3D Slicer's color table requires."""
    return "_".join(name.split())


def encode_itk_snap_labels(report: Report) -> bytes:
    """Return the structures as an ITK-SNAP label description file, whose names cannot contain double quotes."""
    lines = ["# ITK-SnAP Label Description File\n", '0 0 0 0 0 0 0 "Clear Label"\n']
    for structure in report.structures:
        name = structure.name.replace('"', "'")
        lines.append(f'{structure.value} {_format_rgb(structure)} 1 1 1 "{name}"\n')
    return "".join(lines).encode()


def _tabulate_estimate(column_name: str, estimate: DiceEstimate | None) -> dict[str, float | None]:
    values = (estimate.value, estimate.lower, estimate.upper) if estimate else (None, None, None)
    return dict(zip((column_name, f"{column_name}_lower_80", f"{column_name}_upper_80"), values, strict=True))


def _format_cell(value: object) -> object:
    """Round a float, and escape text that a spreadsheet would run as a formula, even in quotes."""
    if isinstance(value, str) and (value.startswith(_FORMULA_PREFIXES) or value.lstrip().startswith(_FORMULA_PREFIXES)):
        return "'" + value
    return round(value, 3) if isinstance(value, float) else value


def _format_rgb(structure: StructureLegend) -> str:
    return " ".join(map(str, bytes.fromhex(structure.color[1:])))
