"""The result of `target predict`."""

from dataclasses import dataclass
from pathlib import Path

from shared.datasets.scan_identity import ScanIdentity
from target_site.quality.schema import CaseQuality


@dataclass(frozen=True)
class PredictionResult:
    """The outputs of one run, by case name. The attribute names are the `--json` keys."""

    model: int
    files: dict[str, Path]
    """Each finished case's segmentation."""
    quality: dict[str, CaseQuality]
    skipped: tuple[str, ...]
    """Files that are not volumes."""
    problems: tuple[str, ...]
    """The error message of each case that has no segmentation."""
    report: Path
    identity: dict[str, ScanIdentity]
    """The patient, study, series and scanner of each finished DICOM case."""
