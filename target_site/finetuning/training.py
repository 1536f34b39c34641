"""Fine-tuning on corrected and unlabeled cases. One network is trained for each fold, and their weights are averaged.

Each fold first learns from the corrections alone, which adopts the site's way of outlining but can forget other
cases. It then also learns from the unlabeled cases, at the voxels where it agrees with the base network. Those keep
what the base network knew, and cannot contradict the corrections.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shared.config.plan import Plan
from shared.datasets.case import Case
from shared.errors import InputError
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.models.model import Model
from shared.networks.averaging import average_networks
from shared.networks.segmenter import Segmenter
from shared.preprocessing.cache import preprocess_cases
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, PreprocessedCase, save_array
from shared.runtime.progress import ignore_progress, track_progress
from shared.training.loop import RunContext
from shared.training.stages import Stage
from shared.training.supervised import Trainer
from shared.training.target_config import TARGET_TRAINING_CONFIG
from target_site.adaptation.task import Task
from target_site.finetuning.partial_labels import ClassSets, train_with_class_sets
from target_site.finetuning.validation import (
    CONSENSUS_RECIPE,
    CORRECTIONS_ONLY_RECIPE,
    CorrectedCase,
    list_validation_patients,
    score_case,
    select_recipe,
    split_folds,
)

DEFAULT_STEP_COUNT = 240
"""For each fold."""
BASE_NAME = "base"

_CORRECTIONS_ONLY_STEP_FRACTION = 0.3
_FOLD_CALIBRATION_BATCH_COUNT = 16
_FINAL_CALIBRATION_BATCH_COUNT = 60
_UNLABELED_CASE_COUNT_RANGE = (4, 24)
_MAX_UNLABELED_VOXELS = 20_000_000
"""Limits the inference time: each fold segments every unlabeled case."""


@dataclass(frozen=True)
class FinetuningOutcome:
    """The network of each recipe, and the evidence for choosing among them.

    Attributes:
        networks: The average of the folds' networks, by recipe.
        held_out_dice: The mean over held-out cases, for `BASE_NAME` and each recipe.
        recipe: The recipe to keep. None rejects all.
    """

    networks: dict[str, Segmenter]
    held_out_dice: dict[str, float]
    recipe: str | None


def preprocess_unlabeled_cases(
    cases: Sequence[Case], plan: Plan, run: RunContext, problems: list[str]
) -> list[PreprocessedCase]:
    """Preprocess a random subset of `cases` whose size is limited. An unreadable case is added to `problems`."""
    min_case_count, max_case_count = _UNLABELED_CASE_COUNT_RANGE
    preprocessed_cases: list[PreprocessedCase] = []
    for index in track_progress(
        run.create_rng("unlabeled").permutation(len(cases)).tolist(), "Preparing scans", run.progress
    ):
        voxel_count = sum(math.prod(case.shape) for case in preprocessed_cases)
        if len(preprocessed_cases) < (max_case_count if voxel_count < _MAX_UNLABELED_VOXELS else min_case_count):
            directory = run.get_path(f"unlabeled {index}")
            try:
                preprocessed_cases += preprocess_cases([cases[index]], plan, directory, ignore_progress)
            except InputError as error:
                problems.append(str(error))
    return preprocessed_cases


def finetune_network(
    model: Model,
    corrected_cases: Sequence[CorrectedCase],
    unlabeled_cases: Sequence[PreprocessedCase],
    step_count: int,
    run: RunContext,
) -> FinetuningOutcome:
    """Train and score each recipe from `model.network`, for `step_count` steps in each fold.

    At least one of `corrected_cases` must be independent.
    """
    base_stage = Stage(key="base labels", label="Pseudo-labeling")
    pseudo_labeled_cases = Task(model, unlabeled_cases, run).labelled_by(model.network, base_stage).cases
    trainer = _FoldTrainer(model, pseudo_labeled_cases, ClassSets(len(model.plan.structures) + 1), run)
    fold_networks = defaultdict(list)
    dice: dict[str, list[float]] = defaultdict(list)
    folds = split_folds(corrected_cases, run.get_path("folds"))
    for number, fold in enumerate(folds, start=1):
        networks = trainer.train_fold(fold.training_cases, step_count, number)
        for name, network in {BASE_NAME: model.network, **networks}.items():
            predictor = SlidingWindowPredictor(network, run.device_context)
            held_out_cases = track_progress(fold.held_out_cases, f"Fold {number}: scoring {name}", run.progress)
            dice[name] += [score_case(predictor, case, model.cohort) for case in held_out_cases]
        for name, network in networks.items():
            fold_networks[name].append(network)
    patient_count = len(list_validation_patients(corrected_cases))
    # Slabs of one patient cannot show whether other patients suffer, so the base network joins the average.
    base_networks = [model.network] if patient_count == 1 else []
    averaged_networks = {
        name: average_networks([*networks, *base_networks]) for name, networks in fold_networks.items()
    }
    batch_count = max(_FOLD_CALIBRATION_BATCH_COUNT, min(step_count, _FINAL_CALIBRATION_BATCH_COUNT))
    for network in averaged_networks.values():
        trainer.calibrate_batch_norm(network, [corrected.case for corrected in corrected_cases], batch_count)
    recipe = select_recipe(dice[BASE_NAME], {name: dice[name] for name in averaged_networks}, patient_count)
    if recipe:  # The average itself has not been scored. It must at least beat the base on cases that it has learned.
        predictor = SlidingWindowPredictor(averaged_networks[recipe], run.device_context)
        fitted_dice = [score_case(predictor, case, model.cohort) for fold in folds for case in fold.held_out_cases]
        recipe = recipe if np.mean(fitted_dice) > np.mean(dice[BASE_NAME]) else None
    return FinetuningOutcome(
        averaged_networks,
        {name: float(np.mean(scores)) for name, scores in dice.items()},
        recipe,
    )


@dataclass(frozen=True)
class _FoldTrainer:
    model: Model
    pseudo_labeled_cases: Sequence[PreprocessedCase]
    """The unlabeled cases, with the base network's labels."""
    class_sets: ClassSets
    run: RunContext

    def train_fold(
        self, corrected_cases: Sequence[CorrectedCase], step_count: int, number: int
    ) -> dict[str, Segmenter]:
        """Return the network of each recipe. Without unlabeled cases, there is only one."""
        cases = [
            self.class_sets.encode_case(
                corrected.case, corrected.covered_classes, self.run.get_path(f"fold {number} labels {index}", ".npy")
            )
            for index, corrected in enumerate(corrected_cases)
        ]
        stage = Stage(key=f"fold {number} corrections", label=f"Fold {number}: corrections")
        first_step_count = math.ceil(_CORRECTIONS_ONLY_STEP_FRACTION * step_count)
        networks = {CORRECTIONS_ONLY_RECIPE: self._train_copy(self.model.network, cases, [], first_step_count, stage)}
        if self.pseudo_labeled_cases:
            network = networks[CORRECTIONS_ONLY_RECIPE]
            consensus_cases = self._label_by_consensus(network, number)
            stage = Stage(key=f"fold {number} consensus", label=f"Fold {number}: corrections and unlabeled scans")
            second_step_count = max(1, step_count - first_step_count)
            networks[CONSENSUS_RECIPE] = self._train_copy(network, cases, consensus_cases, second_step_count, stage)
        return networks

    def calibrate_batch_norm(self, network: Segmenter, cases: Sequence[PreprocessedCase], batch_count: int) -> None:
        """Estimate the statistics with equal weight on each of `cases` and of the unlabeled cases."""
        self.run.device_context.move_module_to_device(network)
        trainer = self._create_trainer(network, [*cases, *self.pseudo_labeled_cases])
        trainer.calibrate_batch_norm(batch_count, "calibration")

    def _train_copy(
        self,
        network: Segmenter,
        cases: Sequence[PreprocessedCase],
        consensus_cases: Sequence[PreprocessedCase],
        step_count: int,
        stage: Stage,
    ) -> Segmenter:
        network = self.run.device_context.move_module_to_device(network.copy())
        # The sampler draws cases uniformly, so the repeats give the corrections about half of the patches.
        repeat_count = max(1, round(len(consensus_cases) / len(cases)))
        trainer = self._create_trainer(network, [*cases] * repeat_count + [*consensus_cases])
        train_with_class_sets(trainer, self.class_sets, step_count, stage)
        self.calibrate_batch_norm(network, cases, _FOLD_CALIBRATION_BATCH_COUNT)
        return network

    def _label_by_consensus(self, network: Segmenter, number: int) -> list[PreprocessedCase]:
        stage = Stage(key=f"fold {number} pseudo-labels", label=f"Fold {number}: pseudo-labeling")
        relabeled_cases = Task(self.model, self.pseudo_labeled_cases, self.run).labelled_by(network, stage).cases
        consensus_cases = []
        for index, (case, relabeled_case) in enumerate(zip(self.pseudo_labeled_cases, relabeled_cases, strict=True)):
            base_targets = case.load_targets()
            targets = np.where(base_targets == relabeled_case.load_targets(), base_targets, np.uint8(IGNORED_CLASS))
            path = self.run.get_path(f"fold {number} consensus {index}", ".npy")
            consensus_cases.append(case.attach_label_map(save_array(path, targets)))
        return consensus_cases

    def _create_trainer(self, network: Segmenter, cases: Sequence[PreprocessedCase]) -> Trainer:
        return Trainer(network, cases, TARGET_TRAINING_CONFIG, self.model.cohort.variable_location_classes, self.run)
