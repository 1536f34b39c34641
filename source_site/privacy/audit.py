"""The membership inference audit: the AUC of each attack's stored scores. This module does not import torch."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from protocol.bundle.manifest import AuditResult
from protocol.bundle.signature import compute_sha256
from shared.errors import SiteError
from shared.metrics.auc import compute_auc_interval, compute_stratified_auc
from shared.models.store import StoredModel
from shared.storage.digests import compute_cache_key
from shared.storage.schemas import StrictSchema, read_json

PATIENTS_FILENAME = "patients.json"


class PatientEntry(StrictSchema):
    """One patient's cases, and the score that each attack assigned to the patient."""

    case_names: Annotated[tuple[str, ...], Field(alias="cases")]
    is_held_out: Annotated[bool, Field(alias="held_out")]
    attack_scores: dict[str, float]


class PatientRecord(StrictSchema):
    """The patients that a model was trained and audited on. It contains case names, so it never leaves the site."""

    format: Literal[1] = 1
    model_files_digest: Annotated[str, Field(alias="model_files")]
    """A digest of the files that the attacks were run on."""
    patients: tuple[PatientEntry, ...]


def compute_model_files_digest(files: Mapping[str, bytes]) -> str:
    """Return a digest of the files' names and contents. It is stored, so the algorithm must not change."""
    return compute_cache_key(sorted((name, compute_sha256(data)) for name, data in files.items()))


def run_membership_audit(model: StoredModel, files: Mapping[str, bytes]) -> tuple[AuditResult, ...]:
    """Return each attack's result, or an empty tuple if no patient was held out.

    Raises:
        SiteError: If `files` are not the files that the attacks were run on.
    """
    record = read_json(model.folder / PATIENTS_FILENAME, PatientRecord, SiteError)
    if record.model_files_digest != compute_model_files_digest(files):
        raise SiteError(
            f"The files in {model.folder} have changed since they were trained. Restore them, or train again."
        )
    scored_patients = [patient for patient in record.patients if patient.attack_scores]
    if not scored_patients:
        return ()
    member_count = sum(not patient.is_held_out for patient in scored_patients)
    return _evaluate_attacks([scored_patients], member_count, len(scored_patients) - member_count)


def evaluate_fold_attacks(folds: Sequence[Sequence[PatientEntry]]) -> tuple[AuditResult, ...]:
    """Return each attack's result over a cross-validation. Each of `folds` has every patient's scores for one model.

    A member is compared only with the held-out patients of the same model, because scores of different models are
    not exchangeable. A patient is a member in all folds but one, and those scores are correlated, so the interval
    counts each patient once as a member and once as a non-member.
    """
    patient_count = len(folds[0])
    return _evaluate_attacks(folds, patient_count, patient_count, fold_count=len(folds))


def _evaluate_attacks(
    strata: Sequence[Sequence[PatientEntry]], member_count: int, held_out_count: int, fold_count: int | None = None
) -> tuple[AuditResult, ...]:
    results = []
    for attack in strata[0][0].attack_scores:
        auc = compute_stratified_auc([_split_scores(attack, patients) for patients in strata])
        lower_bound, upper_bound = compute_auc_interval(auc, member_count, held_out_count)
        result = AuditResult(
            attack=attack,
            auc=round(auc, 3),
            auc_lower_bound=round(lower_bound, 3),
            auc_upper_bound=round(upper_bound, 3),
            member_count=member_count,
            held_out_count=held_out_count,
            fold_count=fold_count,
        )
        results.append(result)
    return tuple(results)


def _split_scores(attack: str, patients: Sequence[PatientEntry]) -> tuple[list[float], list[float]]:
    """Return the scores of the members, and of the held-out patients."""
    return (
        [patient.attack_scores[attack] for patient in patients if not patient.is_held_out],
        [patient.attack_scores[attack] for patient in patients if patient.is_held_out],
    )
