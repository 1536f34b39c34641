"""A training job: everything that determines a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

from shared.config.cohort import CohortStatistics
from shared.config.options import TrainingOptions
from shared.config.plan import Plan
from shared.errors import InputError, lookup_choice
from shared.runtime.device import DeviceContext
from shared.runtime.progress import Progress
from shared.storage.digests import compute_cache_key
from shared.storage.overrides import apply_overrides
from source_site.mixtures.fitting import BankSettings
from source_site.training.auxiliary_plans import derive_auxiliary_plans
from source_site.training.cohort_statistics import measure_cohort
from source_site.training.dataset_split import DatasetSplit, PreprocessedDataset
from source_site.training.encoder import EncoderCheckpoint, create_encoder_plan
from source_site.training.presets import PRESETS, Preset


@dataclass(frozen=True)
class TrainingRecipe:
    """The settings of a training job, independent of its dataset."""

    options: TrainingOptions
    preset: Preset
    bank_settings: BankSettings
    policy_min_patient_count: int
    encoder: EncoderCheckpoint | None = None

    @classmethod
    def from_options(cls, options: TrainingOptions, policy_min_patient_count: int) -> "TrainingRecipe":
        """Resolve the preset and the bank settings. Raises InputError if `options` names an unknown one."""
        preset = lookup_choice("preset", options.preset, PRESETS)
        bank_settings = apply_overrides(BankSettings(), options.settings, "bank")
        if options.encoder and (preset.dimension_count or options.dimension_count == 3):
            raise InputError("An encoder is 2D, so it needs --preset default or plain, and no --dimensions 3.")
        encoder = EncoderCheckpoint.from_option(options.encoder) if options.encoder else None
        return cls(options, preset, bank_settings, policy_min_patient_count, encoder)

    def compute_min_pool_size(self, patients: Sequence[str]) -> int:
        """Return a statistic's minimum patient count. A cohort below the policy's trains, but cannot be released."""
        return min(self.policy_min_patient_count, len(set(patients)))


@dataclass(frozen=True)
class TrainingJob:
    """Everything that determines a trained model, and the digests that identify it."""

    recipe: TrainingRecipe
    dataset: PreprocessedDataset
    cohort: CohortStatistics
    step_count: int

    @classmethod
    def from_dataset(
        cls, recipe: TrainingRecipe, dataset: PreprocessedDataset, device_context: DeviceContext
    ) -> "TrainingJob":
        """Measure the training cases of `dataset`, and derive the step count from them."""
        cases, patients = dataset.get_subset(held_out=False)
        step_count = recipe.options.step_count or recipe.preset.compute_step_count(cases, dataset.plan, device_context)
        pool_size = recipe.compute_min_pool_size(patients)
        cohort = device_context.distributed.run_on_main_process(
            lambda: measure_cohort(cases, patients, dataset.plan, min_patient_count=pool_size)
        )
        return cls(recipe, dataset, cohort, step_count)

    @property
    def weights_job_id(self) -> str:
        """A digest of the inputs that the weights depend on, so that a different bank needs no retraining."""
        dataset = self.dataset
        recipe = self.recipe
        scans = [
            (case.image_file.name, patient in dataset.held_out_patients)
            for case, patient in zip(dataset.cases, dataset.patients, strict=True)
        ]
        return compute_cache_key(
            dataset.plan,
            recipe.preset.training_config,
            self.step_count,
            recipe.options.seed,
            recipe.policy_min_patient_count,
            scans,
            *self.auxiliary_plans,
            *([recipe.encoder.sha256] if recipe.encoder else []),
        )

    @cached_property
    def auxiliary_plans(self) -> tuple[Plan, ...]:
        """The plans of the auxiliary networks, if the preset has them."""
        cases, _ = self.dataset.get_subset(held_out=False)
        return derive_auxiliary_plans(self.dataset.plan, cases) if self.recipe.preset.has_auxiliary_networks else ()

    @property
    def job_id(self) -> str:
        """A digest of the inputs that the model's files depend on."""
        codes = self.dataset.codes.items()  # Without codes, the digest is that of earlier versions.
        recipe = self.recipe
        return compute_cache_key(
            self.weights_job_id, self.cohort, recipe.options.bank_kind, recipe.bank_settings, *codes
        )


def create_training_job(
    recipe: TrainingRecipe,
    load_split: Callable[[], DatasetSplit],
    cache_directory: Path,
    device_context: DeviceContext,
    progress: Progress,
) -> TrainingJob:
    """Plan, preprocess and measure a dataset. Under torchrun, only the main process calls `load_split` and writes."""
    options = recipe.options

    def plan_and_preprocess() -> PreprocessedDataset:
        split = load_split()
        fingerprint = split.training_fingerprint
        plan = recipe.preset.create_plan(
            [entry.geometry for entry in fingerprint.cases],
            fingerprint.channels,
            fingerprint.labels,
            size=options.size or (recipe.preset.gpu_size if device_context.is_gpu else "small"),
            dimension_count=2 if recipe.encoder else options.dimension_count,
            body_size_mm=median(entry.body_size_mm for entry in fingerprint.cases),
        )
        return split.preprocess(create_encoder_plan(plan) if recipe.encoder else plan, cache_directory, progress)

    dataset = device_context.distributed.run_on_main_process(plan_and_preprocess)
    return TrainingJob.from_dataset(recipe, dataset, device_context)
