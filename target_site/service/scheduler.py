"""Give each complete scan exactly one job and one result name, however often and by whichever route it arrives."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shared.datasets.scan_identity import read_scan_identity
from shared.errors import InputError
from shared.io.dicom.authorship import is_segbridge_output
from shared.io.dicom.label_objects import is_label_object
from shared.io.file_names import escape_file_name
from shared.runtime.events import emit_event
from shared.storage.digests import compute_cache_key
from target_site.jobs.inputs import list_case_files, load_input, save_input
from target_site.jobs.instance_identity import InstanceIdentity, read_header, read_instance_identity
from target_site.jobs.spool import Spool
from target_site.jobs.store import Job, JobOrigin, JobStore
from target_site.service.discovery import DiscoveredScan, Discovery, ScanFinder
from target_site.service.failures import describe_job_error, is_storage_error
from target_site.service.inbox import Inbox, InputFileGroup
from target_site.service.outcomes import JobOutcomes
from target_site.service.returned_labels import ReturnedLabelImporter

_MAX_NAME_BYTES = 200
"""Leaves room in a 255-byte file name for a job ID, a suffix and the prefix of a backup."""


@dataclass
class JobScheduler:
    """Creates the jobs of settled inbox groups and spooled series. Repeating any step after a crash is harmless."""

    store: JobStore
    spool: Spool
    inbox: Inbox | None
    finder: ScanFinder
    outcomes: JobOutcomes
    label_importer: ReturnedLabelImporter
    settle_seconds: float
    poll_stop_event: Callable[[], None]

    def queue_complete_scans(self, model_number: int) -> None:
        """Poll the inbox and the spool. A group that had problems is examined again under another `model_number`."""
        if inbox := self.inbox:
            for group in self._list_settled_groups(inbox, model_number):
                self.poll_stop_event()
                self._process_group(inbox, group, model_number)
        for series_key, received_at in self.spool.list_settled_series().items():
            self.poll_stop_event()
            if self.spool.is_settled(series_key) and self._process_series(series_key):
                self.spool.mark_processed(series_key, received_at)

    def _list_settled_groups(self, inbox: Inbox, model_number: int) -> list[InputFileGroup]:
        groups = inbox.list_pending_groups()
        poll_time = time.monotonic()
        series_keys_by_group = []
        for group in groups:
            self.poll_stop_event()
            if self.store.execute(
                "SELECT 1 FROM file_groups WHERE group_key = ?1 AND signature = ?2"
                " AND coalesce(failed_model_number, ?3) = ?3",
                group.key,
                group.signature,
                model_number,
            ):
                inbox.mark_processed(group)
                continue
            series_keys = {identity.series_key for identity in inbox.read_identities(group).values()}
            for series_key in series_keys:
                self.spool.record_arrival(series_key, group.changed_at)
            series_keys_by_group.append((group, series_keys))
        return [
            group
            for group, series_keys in series_keys_by_group
            if poll_time - group.changed_at >= self.settle_seconds and all(map(self.spool.is_settled, series_keys))
        ]

    def _process_group(self, inbox: Inbox, group: InputFileGroup, model_number: int) -> None:
        identities = inbox.read_identities(group)
        discovery = Discovery()
        with _collect_errors(discovery.problems):
            discovery = self.finder.find_group_scans(inbox.directory, group, identities)
        if not inbox.is_unchanged(group):
            return
        patients = {identity.patient_key: identity for identity in identities.values()}
        was_finished = self.store.get_property(f"{inbox.compute_released_signature(group)}.done") is not None
        for scan in discovery.scans:
            with _collect_errors([]):
                self._adopt_migrated_job(scan, group, was_finished=was_finished)
        self._withdraw_outdated_results(group, discovery, set(patients))
        for scan in discovery.scans:
            with _collect_errors(discovery.problems):
                self._register_scan(scan, group)
        only_patient = next(iter(patients.values())) if len(patients) == 1 else None
        self._record_messages(discovery, "inbox", group.key, escape_file_name(group.name), only_patient)
        failed_model_number = model_number if discovery.problems else None
        self.store.execute(
            "INSERT OR REPLACE INTO file_groups VALUES (?, ?, ?)", group.key, group.signature, failed_model_number
        )
        inbox.mark_processed(group)

    def _process_series(self, series_key: str) -> bool:
        """Return False for label objects that must wait for the result of their scan."""
        discovery = Discovery()
        identity = None
        with _collect_errors(discovery.problems):
            paths = self.spool.list_files(series_key)
            identity = read_instance_identity(paths[0])
            header = read_header(paths[0])
            if identity and is_label_object(header):
                try:
                    if not self.label_importer.import_series(paths, identity):
                        return False
                except InputError as error:
                    discovery.skipped.append(f"it is a segmentation, and was not stored as a correction: {error}")
            elif is_segbridge_output(header):
                return True
            else:
                discovery = self.finder.find_spooled_scans(series_key)
        for scan in discovery.scans:
            with _collect_errors(discovery.problems):
                self._register_scan(scan, None)
        self._record_messages(discovery, "network", series_key, "", identity)
        return True

    def _adopt_migrated_job(self, scan: DiscoveredScan, group: InputFileGroup, *, was_finished: bool) -> None:
        """Link a scan that version 0.1.0 had finished to its migrated result, which keeps its name."""
        store = self.store
        if store.get_property("has_migrated_results") is None and not was_finished:
            return
        if store.find_job("input_key = ?", scan.input_key):
            return
        scan_digest = scan.job_input.case.compute_digest()
        candidates = store.list_jobs("scan_digest = ? AND origin = 'migrated' AND +input_key IS NULL", scan_digest)
        job = next((job for job in candidates if job.name and (was_finished or job.name == scan.name)), None)
        if job is None and not was_finished:
            return
        with store.open_transaction():
            if job is None:  # Its result was edited or removed.
                job_id = store.add_job("migrated", "done", scan_digest=scan_digest)
                store.update_job(job_id, name=self._allocate_name(job_id, scan.name))
            else:
                job_id = job.id
            store.update_job(job_id, input_key=scan.input_key, group_key=group.key, is_adaptable=True)
            self._save_scan(job_id, scan)

    def _withdraw_outdated_results(self, group: InputFileGroup, discovery: Discovery, patient_keys: set[str]) -> None:
        """Remove from the outbox each result whose name now describes another patient or scan."""
        if not group.name:
            return
        input_keys = {scan.input_key for scan in discovery.scans}
        names = {escape_file_name(group.name), *(scan.name for scan in discovery.scans)}
        for job in self.store.list_jobs("group_key = ? AND +name IS NOT NULL", group.key):
            if job.input_key in input_keys or job.patient_key in patient_keys:
                continue
            job_input = load_input(self.store, job.id)
            paths = list_case_files(job_input.case) if job_input else []
            if job.patient_key or job.name in names or any(str(path) in group.files for path in paths):
                self.outcomes.withdraw_result(job)
                if job.patient_key and job_input and job_input.is_unchanged():  # It has also arrived elsewhere.
                    self.outcomes.requeue_job(job, name=self._allocate_name(job.id, ""), group_key=None)
                else:
                    self.store.update_job(job.id, name=None)

    def _register_scan(self, scan: DiscoveredScan, group: InputFileGroup | None) -> None:
        store = self.store
        group_key = group.key if group else None
        if (job := store.find_job("input_key = ?", scan.input_key)) is None:
            with store.open_transaction():
                origin: JobOrigin = "inbox" if group else "network"
                job_id = store.add_job(origin, "queued", input_key=scan.input_key, group_key=group_key)
                store.update_job(job_id, name=self._allocate_name(job_id, scan.name))
                self._save_scan(job_id, scan)
            return
        instance_count = len(list_case_files(scan.job_input.case))
        has_late_instances = instance_count > job.instance_count
        if job.name is None or has_late_instances or self._has_changed(job, scan, group_key):
            self.outcomes.withdraw_result(job)
            with store.open_transaction():
                if job.name is None:
                    store.update_job(job.id, name=self._allocate_name(job.id, scan.name), group_key=group_key)
                self.outcomes.requeue_job(job)
                self._save_scan(job.id, scan)
            if has_late_instances and job.state == "done":
                late_count = instance_count - job.instance_count
                emit_event("late-instances", logging.WARNING, job=job.id, instances=late_count)
        elif instance_count == job.instance_count:
            save_input(store, job.id, scan.job_input)

    def _has_changed(self, job: Job, scan: DiscoveredScan, group_key: str | None) -> bool:
        """Return whether a known scan needs another attempt, or has other voxels under the same path and UIDs."""
        stored_input = load_input(self.store, job.id)
        if stored_input and stored_input.files_key == scan.job_input.files_key:
            return job.state == "failed" and group_key is not None and not scan.identity
        if job.state in ("queued", "failed"):
            return True
        case = scan.job_input.case
        is_same_location = bool(scan.identity and group_key) and group_key == job.group_key
        is_same_size = len(list_case_files(case)) == job.instance_count
        return is_same_location and is_same_size and case.compute_digest() != job.scan_digest

    def _save_scan(self, job_id: int, scan: DiscoveredScan) -> None:
        case = scan.job_input.case
        save_input(self.store, job_id, scan.job_input)
        self.store.update_job(job_id, instance_count=len(list_case_files(case)))
        if scan.identity:
            self.store.update_job(job_id, patient_key=scan.identity.patient_key, series_key=scan.identity.series_key)
            self.store.set_identity(job_id, read_scan_identity(case))

    def _record_messages(
        self, discovery: Discovery, origin: JobOrigin, group_key: str, name: str, identity: InstanceIdentity | None
    ) -> None:
        """Keep one job for the files that belong to no scan: failed if any is unreadable, and otherwise held."""
        input_key = compute_cache_key(group_key, "messages")
        reason = escape_file_name("\n".join([*discovery.problems, *discovery.skipped]))
        if previous_job := self.store.find_job("input_key = ?", input_key):
            if previous_job.reason == reason and bool(previous_job.name) == bool(discovery.problems):
                return
            self.outcomes.delete_job(previous_job)
        if not reason:
            return
        with self.store.open_transaction():
            patient_id = identity.patient_id if identity else None
            job_id = self.store.add_job(
                origin, "queued", input_key=input_key, group_key=group_key, patient_id=patient_id
            )
            if discovery.problems:
                self.store.update_job(job_id, name=self._allocate_name(job_id, name))
            self.outcomes.reject_job(job_id, "failed" if discovery.problems else "held", reason)

    def _allocate_name(self, job_id: int, preferred_name: str) -> str:
        """Return a name that no other job has. Without a preference, it consists of nothing that a peer sent."""
        name = preferred_name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or f"job-{job_id}"
        while self.store.find_job("name = ? AND id != ?", name, job_id):
            name = f"{name}_job-{job_id}"
        return name


@contextmanager
def _collect_errors(problems: list[str]) -> Iterator[None]:
    """Turn any error into a problem of the current files, unless the site's storage has failed."""
    try:
        yield
    except Exception as error:
        if is_storage_error(error):
            raise
        problems.append(describe_job_error(error))
