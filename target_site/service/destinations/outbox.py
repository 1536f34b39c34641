"""The outbox: a directory with one file for each named job, and a report on all of them."""

import time
from pathlib import Path

from protocol.site.directory import Site
from shared.io.writers.registry import list_output_suffixes
from shared.models.store import StoredModel
from shared.storage.atomic import write_atomically
from target_site.corrections.store import CorrectionStore
from target_site.jobs.deliveries import OUTBOX_DESTINATION, Delivery, DeliveryQueue, write_result_file
from target_site.jobs.store import JobStore
from target_site.prediction.output_directory import claim_output_directory
from target_site.prediction.output_registry import OutputRegistry
from target_site.prediction.report_builder import build_report, get_case_name
from target_site.report.backup import move_to_backup
from target_site.report.schema import Report
from target_site.report.writer import REPORT_FILENAME, write_report
from target_site.service.destinations.worker import attempt_next_delivery
from target_site.service.inbox import Inbox
from target_site.service.monitoring.drift import list_drift_warnings

OUTBOX_FILE_STEM = "outbox"
"""The name of the site's copy of an outbox file, which is followed by that file's suffix."""
_ERROR_SUFFIX = ".error.txt"
ERROR_FILE_NAME = OUTBOX_FILE_STEM + _ERROR_SUFFIX

_MARKER_FILENAME = ".segbridge-outbox"
"""Reveals a deletion of the directory, even if a write that was in progress has recreated it."""
_MAX_BACKOFF_SECONDS = 8.0
_REPORT_INTERVAL_SECONDS_PER_CASE = 0.1
"""The report's cost grows with its cases, and so does this interval. Its share of the time therefore stays constant."""
_MAX_REPORTED_PROBLEM_COUNT = 200


class Outbox:
    """Keeps a directory consistent with the job store."""

    def __init__(self, site: Site, store: JobStore, directory: Path) -> None:
        self.queue = DeliveryQueue(store, OUTBOX_DESTINATION, _MAX_BACKOFF_SECONDS)
        self._site = site
        self._store = store
        self._directory = directory.resolve()
        self._registry = OutputRegistry(store)
        self._claimed_model: StoredModel | None = None
        self._is_ready = False
        self._decision_time = 0.0
        self._report_time = time.monotonic()
        self._report_case_count = store.query_value("SELECT count(name) FROM jobs")

    def adopt_migrated_results(self, inbox: Inbox | None) -> None:
        """Give each result of version 0.1.0 its current file name as its job's name. It runs once for a site."""
        store = self._store
        if store.get_property("outbox_migrated") is not None:
            return
        paths = sorted(self._directory.glob("*")) if store.find_job("origin = 'migrated'") else []
        for path in paths:
            name = get_case_name(path)
            job = self._registry.find_job(path)
            if (
                job
                and job.origin == "migrated"
                and not store.find_job("name = ? OR id = ? AND name NOT NULL", name, job.id)
            ):
                file_name = OUTBOX_FILE_STEM + path.name.removeprefix(name)
                write_result_file(store, job.id, file_name, path.read_bytes())
                with store.open_transaction():
                    store.update_job(job.id, name=name, group_key=inbox.compute_group_key(name) if inbox else None)
                    store.set_property("has_migrated_results")
                    self.queue.add_delivery(job.id, file_name, is_delivered=True)
        store.set_property("outbox_migrated")

    def prepare_directory(self, model: StoredModel) -> None:
        """Archive results that `model` cannot share the directory with, and refill it if it was deleted or emptied."""
        if model != self._claimed_model or not self._is_intact():
            self._is_ready = False
            claim_output_directory(self._site, model.read_metadata().plan, self._directory, archive=True)
            if not self._is_intact():
                write_atomically(self._directory / _MARKER_FILENAME, b"", confidential=True)
                self._queue_missing_files(model)
                self._write_report(self._build_report(model))
            self._claimed_model = model
        self._is_ready = True

    def write_pending_files(self) -> None:
        """Write the files that are due, up to the first failure."""
        while self._is_ready and attempt_next_delivery(self.queue, self._write_file):
            pass

    def withdraw_files(self, name: str) -> None:
        """Move the results called `name` to earlier/, and delete the error file of that name."""
        for suffix in set(list_output_suffixes()):
            if (path := self._directory / (name + suffix)).is_file():
                move_to_backup(path)
                self.mark_report_outdated()
        if (path := self._directory / (name + _ERROR_SUFFIX)).is_file():
            path.unlink()
            self.mark_report_outdated()

    def mark_report_outdated(self) -> None:
        """Make `update_report` write the report, also after a restart."""
        if not self._store.get_property("report_outdated"):
            self._store.set_property("report_outdated", "yes")

    def update_report(self, *, force: bool = False) -> None:
        """Write the report if it is outdated and, unless `force` is true, its minimum interval has passed."""
        if (decision_time := CorrectionStore(self._site.root).read_decision_time()) != self._decision_time:
            self._decision_time = decision_time
            self.mark_report_outdated()
        is_due = time.monotonic() - self._report_time >= self._report_case_count * _REPORT_INTERVAL_SECONDS_PER_CASE
        if self._is_ready and self._claimed_model and (force or is_due) and self._store.get_property("report_outdated"):
            report = self._build_report(self._claimed_model)
            if self._is_intact():  # Otherwise a new report would keep `prepare_directory` from refilling.
                self._write_report(report)

    def _is_intact(self) -> bool:
        return all((self._directory / name).exists() for name in (_MARKER_FILENAME, REPORT_FILENAME))

    def _build_report(self, model: StoredModel) -> Report:
        jobs = self._store.list_jobs(
            "state IN ('held', 'failed') ORDER BY finished_at DESC LIMIT ?", _MAX_REPORTED_PROBLEM_COUNT
        )
        problems = [f"job {job.id}{f' ({job.name})' if job.name else ''}, {job.state}: {job.reason}" for job in jobs]
        report = build_report(self._site, model, self._registry, self._directory, problems)
        notices = tuple(warning.message for warning in list_drift_warnings(self._site))
        return report.model_copy(update={"notices": notices})

    def _write_report(self, report: Report) -> None:
        write_report(report, self._directory)
        self._store.set_property("report_outdated", "")
        self._report_time = time.monotonic()
        self._report_case_count = len(report.cases)

    def _queue_missing_files(self, model: StoredModel) -> None:
        """Skip the results of a model with other structures, which the new label tables would misdescribe."""

        def get_labels(stored_model: StoredModel) -> set[tuple[int, str]]:
            return {(structure.value, structure.name) for structure in stored_model.read_metadata().plan.structures}

        labels = get_labels(model)
        model_numbers = {
            None,
            *(other.number for other in self._site.models.list_models() if get_labels(other) <= labels),
        }
        with self._store.open_transaction():
            for delivery_id, file_name, name, model_number in self._store.execute(
                "SELECT deliveries.id, file_name, name, model_number FROM deliveries JOIN jobs ON jobs.id = job_id"
                " WHERE destination = ? AND name IS NOT NULL",
                OUTBOX_DESTINATION,
            ):
                if model_number in model_numbers and not self._get_path(name, file_name).exists():
                    self._store.execute(
                        "UPDATE deliveries SET delivered_at = NULL, attempt_count = 0, next_attempt_at = 0,"
                        " created_at = ? WHERE id = ?",
                        time.time(),
                        delivery_id,
                    )

    def _get_path(self, name: str, stored_file_name: str) -> Path:
        return self._directory / (name + stored_file_name.removeprefix(OUTBOX_FILE_STEM))

    def _write_file(self, delivery: Delivery) -> None:
        name = self._store.query_value("SELECT name FROM jobs WHERE id = ?", delivery.job_id)
        path = self._get_path(name, delivery.path.name)
        contents = delivery.path.read_bytes()
        self.mark_report_outdated()
        self._get_path(name, ERROR_FILE_NAME).unlink(missing_ok=True)
        if path.exists() and path.read_bytes() != contents:
            move_to_backup(path)
        self._registry.write_output(path, contents, delivery.job_id)
