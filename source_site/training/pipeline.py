"""`source train`: from labeled scans to a stored model with its mixture bank and cohort statistics."""

from pathlib import Path

from protocol.site.directory import Site
from shared.config.options import TrainingOptions
from shared.html.model_page import render_model_page
from shared.models.format import ModelMetadata
from shared.models.model import Model
from shared.models.provenance import Provenance
from shared.models.store import MODEL_PAGE_FILENAME, StoredModel
from shared.runtime.device import DeviceContext, translate_out_of_memory_error
from shared.runtime.job_directory import open_job_directory
from shared.runtime.progress import Progress
from shared.training.loop import RunContext
from source_site.privacy.audit import PATIENTS_FILENAME
from source_site.training.building import build_model
from source_site.training.cohort_statistics import aggregate_held_out_dice, compute_held_out_dice
from source_site.training.dataset_split import DatasetSplit
from source_site.training.job import TrainingJob, TrainingRecipe, create_training_job
from source_site.training.model_files import build_patient_record, serialize_model
from source_site.validation.hold_out import convert_dice_to_metrics


def train_model(site: Site, dataset_path: Path, options: TrainingOptions, progress: Progress) -> StoredModel:
    """Train and store a model, or activate the stored one if the same job has already finished.

    Under torchrun, every process trains, and the main process alone preprocesses and writes.
    """
    recipe = TrainingRecipe.from_options(options, site.read_settings().policy.min_patient_count)
    device_context = DeviceContext.detect(options.device)
    distributed_context = device_context.distributed
    run_on_main_process = distributed_context.run_on_main_process
    with distributed_context.enter_on_main_process(site.acquire_lock("training")), translate_out_of_memory_error():
        job = create_training_job(
            recipe,
            lambda: DatasetSplit.from_directory(dataset_path, options, progress),
            site.root / "cache",
            device_context,
            progress,
        )
        if finished_model := run_on_main_process(lambda: site.models.find_latest_by_job_id(job.job_id)):
            return run_on_main_process(lambda: site.models.set_active_model(finished_model.number))

        with open_job_directory(site.root, job.job_id, distributed_context) as job_directory:
            run = RunContext(device_context, job_directory, options.seed, progress)
            model = build_model(job, run, run_on_main_process(lambda: _find_trained_model(site, job.weights_job_id)))
            return run_on_main_process(lambda: _store_model(site, model, job, run))


def _find_trained_model(site: Site, weights_job_id: str) -> StoredModel | None:
    for model in site.models.list_models():
        if model.provenance.weights_job_id == weights_job_id:
            return model
    return None


def _store_model(site: Site, model: Model, job: TrainingJob, run: RunContext) -> StoredModel:
    """Score the held-out patients, and store the releasable files with the patient record and the model page."""
    options = job.recipe.options
    dice = compute_held_out_dice(model, *job.dataset.get_subset(held_out=True), run)
    metadata = ModelMetadata(
        plan=job.dataset.plan.attach_codes(job.dataset.codes),
        cohort=job.cohort,
        preset=options.preset,
        step_count=job.step_count,
        bank_kind=options.bank_kind,
        held_out_dice=aggregate_held_out_dice(dice, min_patient_count=job.recipe.policy_min_patient_count),
        auxiliary_plans=tuple(network.plan for network in model.auxiliary_networks),
        calibration=model.calibration,
    )
    training_cases, _ = job.dataset.get_subset(held_out=False)
    local_dice = aggregate_held_out_dice(dice, min_patient_count=1)
    provenance = Provenance(
        "trained",
        job.job_id,
        len(training_cases),
        settings=dict(options.settings),
        metrics=convert_dice_to_metrics(local_dice, metadata.plan) if local_dice else {},
        weights_job_id=job.weights_job_id,
    )
    releasable_files = serialize_model(model, metadata)
    local_files = {
        PATIENTS_FILENAME: build_patient_record(model, releasable_files, job.dataset, run),
        MODEL_PAGE_FILENAME: render_model_page(metadata, provenance, run.loss_histories, local_dice),
    }
    return site.models.add_model(releasable_files | local_files, provenance)
