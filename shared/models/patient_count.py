"""The number of a target site's patients that a model learned from, which the release policy checks on export."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field
from scipy.cluster.hierarchy import DisjointSet

from shared.datasets.case import Case
from shared.errors import SiteError
from shared.models.store import StoredModel
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.storage.schemas import StrictSchema, read_json

PATIENT_COUNT_FILENAME = "patient-count.json"


class PatientCountRecord(StrictSchema):
    """The schema of patient-count.json, in the directory of an adapted model."""

    format: Literal[1] = 1
    patient_count: Annotated[int, Field(alias="patients", ge=1)]


def count_patients(cases: Sequence[Case], preprocessed_cases: Sequence[PreprocessedCase]) -> int:
    """Return the number of patients. Cases with equal voxels or with one DICOM patient ID count once."""
    patients = DisjointSet()
    for case, preprocessed_case in zip(cases, preprocessed_cases, strict=True):
        voxel_digest = hashlib.sha256(preprocessed_case.load_image()[:, ::2, ::2, ::2].tobytes()).hexdigest()
        patients.add(voxel_digest)
        for series in case.dicom_series:
            if series.patient_key:
                patients.add(series.patient_key)
                patients.merge(voxel_digest, series.patient_key)
    return int(patients.n_subsets)


def build_patient_count_file(patient_count: int) -> dict[str, bytes]:
    """Return the file to store with a model that learned from `patient_count` patients of a target site."""
    return {PATIENT_COUNT_FILENAME: PatientCountRecord(patient_count=patient_count).to_bytes()}


def read_patient_count(model: StoredModel) -> int | None:
    """Return the count that was stored with `model`, or None if there is none."""
    path = model.folder / PATIENT_COUNT_FILENAME
    return read_json(path, PatientCountRecord, SiteError).patient_count if path.exists() else None
