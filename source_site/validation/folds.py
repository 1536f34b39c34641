"""Dividing patients into the folds of a cross-validation."""

from collections.abc import Sequence

import numpy as np

from shared.errors import InputError

DEFAULT_FOLD_COUNT = 5


def assign_folds(patients: Sequence[str], fold_count: int | None, seed: int) -> list[set[str]]:
    """Return a random partition of the distinct `patients`, in folds whose sizes differ by at most one.

    By default there are five folds, or one for each patient of a smaller cohort.

    Raises:
        InputError: There are fewer than two patients, or fewer patients than `fold_count`.
    """
    distinct_patients = sorted(set(patients))
    patient_count = len(distinct_patients)
    if patient_count < 2:
        raise InputError(f"Cross-validation needs 2 patients or more, got {patient_count}. Add labeled scans.")
    if fold_count and fold_count > patient_count:
        raise InputError(f"folds must be at most the number of patients, {patient_count}, got {fold_count}.")
    shuffled_patients = np.random.default_rng(seed).permutation(distinct_patients)
    folds = np.array_split(shuffled_patients, fold_count or min(DEFAULT_FOLD_COUNT, patient_count))
    return [set(fold.tolist()) for fold in folds]
