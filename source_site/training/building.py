"""Building a complete source model in memory: its networks, its Dice calibration and its mixture bank."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from shared.config.calibration import DiceCalibration
from shared.inference.auxiliary import create_predictor
from shared.mixtures.bank import MixtureBank
from shared.models.loading import load_model
from shared.models.model import Model
from shared.models.store import StoredModel
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.training.loop import RunContext
from shared.training.stages import SOURCE_TRAINING, Stage
from shared.training.supervised import fit_network
from source_site.mixtures.fitting import fit_per_crop_bank, fit_pooled_bank
from source_site.training.calibration import average_calibrations, fit_calibration, measure_agreement_and_dice
from source_site.training.job import TrainingJob
from source_site.validation.folds import assign_folds

# Both are fractions of the primary network's step count.
_AUXILIARY_STEP_FRACTION = 0.5
_FOLD_STEP_FRACTION = 0.15
_FOLD_COUNT = 2
_MAX_CALIBRATION_PATIENTS = 12
"""For each set of networks."""


def build_model(job: TrainingJob, run: RunContext, trained_model: StoredModel | None = None) -> Model:
    """Train the complete model of `job`, resuming from the checkpoints in `run.directory`.

    Under torchrun, every process must call it, and each receives the model.

    Args:
        job: The dataset and the recipe.
        run: The job's device, directory, seed and progress callback.
        trained_model: A model with the same `weights_job_id`. Only its mixture bank is then fitted again.
    """
    run_on_main_process = run.device_context.distributed.run_on_main_process
    if trained_model:
        model = load_model(trained_model)
        network = run.device_context.move_module_to_device(model.network)
        return replace(model, cohort=job.cohort, bank=run_on_main_process(lambda: _fit_bank(network, job, run)))
    cases, _ = job.dataset.get_subset(held_out=False)
    network = Segmenter(job.dataset.plan, seed=run.seed)
    if job.recipe.encoder:
        job.recipe.encoder.initialize_network(network)
    _train_network(network, cases, job.step_count, SOURCE_TRAINING, job, run)
    auxiliary_networks = _train_auxiliary_networks(cases, _AUXILIARY_STEP_FRACTION, "Auxiliary network", job, run)
    calibration = _calibrate_out_of_fold(job, run) if auxiliary_networks else None
    # The folds' networks are weaker than the released ones, which have seen the patients. The biases are opposite.
    if calibration and (in_sample_calibration := _calibrate_in_sample([network, *auxiliary_networks], job, run)):
        calibration = average_calibrations([calibration, in_sample_calibration])
    bank = run_on_main_process(lambda: _fit_bank(network, job, run))
    return Model(network, job.cohort, bank, auxiliary_networks, calibration)


def _train_network(
    network: Segmenter,
    cases: Sequence[PreprocessedCase],
    step_count: int,
    stage: Stage,
    job: TrainingJob,
    run: RunContext,
) -> None:
    fit_network(
        run.device_context.move_module_to_device(network),
        cases,
        job.recipe.preset.training_config,
        variable_location_classes=job.cohort.variable_location_classes,
        step_count=step_count,
        stage=stage,
        run=run,
        primary_plan=job.dataset.plan,
    )


def _train_auxiliary_networks(
    cases: Sequence[PreprocessedCase], step_fraction: float, key: str, job: TrainingJob, run: RunContext
) -> tuple[Segmenter, ...]:
    networks = []
    for number, plan in enumerate(job.auxiliary_plans, start=1):
        stage = Stage.from_value(f"{key} {number}")
        networks.append(Segmenter(plan, seed=int(run.create_rng(stage.key).integers(1 << 62))))
        _train_network(networks[-1], cases, max(1, round(step_fraction * job.step_count)), stage, job, run)
    return tuple(networks)


def _calibrate_out_of_fold(job: TrainingJob, run: RunContext) -> DiceCalibration | None:
    """Briefly train auxiliary networks without each fold of the patients, and measure them on that fold."""
    cases, patients = job.dataset.get_subset(held_out=False)
    if len(set(patients)) < _FOLD_COUNT:
        return None
    measurements = []
    patient_count = 0
    for number, fold in enumerate(assign_folds(patients, _FOLD_COUNT, run.seed), start=1):
        training_cases = [case for case, patient in zip(cases, patients, strict=True) if patient not in fold]
        networks = _train_auxiliary_networks(training_cases, _FOLD_STEP_FRACTION, f"Fold {number} network", job, run)
        fold_cases = _select_calibration_cases(fold, job)
        measurements.append(_measure_networks(networks, fold_cases, job, run, include_unshifted=True))
        patient_count += len(fold_cases)
    return fit_calibration(np.concatenate(measurements), patient_count)


def _calibrate_in_sample(networks: Sequence[Segmenter], job: TrainingJob, run: RunContext) -> DiceCalibration | None:
    """Measure the first of `networks` against the others, on shifted scans of the training patients."""
    _, patients = job.dataset.get_subset(held_out=False)
    cases = _select_calibration_cases(set(patients), job)
    measurements = _measure_networks(networks, cases, job, run, include_unshifted=False)
    return fit_calibration(measurements[:: len(networks)], len(cases))


def _select_calibration_cases(patients: Collection[str], job: TrainingJob) -> list[PreprocessedCase]:
    cases_by_patient = dict(zip(job.dataset.patients, job.dataset.cases, strict=True))
    max_patient_count = max(_MAX_CALIBRATION_PATIENTS, job.recipe.policy_min_patient_count)
    return [cases_by_patient[patient] for patient in sorted(patients)[:max_patient_count]]


def _measure_networks(
    networks: Sequence[Segmenter],
    cases: Sequence[PreprocessedCase],
    job: TrainingJob,
    run: RunContext,
    *,
    include_unshifted: bool,
) -> np.ndarray:
    predictors = [create_predictor(network, job.dataset.plan, run.device_context) for network in networks]
    shift = job.recipe.preset.training_config.get_intensity_augmentation(job.cohort.variable_location_classes)
    return run.device_context.distributed.run_on_main_process(
        lambda: measure_agreement_and_dice(
            predictors, cases, job.cohort, shift, run, include_unshifted=include_unshifted
        )
    )


def _fit_bank(network: Segmenter, job: TrainingJob, run: RunContext) -> MixtureBank:
    recipe = job.recipe
    cases, patients = job.dataset.get_subset(held_out=False)
    if recipe.options.bank_kind == "per-crop":
        return fit_per_crop_bank(network, cases, run, recipe.bank_settings)
    pool_size = recipe.compute_min_pool_size(patients)
    return fit_pooled_bank(network, cases, patients, run, recipe.bank_settings, min_patient_count=pool_size)
