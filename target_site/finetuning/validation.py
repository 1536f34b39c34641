"""Cross-validation on the corrected cases: their folds, their Dice, and the choice of a recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shared.config.cohort import CohortStatistics
from shared.inference.predictor import Predictor
from shared.metrics.segmentation import compute_dice_by_class
from shared.postprocessing.connected_components import keep_largest_components
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, PreprocessedCase, save_array

CONSENSUS_RECIPE = "consensus"
CORRECTIONS_ONLY_RECIPE = "corrections-only"

_MAX_FOLD_COUNT = 3
_MAX_HELD_OUT_PATIENT_COUNT = 12
_SLAB_COUNT = 4
_MIN_CORRECTIONS_ONLY_ADVANTAGE = 0.5
_MIN_DICE_GAIN = 0.1
"""Any training changes the held-out Dice by a few hundredths, even on labels that contradict each other."""


@dataclass(frozen=True, eq=False)
class CorrectedCase:
    """A preprocessed scan with a reader's labels.

    Attributes:
        case: Its label map has only `covered_classes`, background and IGNORED_CLASS.
        covered_classes: The class indices of the structures that the reader annotated.
        patient_key: Equal for the scans of one patient.
        is_independent: False if the labels are this release's own output, accepted without an edit. Any change of
            the model lowers its Dice against them, so they are learned but not used for validation.
    """

    case: PreprocessedCase
    covered_classes: tuple[int, ...]
    patient_key: str
    is_independent: bool = True


@dataclass(frozen=True)
class Fold:
    """The labels that one network learns from, and those that it is scored on."""

    training_cases: Sequence[CorrectedCase]
    held_out_cases: Sequence[CorrectedCase]


def list_validation_patients(cases: Sequence[CorrectedCase]) -> list[str]:
    """Return the keys of the latest 12 patients who have an independent label. `cases` is oldest first."""
    return list(dict.fromkeys(case.patient_key for case in cases if case.is_independent))[-_MAX_HELD_OUT_PATIENT_COUNT:]


def split_folds(cases: Sequence[CorrectedCase], directory: Path) -> list[Fold]:
    """Return up to three folds by patient. A single patient's scans are split into alternating slabs instead."""
    patient_keys = list_validation_patients(cases)
    if len(patient_keys) == 1:
        other_cases = [case for case in cases if case.patient_key not in patient_keys]
        halves = [
            _split_into_slabs(case, directory / f"slabs-{index}")
            for index, case in enumerate(cases)
            if case.patient_key in patient_keys
        ]
        return [
            Fold(
                [*other_cases, *(pair[index] for pair in halves)],
                [pair[1 - index] for pair in halves if pair[0].is_independent],
            )
            for index in range(2)
        ]
    fold_count = min(_MAX_FOLD_COUNT, len(patient_keys))
    return [
        Fold(
            [case for case in cases if case.patient_key not in held_out_keys],
            [case for case in cases if case.patient_key in held_out_keys and case.is_independent],
        )
        for held_out_keys in (patient_keys[index::fold_count] for index in range(fold_count))
    ]


def score_case(predictor: Predictor, corrected_case: CorrectedCase, cohort: CohortStatistics) -> float:
    """Return the mean Dice over the covered structures, on the annotated voxels of the working grid.

    A structure that is in neither the prediction nor the label scores 100.
    """
    case = corrected_case.case
    raw_label_map = predictor.predict_label_map(case.load_image(), case.spacing[0])
    label_map = keep_largest_components(raw_label_map, cohort, case.spacing)
    targets = case.load_targets()
    is_annotated = targets != IGNORED_CLASS
    dice = compute_dice_by_class(label_map[is_annotated], targets[is_annotated], len(cohort.structures))
    return float(np.nan_to_num(dice[np.array(corrected_case.covered_classes) - 1], nan=100.0).mean())


def select_recipe(
    base_dice: Sequence[float], recipe_dice: Mapping[str, Sequence[float]], patient_count: int
) -> str | None:
    """Return the recipe to keep, or None if that one does not improve the mean held-out Dice.

    Corrected cases are few and are usually the worst, so they can hide that a network without unlabeled scans
    forgets the other cases. That recipe must therefore win on every case of at least three patients.
    """
    recipe = CONSENSUS_RECIPE if CONSENSUS_RECIPE in recipe_dice else CORRECTIONS_ONLY_RECIPE
    if recipe_dice.keys() >= {CONSENSUS_RECIPE, CORRECTIONS_ONLY_RECIPE} and patient_count >= _MAX_FOLD_COUNT:
        advantages = np.subtract(recipe_dice[CORRECTIONS_ONLY_RECIPE], recipe_dice[CONSENSUS_RECIPE])
        if advantages.min() > 0 and advantages.mean() > _MIN_CORRECTIONS_ONLY_ADVANTAGE:
            recipe = CORRECTIONS_ONLY_RECIPE
    return recipe if np.mean(recipe_dice[recipe]) > np.mean(base_dice) + _MIN_DICE_GAIN else None


def _split_into_slabs(corrected_case: CorrectedCase, directory: Path) -> list[CorrectedCase]:
    """Return two copies with complementary annotated voxels: slabs 1 and 3 of the structures' extent, and 2 and 4."""
    targets = corrected_case.case.load_targets()
    is_annotated = targets != IGNORED_CLASS
    is_foreground = is_annotated & (targets > 0)
    indices_by_axis = [
        (axis, np.flatnonzero(mask.any(axis=tuple({0, 1, 2} - {axis}))))
        for mask in (is_foreground, is_annotated)
        for axis in range(3)
    ]
    # Slices are split where there are enough of them, and otherwise rows or columns.
    axis, indices = max(indices_by_axis, key=lambda entry: min(len(entry[1]), _SLAB_COUNT))
    slab_starts = [slab[0] for slab in np.array_split(indices, min(len(indices), _SLAB_COUNT))[1:]]
    parities = np.searchsorted(slab_starts, np.arange(targets.shape[axis]), side="right") % 2
    halves = []
    for parity in range(2):
        half = np.array(targets)
        np.moveaxis(half, axis, 0)[parities != parity] = IGNORED_CLASS
        if len(indices) < 2:  # A single annotated voxel.
            half = targets
        case = corrected_case.case.attach_label_map(save_array(directory / f"{parity}.npy", half))
        halves.append(replace(corrected_case, case=case))
    return halves
