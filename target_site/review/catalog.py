"""The cases that a review server offers: the site's results, and imports that await a reader."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from protocol.site.directory import Site
from shared.datasets.scan_identity import ScanIdentity
from shared.errors import InputError, SegbridgeError
from shared.io.file_names import escape_file_name
from shared.io.writers.registry import list_output_suffixes
from shared.storage.digests import compute_cache_key
from target_site.corrections.schema import Revision
from target_site.corrections.store import CorrectionStore
from target_site.jobs.files import FileState, get_data_directory, get_file_state
from target_site.jobs.store import Job, JobStore
from target_site.prediction.measurement_reports import is_measurement_report
from target_site.prediction.output_registry import OutputRegistry, parse_output_record
from target_site.prediction.report_builder import get_case_name
from target_site.quality.schema import CaseQuality
from target_site.report.writer import REPORT_FILENAME, read_report

_MAX_FAILED_JOB_COUNT = 200
_MEASUREMENTS_FILENAME = "measurements.dcm"


class NotFoundError(SegbridgeError):
    """A request for a case, layer or slice that the server does not offer."""


@dataclass(frozen=True)
class ReviewEntry:
    """One case of the list.

    Attributes:
        id: The job's ID, or the scan's digest for an import that has no listed result. It is never a path.
        result_key: Changes whenever the case's model output does.
        result_path: The segmentation file. It and `job_id` are None for an import that has no listed result.
    """

    id: str
    name: str
    scan_digest: str
    model_number: int
    quality: CaseQuality | None
    identity: ScanIdentity | None
    result_key: str
    result_path: Path | None = None
    job_id: int | None = None


class Catalog:
    """Lists the results in `output_directory` or, if that is None, all results of the service."""

    def __init__(self, site: Site, jobs: JobStore, corrections: CorrectionStore, output_directory: Path | None) -> None:
        self._site = site
        self._jobs = jobs
        self._corrections = corrections
        self._output_directory = output_directory
        self._entries: dict[str, ReviewEntry] = {}
        self._foreign_file_names: list[str] = []

    def list_entries(self) -> list[tuple[ReviewEntry, Revision | None]]:
        """Return each case and its latest revision: imports first, then cases that need review, worst first."""
        results = self._list_directory(self._output_directory) if self._output_directory else self._iterate_service()
        entries = [_create_result_entry(*result) for result in results]
        revisions = self._corrections.list_latest_revisions()
        listed_digests = {entry.scan_digest for entry in entries}
        entries += [
            self._create_import_entry(revision)
            for scan_digest, revision in revisions.items()
            if scan_digest not in listed_digests and self._is_open_import(revision)
        ]
        self._entries = {entry.id: entry for entry in entries}
        return sorted(((entry, revisions.get(entry.scan_digest)) for entry in entries), key=_get_sort_key)

    def get_entry(self, case_id: str) -> ReviewEntry:
        """Return the current state of a listed case. Raises NotFoundError for any other, and after a purge."""
        if case_id not in self._entries:
            self.list_entries()
        entry = self._entries.get(case_id)
        if entry and entry.result_path:
            if job := self._find_job(entry, entry.result_path):
                return _create_result_entry(job, entry.name, entry.result_path)
        elif entry and self._corrections.get_latest_revision(entry.scan_digest):
            return entry
        raise NotFoundError("This case is not among the results. It may have been replaced or purged: reload the page.")

    def list_problems(self) -> list[str]:
        """Return the scans that have no result and the files that are not listed, each with the reason."""
        if self._output_directory is None:
            condition = "state IN ('held', 'failed') ORDER BY finished_at DESC LIMIT ?"
            jobs = self._jobs.list_jobs(condition, _MAX_FAILED_JOB_COUNT)
            return [f"{_get_job_name(job)}, {job.state}: {job.reason}" for job in jobs]
        problems = [f"{name} was made or edited elsewhere." for name in self._foreign_file_names]
        with suppress(InputError, FileNotFoundError):  # The report only adds the failed scans.
            report_state = get_file_state((self._output_directory / REPORT_FILENAME).stat())
            problems += _read_report_problems(self._output_directory, report_state)
        return problems

    def _find_job(self, entry: ReviewEntry, result_path: Path) -> Job | None:
        if self._output_directory is None:
            return self._jobs.find_job("id = ? AND state = 'done'", entry.job_id)
        job = OutputRegistry(self._jobs).find_job(result_path)
        return job if job and job.id == entry.job_id else None

    def _list_directory(self, directory: Path) -> list[tuple[Job, str, Path]]:
        registry = OutputRegistry(self._jobs)
        jobs_by_path = {path: registry.find_job(path) for path in _list_segmentation_files(directory)}
        self._foreign_file_names = [escape_file_name(path.name) for path, job in jobs_by_path.items() if not job]
        return [(job, get_case_name(path), path) for path, job in jobs_by_path.items() if job]

    def _iterate_service(self) -> Iterator[tuple[Job, str, Path]]:
        for job in self._jobs.list_jobs("state = 'done' AND origin != 'predict' AND record IS NOT NULL"):
            paths = _list_segmentation_files(get_data_directory(self._jobs, "results", job.id))
            if path := next((path for path in paths if path.name != _MEASUREMENTS_FILENAME), None):
                yield job, _get_job_name(job), path

    def _is_open_import(self, revision: Revision) -> bool:
        """An import stays listed while it is a draft, and after its decision for as long as the server runs."""
        if revision.status == "pending" or revision.scan_digest in self._entries:
            return True
        history = self._corrections.list_revisions(revision.scan_digest) if revision.status == "edited" else []
        return next((earlier.status for earlier in reversed(history) if earlier.status != "edited"), "") == "pending"

    def _create_import_entry(self, revision: Revision) -> ReviewEntry:
        prediction = revision.prediction
        return ReviewEntry(
            id=revision.scan_digest,
            name=revision.case_name,
            scan_digest=revision.scan_digest,
            model_number=prediction.model_number if prediction else self._site.models.get_model(None).number,
            quality=prediction.quality if prediction else None,
            identity=self._corrections.read_identity(revision.scan_digest),
            result_key=compute_cache_key(revision.scan_digest, prediction and prediction.mask_digest),
        )


@lru_cache(maxsize=1)
def _read_report_problems(directory: Path, _cache_key: FileState) -> tuple[str, ...]:
    """Each tab polls for these, and a report has up to tens of megabytes."""
    return read_report(directory).problems


def _list_segmentation_files(directory: Path) -> list[Path]:
    suffixes = list_output_suffixes()
    paths = sorted(directory.glob("*"), key=lambda path: path.name)
    return [path for path in paths if path.name.endswith(suffixes) and not is_measurement_report(path)]


def _get_job_name(job: Job) -> str:
    return job.name or f"job-{job.id}"


def _create_result_entry(job: Job, name: str, path: Path) -> ReviewEntry:
    record = parse_output_record(job)
    return ReviewEntry(
        id=str(job.id),
        name=name,
        scan_digest=record.scan_digest,
        model_number=record.model_number,
        quality=record.quality,
        identity=job.parse_identity(),
        result_key=f"{record.scan_digest}-{record.model_digest}",
        result_path=path,
        job_id=job.id,
    )


def _get_sort_key(item: tuple[ReviewEntry, Revision | None]) -> tuple[bool, bool, float]:
    entry, revision = item
    quality = entry.quality
    score = quality and (quality.expected_dice.value if quality.expected_dice else quality.score)
    return not (revision and revision.status == "pending"), not (quality and quality.reasons), score or 0
