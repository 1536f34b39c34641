"""The patients that `train` holds out, to measure Dice and as non-members for the membership inference audit."""

from collections.abc import Mapping, Sequence

import numpy as np

from shared.config.cohort import HeldOutDice
from shared.config.plan import Plan
from shared.errors import InputError

MIN_AUDITED_COHORT_SIZE = 30
_PATIENTS_PER_HELD_OUT_PATIENT = 5
_PATIENT_COUNT_KEY = "held_out_patients"
_DICE_KEY_PREFIX = "held_out_dice/"


def select_held_out_patients(
    case_names: Sequence[str], patients: Sequence[str], held_out_case_names: Sequence[str], seed: int
) -> set[str]:
    """Return the patients of `held_out_case_names` or, if it is empty, a random 20% of a cohort of 30 or more.

    `patients` gives each case's patient ID. By default, no patient of a smaller cohort is held out.
    """
    patients_by_case = dict(zip(case_names, patients, strict=True))
    all_patients = sorted(set(patients))
    for name in held_out_case_names:
        if name not in patients_by_case:
            raise InputError(f"There is no case {name!r} to hold out. Expected a case name such as {case_names[0]!r}.")
    if held_out_case_names:
        held_out_patients = {patients_by_case[name] for name in held_out_case_names}
        if len(held_out_patients) == len(all_patients):
            raise InputError(
                f"hold_out covers all {len(all_patients)} patient(s), which leaves none to train on. "
                "Hold out fewer cases."
            )
        return held_out_patients
    if len(all_patients) < MIN_AUDITED_COHORT_SIZE:
        return set()
    held_out_count = len(all_patients) // _PATIENTS_PER_HELD_OUT_PATIENT
    return set(np.random.default_rng(seed).permutation(all_patients)[:held_out_count].tolist())


def convert_dice_to_metrics(dice: HeldOutDice, plan: Plan) -> dict[str, float]:
    """Return `dice` as the entries of `Provenance.metrics`, which stay at the site."""
    scores = zip(plan.structures, dice.structure_dice, strict=True)
    return {_PATIENT_COUNT_KEY: dice.patient_count} | {
        _DICE_KEY_PREFIX + structure.name: score for structure, score in scores if score is not None
    }


def parse_dice_metrics(metrics: Mapping[str, float], plan: Plan) -> HeldOutDice | None:
    """Invert `convert_dice_to_metrics`. Return None if `metrics` has no held-out Dice."""
    if _PATIENT_COUNT_KEY not in metrics:
        return None
    scores = (metrics.get(_DICE_KEY_PREFIX + structure.name) for structure in plan.structures)
    patient_count = round(metrics[_PATIENT_COUNT_KEY])
    return HeldOutDice(patient_count, tuple(None if score is None else round(score) for score in scores))
