"""The dataset fingerprint: the properties that a plan is derived from, and every problem in the data."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from shared.config.structure import MAX_STRUCTURES, StructureCode
from shared.config.validation import MAX_NAME_LENGTH, is_valid_name
from shared.datasets.case import Case, collect_case_errors
from shared.datasets.discovery import Dataset
from shared.datasets.reading import read_labels, read_scan
from shared.errors import InputError
from shared.io.labels.compositing import Overlap
from shared.io.orientation import Orientation
from shared.io.scan import Geometry, LabelMap, Scan
from shared.runtime.progress import Progress, track_progress

CaseCallback = Callable[[str, Scan, LabelMap | None], None]


@dataclass(frozen=True)
class CaseFingerprint:
    """The properties of one readable case.

    Attributes:
        case: The case.
        geometry: The native grid.
        channel_count: The number of selected channels.
        label_values: The label values that occur, without the background.
        body_size_mm: The longest side of the bounding box of the voxels above the minimum intensity.
        patient: An identifier that is equal for copies of one scan, and for the series of one DICOM patient.
        overlaps: The voxels that were in several structures.
    """

    case: Case
    geometry: Geometry
    channel_count: int
    label_values: tuple[int, ...]
    body_size_mm: float
    patient_id: str
    overlaps: tuple[Overlap, ...] = ()


@dataclass(frozen=True)
class DatasetFingerprint:
    """The properties of a dataset.

    Attributes:
        cases: The readable cases.
        channels: The most common channel names.
        labels: The name of each label value that occurs.
        problems: The error messages of discovery, reading and validation.
        codes: The coded concept of each of `labels` that has one, by name.
    """

    cases: tuple[CaseFingerprint, ...]
    channels: tuple[str, ...]
    labels: dict[int, str]
    problems: tuple[str, ...]
    codes: dict[str, StructureCode] = field(default_factory=dict)

    @property
    def patient_count(self) -> int:
        """The number of distinct patients."""
        return len({fingerprint.patient_id for fingerprint in self.cases})


def extract_dataset_fingerprint(
    dataset: Dataset, progress: Progress, on_case_read: CaseCallback | None = None
) -> DatasetFingerprint:
    """Read every case once. `on_case_read` is called with the name, scan and labels of each readable case."""
    fingerprints: list[CaseFingerprint] = []
    problems = list(dataset.problems)
    for case in track_progress(dataset.cases, "Checking scans", progress):
        with collect_case_errors(case.name, problems):
            fingerprints.append(_extract_case_fingerprint(case, on_case_read))

    channel_name_counts = Counter(map(_get_channel_names, fingerprints))
    channels = channel_name_counts.most_common(1)[0][0] if fingerprints else ()
    for fingerprint in fingerprints:
        if (case_channels := _get_channel_names(fingerprint)) != channels:
            problems.append(
                f"case {fingerprint.case.name}: it has the channels {', '.join(case_channels)}, but the others have "
                f"{', '.join(channels)}. Give every case the same channels, or select some with --channel."
            )
    if channels == ("channel_0",):
        channels = (_join_modalities(fingerprints) or channels[0],)
    label_names = {}
    codes = {}
    if dataset.labels and fingerprints:
        present_values = sorted({value for fingerprint in fingerprints for value in fingerprint.label_values})
        label_names = {value: dataset.labels.get_name(value) for value in present_values}
        codes = {name: code for value, name in label_names.items() if (code := dataset.labels.get_code(value))}
        problems += _find_label_problems(label_names, channels)
        problems += [
            f"No case has the label {name!r} (value {value}). Check --label against the data."
            for value, name in dataset.labels.selected_names.items()
            if value not in label_names
        ]
    return DatasetFingerprint(_merge_patient_ids(fingerprints), channels, label_names, tuple(problems), codes)


def _extract_case_fingerprint(case: Case, on_case_read: CaseCallback | None) -> CaseFingerprint:
    scan = read_scan(case)
    labels = read_labels(case.label, reference_geometry=scan.geometry) if case.label else None
    if labels and labels.ignored_mask is not None and labels.ignored_mask.all():
        raise InputError("every voxel has the ignore label. Annotate part of it, or remove the case.")
    if case.label and labels and labels.is_thresholded:
        case = replace(case, label=replace(case.label, is_thresholded=True))
    if on_case_read:
        on_case_read(case.name, scan, labels)
    # In a canonical orientation, the digest of the voxels does not depend on the file's name, format or axis order.
    orientation = Orientation.from_geometry(scan.geometry, np.eye(3))
    subsampled_voxels = np.stack([orientation.apply(channel)[::2, ::2, ::2] for channel in scan.voxels])
    subsampled_spacing = 2 * orientation.transform_geometry(scan.geometry).spacing
    return CaseFingerprint(
        case=case,
        geometry=scan.geometry,
        channel_count=len(scan.voxels),
        label_values=tuple(labels.list_values()) if labels else (),
        body_size_mm=_measure_body_size(subsampled_voxels[0], subsampled_spacing),
        patient_id=hashlib.sha256(subsampled_voxels.tobytes()).hexdigest(),
        overlaps=labels.overlaps if labels else (),
    )


def _measure_body_size(volume: np.ndarray, spacing: np.ndarray) -> float:
    body_mask = volume != np.fmin.reduce(volume, axis=None)
    slice_counts = [np.count_nonzero(body_mask.any(axis=other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
    return float((spacing * slice_counts).max())


def _merge_patient_ids(fingerprints: list[CaseFingerprint]) -> tuple[CaseFingerprint, ...]:
    """Give one `patient` to all cases that are linked by equal voxels or by a DICOM patient ID."""
    patient_ids = DisjointSet(fingerprint.patient_id for fingerprint in fingerprints)
    for fingerprint in fingerprints:
        for series in fingerprint.case.dicom_series:
            if series.patient_key:
                patient_ids.add(series.patient_key)
                patient_ids.merge(fingerprint.patient_id, series.patient_key)
    return tuple(replace(fingerprint, patient_id=patient_ids[fingerprint.patient_id]) for fingerprint in fingerprints)


def _join_modalities(fingerprints: list[CaseFingerprint]) -> str:
    """Return "CT" or "CT or MR" if every case is a DICOM series with a modality, and otherwise an empty string."""
    modalities = set()
    for fingerprint in fingerprints:
        series_list = fingerprint.case.dicom_series
        modalities.add(series_list[0].modality if series_list else "")
    return " or ".join(sorted(modalities))[:MAX_NAME_LENGTH] if all(map(is_valid_name, modalities)) else ""


def _get_channel_names(fingerprint: CaseFingerprint) -> tuple[str, ...]:
    if len(fingerprint.case.channel_names) == fingerprint.channel_count:
        return fingerprint.case.channel_names
    return tuple(f"channel_{index}" for index in range(fingerprint.channel_count))


def _find_label_problems(label_names: dict[int, str], channels: tuple[str, ...]) -> list[str]:
    problems = [
        f"The name {name!r} must be 1 to {MAX_NAME_LENGTH} printable characters. Rename it in dataset.json, "
        "or with --label."
        for name in (*label_names.values(), *channels)
        if not is_valid_name(name)
    ]
    problems += [
        f"{value_count} label values have the same name, {name!r}. Give each a unique name in dataset.json."
        for name, value_count in Counter(label_names.values()).items()
        if value_count > 1
    ]
    if not label_names:
        problems.append("Every label file is empty, expected at least one structure. Check the label export.")
    if len(label_names) > MAX_STRUCTURES:
        problems.append(
            f"The labels have {len(label_names)} values, expected at most {MAX_STRUCTURES}. "
            "Check that the label files are not images, or select structures with --label."
        )
    return problems
