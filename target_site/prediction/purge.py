"""`target purge`: delete everything that segbridge stored of a patient, or of old scans."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from protocol.site.directory import Site
from shared.errors import InputError
from shared.io.file_names import escape_file_name
from shared.runtime.events import emit_event
from shared.storage.digests import compute_file_sha256
from target_site.corrections.retention import delete_expired_corrections, purge_corrections
from target_site.corrections.store import CorrectionStore
from target_site.jobs.files import acquire_job_lock, get_data_directory, remove_directory
from target_site.jobs.migration import open_job_store
from target_site.jobs.retention import SECONDS_PER_DAY
from target_site.jobs.store import JobStore
from target_site.report.writer import REPORT_FILENAME, read_report, write_report


@dataclass(frozen=True)
class PurgeResult:
    """What `purge` deleted, and what it could not. The attribute names are the `--json` keys."""

    job_count: int
    series_count: int
    """The series that had arrived over the network."""
    deleted_files: tuple[str, ...]
    """The results in output directories."""
    kept_files: tuple[str, ...]
    """Edited results and tables in output directories, which may show the patient but belong to their editor."""
    unidentified_job_count: int
    """The remaining results without a patient ID, such as those of NIfTI files."""
    correction_count: int = 0
    """The reviewed scans, with their corrections. A model that has learned from them is not changed."""
    kept_correction_count: int = 0
    """The scans that are old enough, but that a reader accepted or edited. `include_corrections` deletes them."""


@dataclass
class _FileChanges:
    deleted_paths: list[Path] = field(default_factory=list)
    kept_paths: set[Path] = field(default_factory=set)


def purge_site(
    site: Site, patient_id: str | None, older_than_days: float | None, *, include_corrections: bool = False
) -> PurgeResult:
    """Delete the jobs that meet both criteria, with all their files. After an interruption, the same call resumes.

    Readers' accepted or edited corrections cannot be recomputed, so they are deleted only with `patient_id` or
    `include_corrections`.

    Raises:
        InputError: Neither criterion is given, or one is invalid.
        SiteError: An adaptation is running.
    """
    if patient_id is None and older_than_days is None:
        raise InputError("Nothing is selected. Give --patient-id, --older-than, or both.")
    if patient_id is not None and not patient_id.strip():
        raise InputError(f"patient_id must not be blank, got {patient_id!r}.")
    if older_than_days is not None and not older_than_days >= 0:
        raise InputError(f"older_than_days must be 0 or more, got {older_than_days!r}.")
    patient_id = patient_id and patient_id.strip()
    cutoff_time = time.time() - older_than_days * SECONDS_PER_DAY if older_than_days is not None else float("inf")
    with site.acquire_lock("adapting"), open_job_store(site) as store, acquire_job_lock(site.root):
        job_ids = _select_job_ids(store, patient_id, cutoff_time)
        series_rows = store.execute(
            "SELECT series_key FROM series WHERE (?1 IS NULL OR patient_id = ?1) AND received_at < ?2",
            patient_id,
            cutoff_time,
        )
        changes = _purge_output_directories(store, job_ids, patient_id if older_than_days is None else None)
        scan_rows = store.execute("SELECT scan_digest FROM jobs WHERE patient_id = ?", patient_id)
        scan_digests = {scan_digest for (scan_digest,) in scan_rows}
        corrections = CorrectionStore(site.root)
        kept_correction_count = 0
        if patient_id or include_corrections:
            correction_count = purge_corrections(corrections, patient_id, cutoff_time, scan_digests)
        else:
            correction_count = delete_expired_corrections(corrections, cutoff_time)
            kept_revisions = corrections.list_latest_revisions().values()
            kept_correction_count = sum(revision.created_at.timestamp() < cutoff_time for revision in kept_revisions)
        # The cache and the checkpoints do not record whose scans they hold. `adapt` recreates them.
        for directory_name in ("cache", "work"):
            remove_directory(site.root / directory_name)
        _delete_jobs_and_series(store, job_ids, [series_key for (series_key,) in series_rows])
        # Rewrite the file and empty its journal, both of which can hold earlier versions of a page.
        store.execute("VACUUM")
        if store.query_value("PRAGMA wal_checkpoint(TRUNCATE)"):
            raise OSError("The job store's journal is in use, and may still show the patient. Repeat the command.")
        unidentified_job_count = store.query_value(
            "SELECT count(*) FROM jobs WHERE coalesce(patient_id, '') = '' AND record IS NOT NULL"
        )
    emit_event("purged", jobs=len(job_ids))
    return PurgeResult(
        job_count=len(job_ids),
        series_count=len(series_rows),
        deleted_files=tuple(escape_file_name(str(path)) for path in changes.deleted_paths),
        kept_files=tuple(escape_file_name(str(path)) for path in sorted(changes.kept_paths)),
        unidentified_job_count=unidentified_job_count,
        correction_count=correction_count,
        kept_correction_count=kept_correction_count,
    )


def _select_job_ids(store: JobStore, patient_id: str | None, cutoff_time: float) -> set[int]:
    """Include the error messages about the jobs' inbox directories, since they quote paths."""
    rows = store.execute(
        "WITH selected AS (SELECT id, group_key FROM jobs WHERE (?1 IS NULL OR patient_id = ?1) AND created_at < ?2)"
        " SELECT id FROM selected UNION SELECT id FROM jobs WHERE group_key IN (SELECT group_key FROM selected)"
        " AND instance_count = 0 AND record IS NULL",
        patient_id,
        cutoff_time,
    )
    return {job_id for (job_id,) in rows}


def _delete_jobs_and_series(store: JobStore, job_ids: set[int], series_keys: list[str]) -> None:
    """Files go before their rows, so that a repeated command finds whatever an interrupted one left."""
    directories = [get_data_directory(store, "spool", series_key) for series_key in series_keys]
    for job_id in job_ids:
        directories += [get_data_directory(store, "results", job_id), get_data_directory(store, "samples", job_id)]
    with store.open_transaction():
        for directory in directories:
            remove_directory(directory)
        for series_key in series_keys:
            store.execute(
                "INSERT OR REPLACE INTO purged_series SELECT uid_key, count(*) FROM series"
                " JOIN instances USING (series_key) WHERE series_key = ? GROUP BY uid_key",
                series_key,
            )
            store.execute("DELETE FROM series WHERE series_key = ?", series_key)
        for job_id in job_ids:
            store.execute("DELETE FROM jobs WHERE id = ?", job_id)
        store.set_property("report_outdated", "yes")


def _purge_output_directories(store: JobStore, job_ids: set[int], patient_id: str | None) -> _FileChanges:
    """Delete the jobs' unedited outputs, also under earlier/, and remove them from the reports."""
    # For each directory and file name, whether each version of the contents is purged.
    versions: dict[Path, dict[str, dict[str, bool]]] = defaultdict(lambda: defaultdict(dict))
    for directory, file_name, sha256, job_id in store.execute(
        "SELECT directory, file_name, sha256, job_id FROM outputs WHERE sha256 IS NOT NULL"
    ):
        versions[Path(os.fsdecode(directory))][file_name][sha256] = job_id in job_ids
    changes = _FileChanges()
    for directory, versions_by_name in versions.items():
        purged_names = {name for name, is_purged in versions_by_name.items() if any(is_purged.values())}
        if not purged_names:
            continue
        for subdirectory in (directory, directory / "earlier", *directory.glob("earlier/*/")):
            retained_names = set()
            for path in sorted(subdirectory.glob("*")):
                # `move_to_backup` adds a prefix.
                name = path.name.partition("-")[2] if subdirectory == directory / "earlier" else path.name
                if name in purged_names and path.is_file():
                    is_purged = versions_by_name[name].get(compute_file_sha256(path))
                    if is_purged:
                        path.unlink()
                        changes.deleted_paths.append(path)
                    elif is_purged is None:
                        changes.kept_paths.add(path)
                    else:
                        retained_names.add(name)
            _rewrite_report(subdirectory, purged_names - retained_names, patient_id)
        changes.kept_paths.update(directory.glob("earlier/*-cases.csv"), directory.glob(f"earlier/*-{REPORT_FILENAME}"))
    return changes


def _rewrite_report(directory: Path, file_names: set[str], patient_id: str | None) -> None:
    """Error messages are dropped too, since they quote paths."""
    with suppress(InputError):  # The directory has no report.
        report = read_report(directory)
        cases = tuple(
            case
            for case in report.cases
            if case.file_name not in file_names and not (case.identity and case.identity.patient_id == patient_id)
        )
        scores = report.scores if cases == report.cases else None
        write_report(report.model_copy(update={"cases": cases, "problems": (), "scores": scores}), directory)
