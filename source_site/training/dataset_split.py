"""Validating a labeled dataset, splitting it by patient, and preprocessing it for training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shared.config.options import TrainingOptions
from shared.config.plan import Plan
from shared.config.structure import Structure, StructureCode
from shared.datasets.case import Case
from shared.datasets.discovery import find_dataset
from shared.datasets.fingerprint import DatasetFingerprint, extract_dataset_fingerprint
from shared.errors import InputError, raise_input_errors
from shared.preprocessing.cache import preprocess_cases
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.progress import Progress
from source_site.validation.hold_out import select_held_out_patients


@dataclass(frozen=True)
class PreprocessedDataset:
    """The training and held-out cases, resampled and normalized according to `plan`."""

    plan: Plan
    cases: Sequence[PreprocessedCase]
    patients: Sequence[str]
    """The patient ID of each case."""
    held_out_patients: set[str]
    """The IDs of the held-out patients."""
    codes: Mapping[str, StructureCode]
    """By structure name. They are not in `plan`, so that changing one needs no retraining."""

    def get_subset(self, *, held_out: bool) -> tuple[list[PreprocessedCase], list[str]]:
        """Return the held-out or the training cases, and the patient ID of each."""
        indices = [
            index for index, patient in enumerate(self.patients) if (patient in self.held_out_patients) == held_out
        ]
        return [self.cases[index] for index in indices], [self.patients[index] for index in indices]


@dataclass(frozen=True)
class DatasetSplit:
    """A validated dataset's fingerprint, and the IDs of its held-out patients."""

    fingerprint: DatasetFingerprint
    held_out_patients: set[str]

    @classmethod
    def from_directory(cls, directory: Path, options: TrainingOptions, progress: Progress) -> "DatasetSplit":
        """Read and split the dataset in `directory`. Raises `InputError` if it has no labels or any invalid case."""
        dataset = find_dataset(directory, channels=options.channels, labels=options.labels)
        if dataset.labels is None:
            raise_input_errors(dataset.problems)
            skipped = "".join(f" Skipped {reason}." for reason in dataset.skipped[-3:])
            raise InputError(
                f"{directory} has no labels. Put them in labelsTr/ beside imagesTr/, or labels/ beside images/."
                f"{skipped}"
            )
        fingerprint = extract_dataset_fingerprint(dataset, progress)
        raise_input_errors(fingerprint.problems)
        case_names = [entry.case.name for entry in fingerprint.cases]
        patients = [entry.patient_id for entry in fingerprint.cases]
        return cls(fingerprint, select_held_out_patients(case_names, patients, options.held_out_cases, options.seed))

    @property
    def cases_by_name(self) -> dict[str, Case]:
        """The files of every case, held out or not."""
        return {entry.case.name: entry.case for entry in self.fingerprint.cases}

    @property
    def training_fingerprint(self) -> DatasetFingerprint:
        """The fingerprint without the held-out patients' cases."""
        training_entries = tuple(
            entry for entry in self.fingerprint.cases if entry.patient_id not in self.held_out_patients
        )
        return replace(self.fingerprint, cases=training_entries)

    def preprocess(self, plan: Plan, cache_directory: Path, progress: Progress) -> PreprocessedDataset:
        """Preprocess every case. Structures are matched by name, because a federated plan's label values may differ."""
        local_values = {name: value for value, name in self.fingerprint.labels.items()}
        local_structures = tuple(
            Structure(structure.name, local_values[structure.name]) for structure in plan.structures
        )
        local_plan = replace(plan, structures=local_structures)
        entries = self.fingerprint.cases
        cases = preprocess_cases([entry.case for entry in entries], local_plan, cache_directory, progress)
        patients = [entry.patient_id for entry in entries]
        return PreprocessedDataset(plan, cases, patients, self.held_out_patients, self.fingerprint.codes)
