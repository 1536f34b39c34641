"""`target predict`: write a segmentation of each scan on its native grid."""

from collections import ChainMap
from itertools import chain
from pathlib import Path

from protocol.site.directory import Site
from shared.config.options import PredictionOptions
from shared.datasets.case import collect_case_errors
from shared.datasets.discovery import Dataset, find_images
from shared.datasets.scan_identity import read_scan_identity
from shared.errors import InputError
from shared.io.writers.registry import get_writer
from shared.models.store import StoredModel
from shared.runtime.device import DeviceContext, translate_out_of_memory_error
from shared.runtime.progress import Progress, track_progress
from shared.storage.digests import compute_cache_key
from target_site.corrections.recalibration import SiteCalibration
from target_site.corrections.store import CorrectionStore
from target_site.fetching import FETCH_HINT
from target_site.jobs.inputs import JobInput, make_paths_absolute, save_input
from target_site.jobs.migration import open_job_store
from target_site.jobs.store import Job
from target_site.prediction.baseline_model import compute_weights_digest
from target_site.prediction.inference import InferencePipeline
from target_site.prediction.measurement_reports import (
    check_measurements_format,
    remove_measurement_report,
    write_measurement_report,
)
from target_site.prediction.output_directory import claim_output_directory
from target_site.prediction.output_formats import encode_output, get_output_suffix
from target_site.prediction.output_registry import OutputRecord, OutputRegistry, parse_output_record
from target_site.prediction.report_builder import build_report
from target_site.prediction.result import PredictionResult
from target_site.report.writer import REPORT_FILENAME, write_report

_PIPELINE_VERSION = 3
"""Increment when the same scan and weights give another result, so that `predict` replaces its earlier one."""


def predict_images(
    site: Site, images_path: Path, output_directory: Path, options: PredictionOptions, progress: Progress
) -> PredictionResult:
    """Segment the scans at `images_path` with `options.model`, or with the active model.

    Raises:
        InputError: `output_directory` contains one of the scans, which a result could overwrite.
    """
    get_writer(options.format)  # Reject an unknown format before any work.
    if options.measurements:
        check_measurements_format(options.format)
    model = site.models.get_model(options.model, empty_hint=FETCH_HINT)
    dataset = find_images(images_path, channels=options.channels, model_channels=model.read_metadata().plan.channels)
    scan_directories = {case.images[0].files[0].parent for case in dataset.cases}
    if output_directory.resolve() in {directory.resolve() for directory in scan_directories}:
        raise InputError(f"The output directory {output_directory} holds the scans. Choose another directory.")
    return predict_cases(site, model, dataset, output_directory, options, progress)


def compute_model_digest(model: StoredModel, overlap: float) -> str:
    """Return a digest of everything besides the scan that determines a result."""
    return compute_cache_key(model.number, compute_weights_digest(model), overlap, _PIPELINE_VERSION)


def predict_cases(
    site: Site,
    model: StoredModel,
    dataset: Dataset,
    output_directory: Path,
    options: PredictionOptions,
    progress: Progress,
) -> PredictionResult:
    """Segment each case that has no up-to-date result. A case that fails does not stop the others.

    Under torchrun, the cases are divided among the processes, and the main process writes the report.
    """
    model_digest = compute_model_digest(model, options.overlap)
    device_context = DeviceContext.detect(options.device)
    distributed = device_context.distributed
    calibration = SiteCalibration.from_corrections(CorrectionStore(site.root), site.models, model.number)
    local_results = {}
    local_errors: list[str] = []
    lock = site.acquire_lock("writing to that folder", compute_cache_key(output_directory.resolve()))
    with distributed.enter_on_main_process(lock), open_job_store(site) as store, translate_out_of_memory_error():
        registry = OutputRegistry(store)
        pipeline = InferencePipeline(site, model, device_context, options.overlap)
        distributed.run_on_main_process(
            lambda: _prepare_output_directory(site, model, registry, output_directory, options)
        )
        local_cases = dataset.cases[distributed.rank :: distributed.world_size]
        for case in track_progress(local_cases, "Segmenting", progress):
            with collect_case_errors(case.name, local_errors):
                output_path = output_directory / (case.name + get_output_suffix(case, options.format))
                job_input = JobInput.from_case(make_paths_absolute(case))
                scan_digest = case.compute_digest()
                identity = read_scan_identity(case)
                job = _claim_output_path(output_path, scan_digest, registry, options)
                if job and job.identity is None:  # Version 0.1.0 stored none.
                    store.set_identity(job.id, identity)
                record = parse_output_record(job) if job else None
                if job and record and record.model_digest == model_digest:
                    job_id = job.id
                    if (quality := calibration.recalibrate_quality(record.quality)) != record.quality:
                        record = record.model_copy(update={"quality": quality})
                        store.update_job(job_id, record=record.model_dump_json())
                else:
                    label_map, quality, views = pipeline.segment_case(case)
                    quality = calibration.recalibrate_quality(quality)
                    record = OutputRecord(
                        model_digest=model_digest, scan_digest=scan_digest, model_number=model.number, quality=quality
                    )
                    contents = encode_output(
                        label_map, case, options.format, pipeline.model.plan, model.number, quality
                    )
                    job_id = registry.add_prediction(record, views, identity)
                    remove_measurement_report(output_path)
                    registry.write_output(output_path, contents, job_id)
                save_input(store, job_id, job_input)  # `review` reads the scan from there.
                if options.measurements:
                    write_measurement_report(registry, output_path, job_id, record, pipeline.model.plan)
                local_results[case.name] = output_path, record.quality, identity
        results = sorted(ChainMap(*distributed.all_gather(local_results)).items())
        problems = (*dataset.problems, *chain(*distributed.all_gather(local_errors)))
        distributed.run_on_main_process(
            lambda: write_report(build_report(site, model, registry, output_directory, problems), output_directory)
        )
    return PredictionResult(
        model=model.number,
        files={name: path for name, (path, _, _) in results},
        quality={name: quality for name, (_, quality, _) in results},
        skipped=dataset.skipped,
        problems=problems,
        report=output_directory / REPORT_FILENAME,
        identity={name: identity for name, (_, _, identity) in results if identity},
    )


def _prepare_output_directory(
    site: Site, model: StoredModel, registry: OutputRegistry, output_directory: Path, options: PredictionOptions
) -> None:
    claim_output_directory(site, model.read_metadata().plan, output_directory, archive=options.overwrite)
    # The report identifies the directory's task, even if this run is interrupted.
    if not (output_directory / REPORT_FILENAME).exists():
        write_report(build_report(site, model, registry, output_directory, ()), output_directory)


def _claim_output_path(
    output_path: Path, scan_digest: str, registry: OutputRegistry, options: PredictionOptions
) -> Job | None:
    """Ensure that `output_path` may be written. Return its job if it is this site's unedited result for the scan.

    Raises:
        InputError: Another file is at `output_path`, and `options` does not allow overwriting it.
    """
    if options.overwrite or not output_path.exists():
        return None
    job = registry.find_job(output_path)
    if job is None or job.scan_digest != scan_digest:
        cause = "was made or edited elsewhere" if job is None else "belongs to another scan of that name"
        raise InputError(f"{output_path} {cause}, and was not changed. Add --overwrite to replace it.")
    return job
