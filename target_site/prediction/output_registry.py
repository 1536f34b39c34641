"""The registry of a site's segmentation files, which distinguishes its unmodified outputs from other files."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from shared.datasets.scan_identity import ScanIdentity
from shared.errors import SiteError
from shared.io.file_names import escape_file_name
from shared.storage.atomic import write_atomically
from shared.storage.digests import compute_cache_key, compute_file_sha256
from shared.storage.schemas import StrictSchema, parse_json
from target_site.jobs.files import get_file_state
from target_site.jobs.store import Job, JobStore
from target_site.quality.schema import CaseQuality
from target_site.report.views import CaseViews


class OutputRecord(StrictSchema):
    """The inputs and the quality scores of one segmentation file."""

    model_digest: Annotated[str, Field(alias="model")]
    scan_digest: Annotated[str, Field(alias="scan")]
    model_number: int
    quality: CaseQuality


def parse_output_record(job: Job) -> OutputRecord:
    """Return the record of a job that has a result."""
    return parse_json((job.record or "").encode(), OutputRecord, SiteError, f"The record of job {job.id}")


@dataclass(frozen=True)
class OutputRegistry:
    """Links each file that the site writes to its job, by directory, name and contents.

    The directory matters: two patients' results can have one name and, if both are empty, the same contents.
    """

    store: JobStore

    def find_job(self, output_path: Path) -> Job | None:
        """Return the job whose result the file is, or None if this site did not write it or it has been edited.

        A file is hashed only if it has changed since it was last seen. A copy in another directory is recognized if
        its name and contents belong to one scan only.
        """
        if not output_path.is_file():
            return None
        location = get_location(output_path)
        file_key = _compute_file_key(output_path)
        query = "SELECT job_id FROM outputs WHERE directory = ? AND file_name = ?"
        job_id = self.store.query_value(f"{query} AND file_key = ?", *location, file_key)
        if job_id is None:
            sha256 = compute_file_sha256(output_path)
            content_key = compute_cache_key(output_path.name, sha256)
            job_id = self.store.query_value(f"{query} AND content_key = ?", *location, content_key)
            if (job_id := job_id or self._find_only_job_id(content_key)) is None:
                return None
            self._save_output(output_path, sha256, file_key, job_id)
        return self.store.find_job("id = ? AND record IS NOT NULL", job_id)

    def find_views(self, job_id: int) -> CaseViews | None:
        """Return a job's slice views, or None if retention has deleted them."""
        contents = self.store.query_value("SELECT contents FROM views WHERE job_id = ?", job_id)
        return parse_json(contents, CaseViews, SiteError, f"The views of job {job_id}") if contents else None

    def add_prediction(self, record: OutputRecord, views: CaseViews, identity: ScanIdentity | None) -> int:
        """Record a finished job of `predict`, and return its ID."""
        with self.store.open_transaction():
            job_id = self.store.add_job("predict", "done")
            self.store.set_identity(job_id, identity)
            self.save_record(job_id, record, views)
        return job_id

    def save_record(self, job_id: int, record: OutputRecord, views: CaseViews) -> None:
        """Store or replace the description of a job's result."""
        self.store.update_job(
            job_id,
            record=record.model_dump_json(),
            scan_digest=record.scan_digest,
            model_number=record.model_number,
            quality_score=record.quality.score,
        )
        self.store.execute("INSERT OR REPLACE INTO views VALUES (?, ?)", job_id, views.to_bytes())

    def write_output(self, output_path: Path, contents: bytes, job_id: int) -> None:
        """Register the file and then write it, so that an interruption leaves no unregistered output."""
        sha256 = hashlib.sha256(contents).hexdigest()
        self._save_output(output_path, sha256, None, job_id)
        write_atomically(output_path, contents, confidential=True)
        self._save_output(output_path, sha256, _compute_file_key(output_path), job_id)

    def _find_only_job_id(self, content_key: str) -> int | None:
        jobs = self.store.list_jobs("id IN (SELECT job_id FROM outputs WHERE content_key = ?) ORDER BY id", content_key)
        return jobs[-1].id if len({job.scan_digest for job in jobs}) == 1 else None

    def _save_output(self, output_path: Path, sha256: str, file_key: str | None, job_id: int) -> None:
        self.store.execute(
            "INSERT OR REPLACE INTO outputs VALUES (?, ?, ?, ?, ?, ?)",
            *get_location(output_path),
            compute_cache_key(output_path.name, sha256),
            sha256,
            file_key,
            job_id,
        )


def get_location(output_path: Path) -> tuple[bytes, str]:
    """Return the directory and the file name by which the registry identifies `output_path`."""
    return os.fsencode(output_path.parent.resolve()), escape_file_name(output_path.name)


def _compute_file_key(path: Path) -> str:
    return compute_cache_key(get_file_state(path.stat()))
