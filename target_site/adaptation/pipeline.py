"""`target adapt`: from the fetched model and unlabeled scans to a new stored model."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from protocol.site.directory import Site
from shared.config.options import AdaptationOptions
from shared.datasets.case import Case
from shared.datasets.discovery import find_images
from shared.errors import SiteError, raise_input_errors
from shared.html.model_page import render_model_page
from shared.models.format import METADATA_FILENAME, WEIGHTS_FILENAME
from shared.models.loading import load_model
from shared.models.patient_count import build_patient_count_file, count_patients
from shared.models.provenance import Provenance
from shared.models.store import MODEL_PAGE_FILENAME, StoredModel
from shared.models.weights import serialize_weights
from shared.preprocessing.cache import preprocess_cases
from shared.runtime.device import DeviceContext, translate_out_of_memory_error
from shared.runtime.job_directory import open_job_directory
from shared.runtime.progress import Progress
from shared.storage.digests import compute_cache_key
from shared.storage.keys import to_stored_dict
from shared.storage.overrides import apply_overrides
from shared.training.loop import LossHistory, RunContext
from target_site.adaptation.custom_method import validate_custom_settings
from target_site.adaptation.evaluator import ModelEvaluator
from target_site.adaptation.registry import get_method
from target_site.adaptation.task import AdaptationResult, Task
from target_site.fetching import FETCH_HINT, list_fetched_models

_SCORING_JOB_KEY = "judging"


def adapt_model(site: Site, images_path: Path, options: AdaptationOptions, progress: Progress) -> StoredModel:
    """Adapt the latest fetched model to the scans at `images_path`, and store the result."""
    get_method(options.method)  # Reject an unknown method, and then invalid settings, before reading any scan.
    metadata = _get_source_model(site).read_metadata()
    _resolve_settings(options, metadata.preset)
    dataset = find_images(images_path, channels=options.channels, model_channels=metadata.plan.channels)
    raise_input_errors(dataset.problems)
    return adapt_to_cases(site, dataset.cases, options, progress, standby=options.standby)


def adapt_to_cases(
    site: Site, cases: Sequence[Case], options: AdaptationOptions, progress: Progress, *, standby: bool = False
) -> StoredModel:
    """Adapt the latest fetched model to `cases`. With `standby`, the result is stored but not activated.

    An interrupted job resumes, and a finished one is not repeated.
    """
    method = get_method(options.method)
    source_model = _get_source_model(site)
    settings, stored_overrides = _resolve_settings(options, source_model.read_metadata().preset)
    # A user-defined function may have been edited since it last ran, so nothing of that run is reused.
    job_key = secrets.token_hex() if callable(options.method) else compute_cache_key(method.name, settings, "")
    with _open_task(site, source_model, cases, options, progress, job_key=job_key) as (task, job_id):
        distributed = task.run.device_context.distributed
        if finished_model := distributed.run_on_main_process(lambda: site.models.find_latest_by_job_id(job_id)):
            if standby:
                return finished_model
            return distributed.run_on_main_process(lambda: site.models.set_active_model(finished_model.number))
        result = method.adapt(task, settings)
        provenance = Provenance(
            method=method.name,
            job_id=job_id,
            case_count=len(cases),
            parent_model_number=source_model.number,
            candidates=result.candidates,
            settings=stored_overrides,
            metrics=result.metrics,
        )
        files = serialize_adapted_model(source_model, result, provenance, task.run.loss_histories)
        files |= build_patient_count_file(count_patients(cases, task.cases))
        return distributed.run_on_main_process(lambda: site.models.add_model(files, provenance, standby=standby))


def serialize_adapted_model(
    source_model: StoredModel, result: AdaptationResult, provenance: Provenance, loss_histories: Sequence[LossHistory]
) -> dict[str, bytes]:
    """Return the files of `source_model` by name, with the networks of `result` in place of the source's."""
    source_metadata = source_model.read_metadata()
    auxiliary_networks = result.auxiliary_networks
    if auxiliary_networks is None:
        auxiliary_networks = load_model(source_model).auxiliary_networks
    metadata = source_metadata.model_copy(
        update={
            "plan": result.network.plan,  # A custom method can return another registered network.
            "auxiliary_plans": tuple(network.plan for network in auxiliary_networks),
            "calibration": source_metadata.calibration if auxiliary_networks else None,
        }
    )
    files = source_model.read_files()
    if metadata != source_metadata:
        files[METADATA_FILENAME] = metadata.to_bytes()
    return files | {
        WEIGHTS_FILENAME: serialize_weights(result.network, auxiliary_networks),
        MODEL_PAGE_FILENAME: render_model_page(metadata, provenance, loss_histories),
    }


def score_stored_model(
    site: Site, model: StoredModel, cases: Sequence[Case], options: AdaptationOptions, progress: Progress
) -> float:
    """Return the mean quality score of `model` on `cases`, from 0 to 100. It is 0 if the channel count differs."""
    if len(model.read_metadata().plan.channels) != len(_get_source_model(site).read_metadata().plan.channels):
        return 0.0
    with _open_task(site, model, cases, options, progress, job_key=_SCORING_JOB_KEY) as (task, _):
        # Two releases have different auxiliary networks, or none. Perturbation scores both on one scale.
        evaluator = ModelEvaluator(task.drop_auxiliary_networks(), task.source_network())
        return evaluator.compute_mean_quality_score(f"model {model.number}")


def _resolve_settings(options: AdaptationOptions, preset: str) -> tuple[object, dict[str, Any]]:
    """Return the settings that the method receives, and the user's overrides as the model's record stores them."""
    if callable(options.method):
        return options.settings, validate_custom_settings(options.method, options.settings)
    method = get_method(options.method)
    default_settings = method.settings_by_preset.get(preset, method.default_settings)
    settings = apply_overrides(default_settings, options.settings, method.name)
    return settings, {key: to_stored_dict(settings)[key] for key in options.settings}


def _get_source_model(site: Site) -> StoredModel:
    if not (fetched_models := list_fetched_models(site)):
        raise SiteError(f"This site has no model yet. {FETCH_HINT}")
    return fetched_models[-1]


@contextmanager
def _open_task(
    site: Site,
    stored_model: StoredModel,
    cases: Sequence[Case],
    options: AdaptationOptions,
    progress: Progress,
    *,
    job_key: str,
) -> Iterator[tuple[Task, str]]:
    """Lock the site and preprocess `cases`. Yield the task and its job ID, a digest of all of its inputs."""
    device_context = DeviceContext.detect(options.device)
    distributed = device_context.distributed
    model = load_model(stored_model)
    with distributed.enter_on_main_process(site.acquire_lock("adapting")), translate_out_of_memory_error():
        preprocessed_cases = distributed.run_on_main_process(
            lambda: preprocess_cases(cases, model.plan, site.root / "cache", progress)
        )
        cache_file_names = [case.image_file.name for case in preprocessed_cases]
        job_inputs = (stored_model.provenance.job_id, job_key, options.step_count, options.seed, cache_file_names)
        job_id = distributed.run_on_main_process(lambda: compute_cache_key(*job_inputs))
        with open_job_directory(site.root, job_id, distributed) as job_directory:
            run = RunContext(device_context, job_directory, options.seed, progress)
            yield Task(model, preprocessed_cases, run, options.step_count), job_id
