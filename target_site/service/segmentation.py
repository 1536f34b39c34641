"""Run the queued jobs with a model that stays loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from protocol.site.directory import Site
from protocol.site.settings import SeriesRules
from shared.config.options import PredictionOptions, ServiceOptions
from shared.datasets.case import Case
from shared.errors import InputError
from shared.io.dicom.authorship import is_segbridge_output
from shared.io.scan import LabelMap
from shared.io.writers.dicom import DicomObjectWriter
from shared.io.writers.registry import get_writer
from shared.models.provenance import MIN_PLAUSIBLE_SCORE
from shared.models.store import StoredModel
from shared.runtime.device import DeviceContext, translate_out_of_memory_error
from shared.runtime.events import emit_event
from shared.storage.digests import compute_file_sha256
from target_site.corrections.recalibration import SiteCalibration
from target_site.corrections.store import CorrectionStore
from target_site.jobs.deliveries import OUTBOX_DESTINATION, DeliveryQueue, write_result_file
from target_site.jobs.files import get_data_directory
from target_site.jobs.inputs import JobInput, copy_sample, load_input
from target_site.jobs.instance_identity import read_header
from target_site.jobs.spool import record_sent_series
from target_site.jobs.store import Job, JobStore
from target_site.prediction.inference import InferencePipeline
from target_site.prediction.output_formats import encode_measurement_report, encode_output, get_output_suffix
from target_site.prediction.output_registry import OutputRecord, OutputRegistry
from target_site.prediction.pipeline import compute_model_digest
from target_site.quality.schema import CaseQuality
from target_site.service.destinations.outbox import OUTBOX_FILE_STEM
from target_site.service.failures import describe_job_error, is_storage_error
from target_site.service.model_updates import request_adaptation
from target_site.service.monitoring.drift import check_drift
from target_site.service.outcomes import JobOutcomes
from target_site.service.series_rules import find_series_rejection

_MAX_ATTEMPT_COUNT = 5
"""A scan that kills the process, for example by exhausting its memory, must not do so at every restart."""
_DEFAULT_DICOM_FORMAT = "dicom-seg"


def find_rejection(store: JobStore, case: Case, rules: SeriesRules) -> str | None:
    """Return why a scan must not be segmented or adapted on, judging by its files alone."""
    for series in case.dicom_series:
        headers = [read_header(path) for path in (series.files[:1] if rules.is_empty else series.files)]
        if is_segbridge_output(headers[0]):
            return "it is an output of segbridge"
        if reason := find_series_rejection(headers, rules):
            return reason
    if not case.dicom_series:
        sha256 = compute_file_sha256(case.images[0].files[0])
        if store.execute("SELECT 1 FROM outputs WHERE sha256 = ? LIMIT 1", sha256):
            return "it is an output of segbridge"
    return None


@dataclass
class _LoadedModel:
    stored: StoredModel
    pipeline: InferencePipeline
    digest: str
    calibration: SiteCalibration | None = None
    decision_time: float = 0.0
    """The result of `CorrectionStore.read_decision_time` when `calibration` was collected."""


@dataclass
class JobRunner:
    """Segments one job at a time. `dicom_queues` has one queue for each DICOM destination."""

    site: Site
    store: JobStore
    outcomes: JobOutcomes
    dicom_queues: Sequence[DeliveryQueue]
    options: ServiceOptions
    _model: _LoadedModel | None = None

    def run_job(self, job: Job, stored_model: StoredModel, rules: SeriesRules) -> None:
        """Finish `job` as done, held or failed. A storage error propagates, and leaves it queued."""
        model = self._load_model(stored_model)
        self.store.update_job(job.id, attempt_count=job.attempt_count + 1)
        try:
            if job.attempt_count >= _MAX_ATTEMPT_COUNT:
                raise InputError(f"the service was killed {job.attempt_count} times while it segmented this scan.")
            with translate_out_of_memory_error():
                quality = self._segment_job(job, model, rules)
        except Exception as error:
            if is_storage_error(error):
                self.store.update_job(job.id, attempt_count=job.attempt_count)
                raise
            self.outcomes.reject_job(job.id, "failed", describe_job_error(error), model_number=stored_model.number)
            return
        if quality is None or job.model_number is not None:  # Held scans, run again, would fill a new reference.
            return
        if check_drift(
            self.site,
            job_id=job.id,
            scanner=f"{job.manufacturer} {job.scanner_model}",
            model_number=stored_model.number,
            quality_score=quality.score,
        ):
            request_adaptation(self.store)

    def _load_model(self, stored_model: StoredModel) -> _LoadedModel:
        if self._model is None or self._model.stored != stored_model:
            self._model = None  # Free its memory first.
            overlap = PredictionOptions().overlap
            pipeline = InferencePipeline(self.site, stored_model, DeviceContext.detect(self.options.device), overlap)
            self._model = _LoadedModel(stored_model, pipeline, compute_model_digest(stored_model, overlap))
        return self._model

    def _load_calibration(self, model: _LoadedModel) -> SiteCalibration:
        corrections = CorrectionStore(self.site.root)
        decision_time = corrections.read_decision_time()
        if model.calibration is None or model.decision_time != decision_time:
            model.calibration = SiteCalibration.from_corrections(corrections, self.site.models, model.stored.number)
            model.decision_time = decision_time
        return model.calibration

    def _segment_job(self, job: Job, model: _LoadedModel, rules: SeriesRules) -> CaseQuality | None:
        """Return the quality estimate, or None if the job was held before inference or stays queued."""
        job_input = self._require_unchanged_input(job, load_input(self.store, job.id))
        case = job_input.case
        scan_digest = case.compute_digest()
        columns = {"model_number": model.stored.number, "scan_digest": scan_digest}
        if reason := find_rejection(self.store, case, rules):
            self.outcomes.reject_job(job.id, "held", f"It was not segmented: {reason}.", **columns)
            return None
        formats = self._select_formats(job, case)
        label_map, quality, views = model.pipeline.segment_case(case)
        quality = self._load_calibration(model).recalibrate_quality(quality)
        score = quality.score or 0
        is_suitable = score >= MIN_PLAUSIBLE_SCORE or (bool(case.dicom_series) and not rules.is_empty)
        if case.dicom_series and not is_suitable:
            reason = (
                f"Its result was discarded: model {model.stored.number} has the quality score {score:g} on it, "
                f"expected at least {MIN_PLAUSIBLE_SCORE:g}. To accept such series, add a [series] rule to site.toml."
            )
            self.outcomes.reject_job(job.id, "held", reason, quality_score=quality.score, **columns)
            return quality

        deliveries = self._write_results(job, case, formats, label_map, quality, model)
        # Until some scan has scored well, a low score may only mean that the model still needs adapting.
        is_adaptable = is_suitable or not self.store.find_job(
            "is_adaptable = 1 AND quality_score >= ?", MIN_PLAUSIBLE_SCORE
        )
        if is_adaptable and job.origin != "network" and not self.options.images:
            copy_sample(self.store, job.id, case)
        self._require_unchanged_input(job, job_input)
        if self.store.query_value("SELECT is_pending FROM series WHERE series_key = ?", job.series_key):
            self.store.update_job(job.id, attempt_count=0)  # More instances have arrived, so it stays queued.
            return None
        record = OutputRecord(
            model_digest=model.digest, scan_digest=scan_digest, model_number=model.stored.number, quality=quality
        )
        with self.store.open_transaction():
            OutputRegistry(self.store).save_record(job.id, record, views)
            self.outcomes.finish_job(job.id, state="done", is_adaptable=is_adaptable)
            for queue, file_name in deliveries:
                queue.add_delivery(job.id, file_name)
        if self.outcomes.outbox:
            self.outcomes.outbox.write_pending_files()
        emit_event("segmented", job=job.id, case=case.name, model=model.stored.number, quality=quality.score)
        return quality

    def _require_unchanged_input(self, job: Job, job_input: JobInput | None) -> JobInput:
        if job_input is None or not job_input.is_unchanged():
            # The spool may still hold the series, for example if the job referred to a copy in the inbox.
            self.store.execute("UPDATE series SET is_pending = 1 WHERE series_key = ? AND has_files", job.series_key)
            raise InputError("its files were removed or replaced before it was segmented.")
        return job_input

    def _select_formats(self, job: Job, case: Case) -> tuple[str | None, str | None]:
        """Return the format for the outbox and the one for DICOM destinations. None means that nothing goes there."""
        outbox_format = self.options.format if self.outcomes.outbox and job.name else None
        dicom_format = None
        is_already_sent = self.store.execute(
            "SELECT 1 FROM deliveries WHERE job_id = ? AND destination != ?", job.id, OUTBOX_DESTINATION
        )
        if self.dicom_queues and not is_already_sent and (case.dicom_series or not outbox_format):
            is_dicom_format = isinstance(get_writer(self.options.format), DicomObjectWriter)
            dicom_format = self.options.format if is_dicom_format else _DEFAULT_DICOM_FORMAT
        for output_format in filter(None, (outbox_format, dicom_format)):
            get_output_suffix(case, output_format)  # Raises before inference if the format does not suit the scan.
        return outbox_format, dicom_format

    def _write_results(
        self,
        job: Job,
        case: Case,
        formats: tuple[str | None, str | None],
        label_map: LabelMap,
        quality: CaseQuality,
        model: _LoadedModel,
    ) -> list[tuple[DeliveryQueue, str]]:
        """Encode each format once, and return the deliveries to queue."""
        plan = model.pipeline.model.plan
        encoded = {
            output_format: encode_output(label_map, case, output_format, plan, model.stored.number, quality)
            for output_format in set(filter(None, formats))
        }
        outbox_format, dicom_format = formats
        deliveries = []
        if outbox_format and self.outcomes.outbox:
            file_name = OUTBOX_FILE_STEM + get_output_suffix(case, outbox_format)
            write_result_file(self.store, job.id, file_name, encoded[outbox_format])
            deliveries.append((self.outcomes.outbox.queue, file_name))
        if dicom_format:
            report = encode_measurement_report(encoded[dicom_format], plan, model.stored.number, quality)
            for file_name, contents in (("segmentation.dcm", encoded[dicom_format]), ("measurements.dcm", report)):
                write_result_file(self.store, job.id, file_name, contents)
                deliveries += [(queue, file_name) for queue in self.dicom_queues]
            record_sent_series(
                self.store, read_header(get_data_directory(self.store, "results", job.id) / "segmentation.dcm")
            )
        return deliveries
