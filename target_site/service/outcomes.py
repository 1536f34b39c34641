"""The state transitions of a job, each together with its deliveries."""

import logging
import time
from dataclasses import dataclass
from typing import Literal

from shared.runtime.events import emit_event
from target_site.jobs.deliveries import OUTBOX_DESTINATION, write_result_file
from target_site.jobs.files import get_data_directory, remove_directory
from target_site.jobs.store import Job, JobStore
from target_site.service.destinations.outbox import ERROR_FILE_NAME, Outbox


@dataclass
class JobOutcomes:
    """Changes job states.

    Attributes:
        change_count: Increases with each transition, so that an idle service can skip work that depends on the jobs.
    """

    store: JobStore
    outbox: Outbox | None
    change_count: int = 0

    def reject_job(self, job_id: int, state: Literal["held", "failed"], reason: str, **columns: object) -> None:
        """Finish a job without a result. If it has a name, the outbox gets the reason as NAME.error.txt."""
        outbox = self.outbox if self.store.find_job("id = ? AND name IS NOT NULL", job_id) else None
        with self.store.open_transaction():
            if outbox:
                write_result_file(self.store, job_id, ERROR_FILE_NAME, f"{reason}\n".encode(errors="replace"))
                outbox.queue.add_delivery(job_id, ERROR_FILE_NAME)
            self.finish_job(job_id, state=state, reason=reason, is_adaptable=False, **columns)
        summary = f"the job is {state}; the report and `segbridge target status` give the reason"
        if state == "held":
            emit_event("scan-held", logging.WARNING, job=job_id, reason=summary)
        else:
            emit_event("scan-refused", logging.WARNING, job=job_id, name=f"job-{job_id}", reason=summary)

    def finish_job(self, job_id: int, **columns: object) -> None:
        """Record the end of a job. `columns` must include its new state."""
        self.store.update_job(job_id, finished_at=time.time(), attempt_count=0, **columns)
        self.change_count += 1
        if self.outbox:
            self.outbox.mark_report_outdated()

    def requeue_job(self, job: Job, **columns: object) -> None:
        """Queue a job again, after `withdraw_result`. Its DICOM result stays if an archive may have received it."""
        with self.store.open_transaction():
            if not self.store.execute("SELECT 1 FROM deliveries WHERE job_id = ? AND attempt_count > 0", job.id):
                self.store.execute("DELETE FROM deliveries WHERE job_id = ?", job.id)
            self.store.update_job(job.id, state="queued", reason=None, finished_at=None, is_adaptable=False, **columns)
        self.change_count += 1

    def withdraw_result(self, job: Job) -> None:
        """Take a job's file out of the outbox and its queue."""
        if self.outbox and job.name:
            self.outbox.withdraw_files(job.name)
        self.store.execute("DELETE FROM deliveries WHERE job_id = ? AND destination = ?", job.id, OUTBOX_DESTINATION)

    def delete_job(self, job: Job) -> None:
        """Delete a job that has no scan, with its error file."""
        self.withdraw_result(job)
        remove_directory(get_data_directory(self.store, "results", job.id))
        self.store.execute("DELETE FROM jobs WHERE id = ?", job.id)
