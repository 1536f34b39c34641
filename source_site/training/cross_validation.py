"""`source validate`: patient-level K-fold cross-validation of the model that `source train` builds."""

import shutil
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from protocol.bundle.manifest import AuditResult
from protocol.bundle.verdict import PrivacyVerdict
from protocol.site.directory import Site
from shared.config.options import ValidationOptions
from shared.datasets.case import Case, collect_case_errors
from shared.errors import SiteError, raise_input_errors
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.metrics.evaluation import Evaluation, aggregate_case_metrics
from shared.metrics.segmentation import SegmentationMetrics
from shared.models.model import Model
from shared.runtime.device import DeviceContext, translate_out_of_memory_error
from shared.runtime.job_directory import open_job_directory
from shared.runtime.progress import Progress, track_progress
from shared.storage.atomic import write_atomically
from shared.storage.digests import compute_cache_key
from shared.storage.schemas import StrictSchema, read_json
from shared.training.loop import RunContext
from source_site.privacy.audit import PatientEntry, evaluate_fold_attacks
from source_site.training.building import build_model
from source_site.training.dataset_split import DatasetSplit, PreprocessedDataset
from source_site.training.job import TrainingJob, TrainingRecipe, create_training_job
from source_site.training.model_files import build_patient_entries
from source_site.validation.folds import assign_folds
from source_site.validation.page import render_case_picture, render_validation_page, select_worst_cases
from source_site.validation.record import (
    PAGE_FILENAME,
    RECORD_FILENAME,
    ValidatedPatient,
    ValidationRecord,
    add_validation,
    read_validations,
)
from source_site.validation.scoring import score_case


@dataclass(frozen=True)
class ValidationResult:
    """The result of `source validate`. The attribute names are the `--json` keys.

    Attributes:
        folds: The number of folds.
        patients: Each patient's case names, and the fold that held them out.
        evaluation: The metrics of each case, from the model of the fold that held it out, and their means.
        audit: The result of each membership inference attack, over all folds.
        verdict: `audit` against the site's policy.
        worst_cases: The cases that `report` has pictures of, lowest mean Dice first.
        report: The HTML page. It contains patient images.
        models: The numbers of the stored models with this data and recipe, whose releases state this result.
    """

    folds: int
    patients: tuple[ValidatedPatient, ...]
    evaluation: Evaluation
    audit: tuple[AuditResult, ...]
    verdict: PrivacyVerdict
    worst_cases: tuple[str, ...]
    report: Path
    models: tuple[int, ...]


class FoldResult(StrictSchema):
    """The measurements of one fold's model, which let an interrupted validation skip that fold."""

    patients: tuple[PatientEntry, ...]
    """Every patient, with the attacks' scores."""
    metrics_by_case: Annotated[dict[str, dict[str, SegmentationMetrics]], Field(alias="cases")]
    """The held-out cases' metrics, by structure name."""
    presence_mismatch_count: Annotated[int, Field(alias="missed_or_invented")]
    pictures: dict[str, str]
    """The data URI of each of the fold's worst cases."""


def validate_recipe(site: Site, dataset_path: Path, options: ValidationOptions, progress: Progress) -> ValidationResult:
    """Train and measure a model for each fold, or return the stored result of the same validation.

    The result is stored under the job ID that `train` gives the same dataset and options, which is how a release
    finds it. Under torchrun, every process trains, and the main process alone measures and writes.
    """
    recipe = TrainingRecipe.from_options(options, site.read_settings().policy.min_patient_count)
    device_context = DeviceContext.detect(options.device)
    distributed_context = device_context.distributed
    run_on_main_process = distributed_context.run_on_main_process
    load_split = cache(lambda: DatasetSplit.from_directory(dataset_path, options, progress))
    with distributed_context.enter_on_main_process(site.acquire_lock("training")), translate_out_of_memory_error():
        job = create_training_job(recipe, load_split, site.root / "cache", device_context, progress)
        dataset = job.dataset
        if options.held_out_cases:  # The user keeps these patients out of all training.
            cases, patients = dataset.get_subset(held_out=False)
            dataset = replace(dataset, cases=cases, patients=patients)
        folds = assign_folds(dataset.patients, options.fold_count, options.seed)
        settings = (len(folds), float(options.nsd_tolerance_mm))
        if not run_on_main_process(lambda: _reuse_stored_validation(site, job.job_id, settings)):
            with open_job_directory(site.root, compute_cache_key(job.job_id, settings), distributed_context) as root:
                native_cases = run_on_main_process(lambda: load_split().cases_by_name)
                fold_results = []
                for number, fold in enumerate(folds, start=1):
                    fold_progress = partial(_report_fold_progress, progress, f"Fold {number}/{len(folds)}")
                    run = RunContext(device_context, root / f"fold-{number}", options.seed, fold_progress)
                    fold_dataset = replace(dataset, held_out_patients=fold)
                    fold_results.append(_run_fold(recipe, fold_dataset, native_cases, options.nsd_tolerance_mm, run))
                run_on_main_process(lambda: _store_validation(site, job, fold_results, options.nsd_tolerance_mm))
        return run_on_main_process(lambda: _read_latest_result(site, job.job_id))


def _report_fold_progress(progress: Progress, prefix: str, stage: str, completed_count: int, total_count: int) -> None:
    progress(f"{prefix}: {stage}", completed_count, total_count)


def _reuse_stored_validation(site: Site, training_job_id: str, settings: tuple[int, float]) -> bool:
    """Return whether a validation has the fold count and NSD tolerance in `settings`, after making it the latest."""
    validations = read_validations(site, training_job_id)
    for age, (directory, record) in enumerate(reversed(validations.items())):
        if (record.fold_count, record.evaluation.nsd_tolerance_mm) == settings:
            if age:
                add_validation(site, training_job_id, {path.name: path.read_bytes() for path in directory.iterdir()})
            return True
    return False


def _run_fold(
    recipe: TrainingRecipe,
    dataset: PreprocessedDataset,
    native_cases: Mapping[str, Case],
    nsd_tolerance_mm: float,
    run: RunContext,
) -> FoldResult:
    """Return the fold's saved result, after training and measuring its model if there is none."""
    distributed_context = run.device_context.distributed
    run_on_main_process = distributed_context.run_on_main_process
    result_path = run.directory.with_suffix(".json")
    if not run_on_main_process(result_path.exists):
        run.directory.mkdir(exist_ok=True)
        model = build_model(TrainingJob.from_dataset(recipe, dataset, run.device_context), run)
        result = run_on_main_process(lambda: _measure_fold(model, dataset, native_cases, nsd_tolerance_mm, run))
        run_on_main_process(lambda: write_atomically(result_path, result.to_bytes(), private=True))
        distributed_context.all_gather(None)  # A barrier: other processes can still be using the directory.
        run_on_main_process(lambda: shutil.rmtree(run.directory))
    return run_on_main_process(lambda: read_json(result_path, FoldResult, SiteError))


def _measure_fold(
    model: Model, dataset: PreprocessedDataset, native_cases: Mapping[str, Case], tolerance_mm: float, run: RunContext
) -> FoldResult:
    predictor = SlidingWindowPredictor(model.network, run.device_context)
    held_out_cases, _ = dataset.get_subset(held_out=True)
    metrics_by_case = {}
    mismatch_count = 0
    pictures: dict[str, str] = {}
    problems: list[str] = []
    for case in track_progress(held_out_cases, "Scoring", run.progress):
        with collect_case_errors(case.name, problems):
            scored_case = score_case(native_cases[case.name], predictor, model.cohort, tolerance_mm)
            metrics_by_case[case.name] = scored_case.metrics
            mismatch_count += scored_case.count_presence_mismatches()
            if case.name in (worst_cases := select_worst_cases(metrics_by_case)):
                pictures[case.name] = render_case_picture(scored_case, model.plan)
                pictures = {name: pictures[name] for name in worst_cases}
    raise_input_errors(problems)
    patients = build_patient_entries(model, dataset, run)
    return FoldResult(
        patients=patients, metrics_by_case=metrics_by_case, presence_mismatch_count=mismatch_count, pictures=pictures
    )


def _store_validation(site: Site, job: TrainingJob, fold_results: Sequence[FoldResult], tolerance_mm: float) -> Path:
    plan = job.dataset.plan
    patients = tuple(
        ValidatedPatient(case_names=patient.case_names, fold_number=fold_number)
        for fold_number, result in enumerate(fold_results, start=1)
        for patient in result.patients
        if patient.is_held_out
    )
    evaluation = aggregate_case_metrics(
        dict(sorted(ChainMap(*(result.metrics_by_case for result in fold_results)).items())),
        [structure.name for structure in plan.structures],
        tolerance_mm,
        {name: index for index, patient in enumerate(patients) for name in patient.case_names},
    )
    evaluation = replace(evaluation, missed_or_invented=sum(result.presence_mismatch_count for result in fold_results))
    audit = evaluate_fold_attacks([result.patients for result in fold_results])
    record = ValidationRecord(fold_count=len(fold_results), patients=patients, evaluation=evaluation, audit=audit)
    pictures = ChainMap(*(result.pictures for result in fold_results))
    page = render_validation_page(record, _compute_verdict(site, record), plan, pictures)
    return add_validation(site, job.job_id, {RECORD_FILENAME: record.to_bytes(), PAGE_FILENAME: page})


def _compute_verdict(site: Site, record: ValidationRecord) -> PrivacyVerdict:
    return PrivacyVerdict.from_audit(record.audit, site.read_settings().policy.max_audit_auc)


def _read_latest_result(site: Site, training_job_id: str) -> ValidationResult:
    directory, record = read_validations(site, training_job_id).popitem()
    models = site.models.list_models()
    return ValidationResult(
        folds=record.fold_count,
        patients=record.patients,
        evaluation=record.evaluation,
        audit=record.audit,
        verdict=_compute_verdict(site, record),
        worst_cases=select_worst_cases(record.evaluation.cases),
        report=directory / PAGE_FILENAME,
        models=tuple(model.number for model in models if model.provenance.job_id == training_job_id),
    )
