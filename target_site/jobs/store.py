"""The jobs of a site, and their states."""

import sqlite3
import time
from dataclasses import dataclass
from typing import Literal

from shared.datasets.scan_identity import ScanIdentity
from target_site.jobs.database import Database

JobState = Literal["queued", "done", "held", "failed"]
JobOrigin = Literal["inbox", "network", "predict", "migrated"]


@dataclass(frozen=True)
class Job:
    """One scan and its outcome: a row of the table `jobs`. Times are seconds since the epoch.

    Attributes:
        id: A number that is never reused. It stands for the scan in events and metrics.
        origin: How the scan first arrived. A migrated job was finished by version 0.1.0.
        state: A held job was not segmented, or its result was discarded, because the scan is unsuitable.
        reason: Why it is held or failed. It may name an input file.
        patient_key: A digest of the patient's ID and name.
        input_key: A digest that identifies the scan: its patient and UIDs, or its path and contents.
        series_key: A digest of the patient and the UIDs of a DICOM series.
        group_key: A digest of the inbox entry that `name` derives from.
        name: The stem of its file in the outbox. None if it has no file there.
        attempt_count: How often segmentation has started without finishing.
        is_adaptable: Whether the scan may be used for adaptation.
        identity: A `ScanIdentity` as JSON.
        record: An `OutputRecord` as JSON.
    """

    id: int
    origin: JobOrigin
    state: JobState
    created_at: float
    finished_at: float | None
    reason: str | None
    model_number: int | None
    quality_score: float | None
    manufacturer: str
    scanner_model: str
    patient_id: str | None
    patient_key: str | None
    input_key: str | None
    series_key: str | None
    group_key: str | None
    name: str | None
    scan_digest: str | None
    instance_count: int
    attempt_count: int
    is_adaptable: bool
    identity: str | None
    record: str | None

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> "Job":
        """Convert a row that has every column of `jobs`."""
        return cls(**dict(row))

    def parse_identity(self) -> ScanIdentity | None:
        """Return the patient, study and scanner of a DICOM scan, and None for any other."""
        return ScanIdentity.from_json(self.identity) if self.identity else None


class JobStore(Database):
    """The database, with access to its jobs. Conditions and column names come from code, never from input."""

    def add_job(self, origin: JobOrigin, state: JobState, **columns: object) -> int:
        """Insert a job, and return its ID."""
        now = time.time()
        finished_at = None if state == "queued" else now
        columns = {"origin": origin, "state": state, "created_at": now, "finished_at": finished_at} | columns
        statement = f"INSERT INTO jobs ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        with self.open_transaction():
            self.execute(statement, *columns.values())
            return self.query_value("SELECT last_insert_rowid()")

    def update_job(self, job_id: int, **columns: object) -> None:
        """Set the given columns of a job."""
        assignments = ", ".join(f"{column} = ?" for column in columns)
        self.execute(f"UPDATE jobs SET {assignments} WHERE id = ?", *columns.values(), job_id)

    def set_identity(self, job_id: int, identity: ScanIdentity | None) -> None:
        """Record the patient, study and scanner of a job's scan, if it has any."""
        if identity is not None:
            self.update_job(
                job_id,
                identity=identity.model_dump_json(),
                patient_id=identity.patient_id.strip(),
                manufacturer=identity.manufacturer,
                scanner_model=identity.scanner_model,
            )

    def list_jobs(self, condition: str = "TRUE", *parameters: object) -> list[Job]:
        """Return the jobs that meet an SQL condition, which may end with ORDER BY and LIMIT."""
        return list(map(Job.from_row, self.execute(f"SELECT * FROM jobs WHERE {condition}", *parameters)))

    def find_next_job(self) -> Job | None:
        """Return the oldest queued job, except for one whose series is receiving instances again."""
        return self.find_job(
            "state = 'queued' AND NOT EXISTS (SELECT 1 FROM series WHERE series_key = jobs.series_key AND +is_pending)"
            " ORDER BY attempt_count, id"
        )

    def find_job(self, condition: str, *parameters: object) -> Job | None:
        """Return the first job that meets an SQL condition, or None."""
        return next(iter(self.list_jobs(f"{condition} LIMIT 1", *parameters)), None)
