"""Drift detection: a sustained fall in one scanner's quality scores, or a scanner that the site has not seen."""

import logging
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from typing import Literal

from pydantic import AwareDatetime

from protocol.site.directory import Site
from shared.errors import SiteError
from shared.runtime.events import emit_event
from shared.storage.atomic import write_atomically
from shared.storage.schemas import StrictSchema, read_json
from target_site.service.monitoring.cusum import RankCusum
from target_site.service.state import get_state_directory

UNKNOWN_SCANNER = "unknown"
"""Stands for all scans that name no manufacturer or model, such as NIfTI files."""
_MAX_SCANNER_NAME_LENGTH = 80
_MAX_SCANNER_COUNT = 100
_NEW_SCANNER_PERIOD = timedelta(days=30)
_NEW_SCANNER_ADAPTATION_SCAN_COUNT = 8
"""Adapting at a new scanner's first scan would have only that scan to learn from."""


class ScannerHistory(StrictSchema):
    """What the detector has observed of one scanner."""

    scan_count: int = 0
    introduced_at: AwareDatetime | None = None
    """When it was reported as new. None for the site's first scanner."""
    model_number: int
    """The model whose scores `cusum` holds. The scores of two models are not comparable."""
    cusum: RankCusum = RankCusum()


class DriftState(StrictSchema):
    """The schema of drift.json. It holds scanner names and scores, and nothing that identifies a patient or a job."""

    format: Literal[1] = 1
    scanners: dict[str, ScannerHistory] = {}  # noqa: RUF012  (pydantic copies the default)
    """The least recently used scanner first."""


class DriftWarning(StrictSchema):
    """One current cause of drift."""

    scanner: str
    reason: Literal["quality-fall", "new-scanner"]
    message: str


def normalize_scanner_name(scanner: str | None) -> str:
    """Return `scanner`, which a peer wrote, as one short line of printable text."""
    printable_name = "".join(character if character.isprintable() else " " for character in scanner or "")
    return " ".join(printable_name.split())[:_MAX_SCANNER_NAME_LENGTH] or UNKNOWN_SCANNER


def check_drift(
    site: Site, *, job_id: int | str, scanner: str | None, model_number: int, quality_score: float | None
) -> bool:
    """Record the score of a finished job, and emit `drift` or `drift-ended` if it changes the scanner's state.

    Call it once for each scan, from one thread. Its cost does not depend on the number of earlier jobs.

    Args:
        site: The target site.
        job_id: Identifies the job in the event.
        scanner: The scan's manufacturer and model, or None.
        model_number: The model that segmented the scan. Another model than the previous one restarts the test.
        quality_score: The case's score from 0 to 100, or None if it has none.

    Returns:
        Whether to adapt again now. It is True once for each drift, and only with `[monitoring] adapt_on_drift`.
    """
    scanner = normalize_scanner_name(scanner)
    histories = dict(_read_state(site).scanners)
    previous = histories.pop(scanner, None)
    if previous is None:
        is_new = bool(histories) and scanner != UNKNOWN_SCANNER
        previous = ScannerHistory(model_number=model_number, introduced_at=datetime.now(UTC) if is_new else None)
    previous_cusum = previous.cusum if previous.model_number == model_number else RankCusum()
    cusum = previous_cusum if quality_score is None else previous_cusum.add_score(quality_score)
    history = ScannerHistory(
        scan_count=previous.scan_count + 1,
        introduced_at=previous.introduced_at,
        model_number=model_number,
        cusum=cusum,
    )
    histories[scanner] = history

    # Events precede the write: a crash between the two repeats an event instead of losing it.
    fields = {"scanner": scanner, "job": job_id, "model": model_number}
    has_quality_fallen = cusum.is_alarm and not previous_cusum.is_alarm
    if history.introduced_at and history.scan_count == 1:
        emit_event("drift", logging.WARNING, reason="new-scanner", **fields)
    if has_quality_fallen:
        emit_event(
            "drift",
            logging.WARNING,
            reason="quality-fall",
            quality=round(median(cusum.recent_scores), 1),
            reference_quality=round(median(cusum.reference_scores), 1),
            **fields,
        )
    if previous_cusum.is_alarm and not cusum.is_alarm:
        emit_event("drift-ended", logging.INFO, **fields)
    state = DriftState(scanners=dict(list(histories.items())[-_MAX_SCANNER_COUNT:]))
    write_atomically(_get_state_path(site), state.model_dump_json().encode())

    is_new_scanner_ready = bool(history.introduced_at) and history.scan_count == _NEW_SCANNER_ADAPTATION_SCAN_COUNT
    return (has_quality_fallen or is_new_scanner_ready) and site.read_settings().monitoring.adapt_on_drift


def list_drift_warnings(site: Site) -> list[DriftWarning]:
    """Return the falls in quality under the active model, and the scanners that appeared in the last 30 days."""
    active_model = site.models.get_active_model()
    warnings = []
    for scanner, history in sorted(_read_state(site).scanners.items()):
        if history.cusum.is_alarm and active_model and active_model.number == history.model_number:
            message = (
                f"Drift: the median quality score of scanner {scanner} has fallen from "
                f"{median(history.cusum.reference_scores):.1f} to {median(history.cusum.recent_scores):.1f}. "
                "Review its recent segmentations."
            )
            warnings.append(DriftWarning(scanner=scanner, reason="quality-fall", message=message))
        if history.introduced_at and datetime.now(UTC) - history.introduced_at < _NEW_SCANNER_PERIOD:
            message = (
                f"Drift: scanner {scanner} is new since {history.introduced_at:%Y-%m-%d}. "
                "Review its first segmentations."
            )
            warnings.append(DriftWarning(scanner=scanner, reason="new-scanner", message=message))
    return warnings


def _read_state(site: Site) -> DriftState:
    path = _get_state_path(site)
    return read_json(path, DriftState, SiteError) if path.exists() else DriftState()


def _get_state_path(site: Site) -> Path:
    return get_state_directory(site) / "drift.json"
