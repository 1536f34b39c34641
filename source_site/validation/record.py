"""A site's stored cross-validations, and what a release may state of them. This module does not import torch."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from protocol.bundle.manifest import AuditResult, CrossValidatedDice
from protocol.site.directory import Site
from shared.errors import SiteError
from shared.metrics.evaluation import Evaluation
from shared.storage.schemas import StrictSchema, read_json
from shared.storage.versioned_store import VersionedDirectoryStore

RECORD_FILENAME = "validation.json"
PAGE_FILENAME = "validation.html"


class ValidatedPatient(StrictSchema):
    """One patient's cases, and the fold that held them out, from 1."""

    case_names: Annotated[tuple[str, ...], Field(alias="cases")]
    fold_number: Annotated[int, Field(alias="fold")]


class ValidationRecord(StrictSchema):
    """The schema of validation.json. It contains case names, so it never leaves the site."""

    format: Literal[1] = 1
    fold_count: Annotated[int, Field(alias="folds")]
    patients: tuple[ValidatedPatient, ...]
    evaluation: Evaluation
    audit: tuple[AuditResult, ...] = Field(min_length=1)

    def pool_dice(self, min_patient_count: int) -> CrossValidatedDice | None:
        """Return each structure's mean Dice over the patients, omitting any mean of fewer than `min_patient_count`."""
        if len(self.patients) < min_patient_count:
            return None
        structure_dice = {}
        for name in self.evaluation.structures:
            patient_dice = [fmean(dice) for patient in self.patients if (dice := self._list_dice(patient, name))]
            if len(patient_dice) >= min_patient_count:
                structure_dice[name] = round(fmean(patient_dice))
        return CrossValidatedDice(
            fold_count=self.fold_count, patient_count=len(self.patients), structure_dice=structure_dice
        )

    def _list_dice(self, patient: ValidatedPatient, structure_name: str) -> list[float]:
        cases = (self.evaluation.cases.get(case_name, {}) for case_name in patient.case_names)
        return [case[structure_name].dice for case in cases if structure_name in case]


def read_validations(site: Site, training_job_id: str) -> dict[Path, ValidationRecord]:
    """Return the validations of the data and recipe with the digest `training_job_id`, by directory, oldest first."""
    store = _get_store(site, training_job_id)
    directories = map(store.get_path, store.list_versions())
    return {directory: read_json(directory / RECORD_FILENAME, ValidationRecord, SiteError) for directory in directories}


def add_validation(site: Site, training_job_id: str, files: Mapping[str, bytes]) -> Path:
    """Store `files` atomically as the latest validation of `training_job_id`, and return their directory."""
    store = _get_store(site, training_job_id)
    store.root.parent.mkdir(mode=0o700, exist_ok=True)
    return store.get_path(store.append(lambda _: files))


def find_releasable_dice(site: Site, training_job_id: str) -> CrossValidatedDice | None:
    """Return the Dice of the latest validation of `training_job_id`, pooled over the policy's minimum."""
    records = list(read_validations(site, training_job_id).values())
    return records[-1].pool_dice(site.read_settings().policy.min_patient_count) if records else None


def _get_store(site: Site, training_job_id: str) -> VersionedDirectoryStore:
    return VersionedDirectoryStore(site.root / "validations" / training_job_id)
