"""The service's main loop. All finished work is recorded on disk, so it can be stopped or killed at any time."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event

from protocol.site.certificates import collect_expiry_warnings
from protocol.site.directory import Site
from protocol.site.settings import SeriesRules
from protocol.site.trust import list_trusted_cards
from protocol.transport.address import Address
from shared.config.options import ServiceOptions
from shared.datasets.case import Case, collect_case_errors
from shared.errors import InputError
from shared.io.writers.registry import get_writer
from shared.models.store import StoredModel
from shared.runtime.device import DeviceContext
from shared.runtime.events import emit_event
from shared.storage.digests import compute_cache_key
from target_site.adaptation.registry import get_method
from target_site.corrections.retention import delete_expired_corrections
from target_site.corrections.store import CorrectionStore
from target_site.fetching import fetch_model, list_fetched_models
from target_site.jobs.deliveries import DeliveryQueue, compute_backoff_seconds
from target_site.jobs.files import acquire_job_lock
from target_site.jobs.inputs import load_input
from target_site.jobs.migration import open_job_store
from target_site.jobs.retention import SECONDS_PER_DAY, delete_expired_copies
from target_site.jobs.spool import Spool
from target_site.jobs.store import JobStore
from target_site.service.destinations.outbox import Outbox
from target_site.service.destinations.worker import start_delivery_thread
from target_site.service.dicom_endpoints import create_dicom_destinations, create_dicom_sources
from target_site.service.discovery import ScanFinder
from target_site.service.failures import describe_error_for_event
from target_site.service.heartbeat import start_heartbeat, update_heartbeat
from target_site.service.inbox import Inbox
from target_site.service.model_updates import adapt_pending_release, learn_new_corrections
from target_site.service.monitoring.metrics import start_metrics_server
from target_site.service.outcomes import JobOutcomes
from target_site.service.returned_labels import ReturnedLabelImporter
from target_site.service.scheduler import JobScheduler
from target_site.service.segmentation import JobRunner, find_rejection
from target_site.service.sources.base import InputSource
from target_site.service.state import get_state_directory

_ITERATION_INTERVAL_SECONDS = 1.0
_MAX_BATCH_SECONDS = 10.0
"""How long a backlog is segmented before the other activities get a turn."""
_MAX_RETRY_SECONDS = 8.0
_MAX_DELIVERY_BACKOFF_SECONDS = 30.0
_MAX_RETENTION_INTERVAL_SECONDS = 3600.0


class _StopRequested(BaseException):
    """Raised from the progress callback to unwind long work, which later resumes from its checkpoints."""


def run_service(
    site: Site,
    source_address: str | None,
    inbox_directory: Path | None,
    outbox_directory: Path | None,
    options: ServiceOptions,
    stop_event: Event,
) -> None:
    """Validate the arguments, then run until `stop_event` is set.

    Raises:
        InputError: An argument is invalid, there is no input or no output, or the outbox is inside the inbox.
    """
    if source_address is not None:
        Address.parse(source_address)
    get_method(options.method)
    get_writer(options.format)
    DeviceContext.detect(options.device)
    if inbox_directory and outbox_directory and outbox_directory.resolve().is_relative_to(inbox_directory.resolve()):
        raise InputError(
            f"The outbox must be outside the inbox {inbox_directory}, got {outbox_directory}. "
            "Otherwise results would be read as scans."
        )
    with site.acquire_lock("serving"), open_job_store(site) as store, ExitStack() as stack:
        spool = Spool(store, options.settle_seconds)
        sources = create_dicom_sources(site, options, spool)
        destinations = create_dicom_destinations(site, options)
        if not (inbox_directory or sources):
            raise InputError("The service has no input. Give --inbox, --dicom-listen or --dicomweb.")
        if not (outbox_directory or destinations):
            raise InputError("The service has no output. Give --outbox, --dicom-send or --dicomweb.")
        for directory in filter(None, (inbox_directory, outbox_directory, get_state_directory(site))):
            directory.mkdir(parents=True, exist_ok=True)
        # One fsync for each commit. `predict` does not enable it, since it cannot be shared between machines.
        store.execute("PRAGMA journal_mode = WAL")
        store.execute("UPDATE deliveries SET next_attempt_at = 0 WHERE delivered_at IS NULL AND next_attempt_at > 0")
        queues = [DeliveryQueue(store, destination.name, _MAX_DELIVERY_BACKOFF_SECONDS) for destination in destinations]
        inbox = Inbox(inbox_directory) if inbox_directory else None
        outbox = Outbox(site, store, outbox_directory) if outbox_directory else None
        if outbox:
            outbox.adopt_migrated_results(inbox)
        service = _Service(site, store, spool, source_address, inbox, outbox, sources, queues, options, stop_event)
        stack.enter_context(start_heartbeat(site))
        stack.enter_context(start_metrics_server(site, options.metrics_listen))
        for queue, destination in zip(queues, destinations, strict=True):
            stack.enter_context(start_delivery_thread(queue, destination))
        stack.callback(service.write_final_report)
        for source in sources:
            stack.enter_context(source)
        emit_event("watching", inbox=inbox_directory and str(inbox_directory), source=source_address)
        with suppress(_StopRequested):
            while True:
                has_backlog = service.run_iteration()
                stop_event.wait(0 if has_backlog else _ITERATION_INTERVAL_SECONDS)
    emit_event("stopped")


class _Service:
    def __init__(
        self,
        site: Site,
        store: JobStore,
        spool: Spool,
        source_address: str | None,
        inbox: Inbox | None,
        outbox: Outbox | None,
        sources: Sequence[InputSource],
        dicom_queues: Sequence[DeliveryQueue],
        options: ServiceOptions,
        stop_event: Event,
    ) -> None:
        self._site = site
        self._store = store
        self._spool = spool
        self._source_address = source_address
        self._inbox = inbox
        self._outbox = outbox
        self._sources = sources
        self._options = options
        self._stop_event = stop_event
        self._outcomes = JobOutcomes(store, outbox)
        self._finder = ScanFinder(store, spool, options.channels)
        label_importer = ReturnedLabelImporter(site, store, options.device)
        self._scheduler = JobScheduler(
            store,
            spool,
            inbox,
            self._finder,
            self._outcomes,
            label_importer,
            options.settle_seconds,
            self._poll_stop_event,
        )
        self._job_runner = JobRunner(site, store, self._outcomes, dicom_queues, options)
        self._next_run_times: dict[str, float] = {}
        self._failure_counts = Counter[str]()
        self._discovery_model: StoredModel | None = None
        self._adaptation_inputs: object = None
        self._has_backlog = False

    def run_iteration(self) -> bool:
        """Run each activity that is due, and return whether jobs are waiting. Scans go before an adaptation."""
        self._poll_stop_event()
        self._has_backlog = False
        self._run_activity("polling", self._poll_sources)
        self._run_locked_activity("writing", self._write_outbox_files)
        self._run_locked_activity("queueing", self._queue_complete_scans)
        self._run_locked_activity("segmenting", self._run_queued_jobs)
        self._run_locked_activity("reporting", self._update_report)
        self._run_locked_activity("retention", self._apply_retention)
        self._run_activity("fetching", self._fetch_release, self._options.poll_seconds)
        if not self._has_backlog:
            self._run_activity("adapting", self._adapt_pending_release, self._options.poll_seconds)
            self._run_activity("finetuning", self._learn_new_corrections, self._options.poll_seconds)
        return self._has_backlog

    def write_final_report(self) -> None:
        """Bring the report up to date when the service stops."""
        self._next_run_times.clear()
        self._run_locked_activity("reporting", lambda: self._update_report(force=True))

    def _run_locked_activity(self, activity: str, function: Callable[[], None]) -> None:
        def call_with_lock() -> None:
            with acquire_job_lock(self._site.root):
                function()

        self._run_activity(activity, call_with_lock)

    def _run_activity(self, activity: str, function: Callable[[], None], retry_seconds: float | None = None) -> None:
        """Call `function` if it is due. Log any error, and retry after `retry_seconds` or an exponential backoff."""
        if time.monotonic() < self._next_run_times.get(activity, 0):
            return
        try:
            function()
        except Exception as error:
            emit_event(f"{activity}-failed", logging.ERROR, reason=describe_error_for_event(error))
            self._failure_counts[activity] += 1
            backoff_seconds = compute_backoff_seconds(self._failure_counts[activity], _MAX_RETRY_SECONDS)
            self._next_run_times[activity] = time.monotonic() + (retry_seconds or backoff_seconds)
        else:
            self._failure_counts[activity] = 0

    def _poll_sources(self) -> None:
        for source in self._sources:
            source.poll()

    def _write_outbox_files(self) -> None:
        if self._outbox and (model := self._site.models.get_active_model()):
            self._outbox.prepare_directory(model)
            self._outbox.write_pending_files()

    def _update_report(self, *, force: bool = False) -> None:
        if self._outbox:
            self._outbox.write_pending_files()
            self._outbox.update_report(force=force)

    def _queue_complete_scans(self) -> None:
        model = self._site.models.get_active_model() or next(reversed(list_fetched_models(self._site)), None)
        if model is None:
            return
        if model != self._discovery_model:
            self._finder.model_channels = model.read_metadata().plan.channels
            self._discovery_model = model
            if self._inbox:
                self._inbox.mark_all_pending()
        self._scheduler.queue_complete_scans(model.number)

    def _run_queued_jobs(self) -> None:
        model = self._site.models.get_active_model()
        rules = self._site.read_settings().series
        if model:
            self._requeue_rejected_jobs(model, rules)
        deadline = time.monotonic() + _MAX_BATCH_SECONDS
        while job := self._store.find_next_job():
            self._poll_stop_event()
            if model is None:
                return
            if time.monotonic() > deadline:
                self._has_backlog = True
                return
            self._job_runner.run_job(job, model, rules)
            update_heartbeat(self._site)
        if not self._failure_counts["queueing"] and not self._failure_counts["writing"]:
            update_heartbeat(self._site)

    def _requeue_rejected_jobs(self, model: StoredModel, rules: SeriesRules) -> None:
        """Give held and failed scans another attempt when the active model or the rules have changed."""
        criteria_key = compute_cache_key(model.number, rules.model_dump_json(exclude_defaults=True))
        if self._store.get_property("criteria_key") == criteria_key:
            return
        for job in self._store.list_jobs("state IN ('held', 'failed') AND name IS NOT NULL"):
            if (job_input := load_input(self._store, job.id)) and job_input.is_unchanged():
                self._outcomes.withdraw_result(job)
                self._outcomes.requeue_job(job)
        self._store.set_property("criteria_key", criteria_key)

    def _apply_retention(self) -> None:
        retention_days = self._site.read_settings().retention.days
        delete_expired_copies(self._site, self._store, self._spool, retention_days)
        delete_expired_corrections(CorrectionStore(self._site.root), time.time() - retention_days * SECONDS_PER_DAY)
        interval_seconds = min(retention_days * SECONDS_PER_DAY, _MAX_RETENTION_INTERVAL_SECONDS)
        self._next_run_times["retention"] = time.monotonic() + interval_seconds

    def _fetch_release(self) -> None:
        if self._source_address is None:
            return
        self._next_run_times["fetching"] = time.monotonic() + self._options.poll_seconds
        site = Site.open(self._site.root)  # Its certificate may have been renewed.
        for warning in collect_expiry_warnings(site, list_trusted_cards(site)):
            emit_event("certificate-expiring", logging.WARNING, reason=warning)
        result = fetch_model(
            site, self._source_address, allow_older=False, progress=self._handle_progress, standby=True
        )
        if result.is_new:
            emit_event("fetched", release=result.terms.sequence_number, model=result.model.number)

    def _adapt_pending_release(self) -> None:
        inputs = (
            sorted(path.name for path in (self._site.root / "models").glob("[0-9]*")),
            self._store.query_value("SELECT max(id) FROM jobs"),
            self._outcomes.change_count,
        )
        if inputs != self._adaptation_inputs:
            adapt_pending_release(self._site, self._store, self._options, self._handle_progress, self._is_accepted)
            self._adaptation_inputs = inputs

    def _learn_new_corrections(self) -> None:
        learn_new_corrections(self._site, self._store, self._options, self._handle_progress)

    def _is_accepted(self, case: Case) -> bool:
        with collect_case_errors(case.name, []):
            return find_rejection(self._store, case, self._site.read_settings().series) is None
        return False

    def _handle_progress(self, stage: str, completed_count: int, total_count: int) -> None:
        self._poll_stop_event()
        update_heartbeat(self._site)

    def _poll_stop_event(self) -> None:
        if self._stop_event.is_set():
            raise _StopRequested
