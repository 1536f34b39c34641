"""Serializing a trained model: the three releasable files, and the patient record that stays at the site."""

from collections import defaultdict
from collections.abc import Mapping

import safetensors.numpy

from shared.models.format import BANK_FILENAME, METADATA_FILENAME, WEIGHTS_FILENAME, ModelMetadata
from shared.models.model import Model
from shared.models.weights import serialize_weights
from shared.training.loop import RunContext
from source_site.privacy.audit import PatientEntry, PatientRecord, compute_model_files_digest
from source_site.privacy.membership_attacks import compute_attack_scores
from source_site.training.dataset_split import PreprocessedDataset


def serialize_model(model: Model, metadata: ModelMetadata) -> dict[str, bytes]:
    """Return the contents of the metadata, weights and mixture bank files, by file name."""
    return {
        METADATA_FILENAME: metadata.to_bytes(),
        WEIGHTS_FILENAME: serialize_weights(model.network, model.auxiliary_networks),
        BANK_FILENAME: safetensors.numpy.save(model.bank.to_arrays()),
    }


def build_patient_record(
    model: Model, model_files: Mapping[str, bytes], dataset: PreprocessedDataset, run: RunContext
) -> bytes:
    """Return the contents of patients.json, with membership inference scores if any patient is held out.

    The attacks run now because they need the scans. `source release` later evaluates their scores.
    """
    entries = build_patient_entries(model, dataset, run)
    return PatientRecord(model_files_digest=compute_model_files_digest(model_files), patients=entries).to_bytes()


def build_patient_entries(model: Model, dataset: PreprocessedDataset, run: RunContext) -> tuple[PatientEntry, ...]:
    """Return each patient's case names and, if any patient is held out, the attacks' scores."""
    attack_scores = {}
    if dataset.held_out_patients:
        attack_scores = compute_attack_scores(model, dataset.cases, dataset.patients, run.device_context, run.progress)
    case_names_by_patient = defaultdict(list)
    for case, patient in zip(dataset.cases, dataset.patients, strict=True):
        case_names_by_patient[patient].append(case.name)
    return tuple(
        PatientEntry(
            case_names=tuple(case_names),
            is_held_out=patient in dataset.held_out_patients,
            attack_scores=attack_scores.get(patient, {}),
        )
        for patient, case_names in case_names_by_patient.items()
    )
