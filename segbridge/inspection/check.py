"""`check`: a summary of a dataset, with every problem in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segbridge.inspection.compatibility import CompatibilityReport, check_model_compatibility
from segbridge.inspection.contact_sheet import ContactSheet
from shared.config.options import LabelSelection
from shared.datasets.discovery import Dataset, find_dataset
from shared.datasets.fingerprint import DatasetFingerprint, extract_dataset_fingerprint
from shared.models.format import ModelMetadata
from shared.runtime.progress import Progress

_MAX_TYPICAL_CHANNEL_COUNT = 4


@dataclass(frozen=True)
class LabelSummary:
    """A structure, its label value, and the number of cases that have it."""

    name: str
    value: int
    cases: int


@dataclass(frozen=True)
class DataSummary:
    """The result of `check`.

    Attributes:
        cases: The number of readable cases.
        patients: The number of distinct patients among them.
        channels: The channel names.
        labels: The structures that occur.
        median_shape: The median voxel count along each native axis.
        median_spacing_mm: The median voxel size. Empty for raster images, which have no physical spacing.
        skipped: The files that are not scans, each with the reason.
        problems: The errors that prevent the use of a case or of the dataset.
        fits_model: Whether the scans are compatible with the model. None without one; False if no case is readable.
        warnings: The findings that do not prevent use.
        sheet: The contact sheet, if one was written.
    """

    cases: int
    patients: int
    channels: tuple[str, ...]
    labels: tuple[LabelSummary, ...]
    median_shape: tuple[int, ...]
    median_spacing_mm: tuple[float, ...]
    skipped: tuple[str, ...]
    problems: tuple[str, ...]
    fits_model: bool | None
    warnings: tuple[str, ...]
    sheet: Path | None


def summarize_dataset(
    data: Path,
    *,
    channels: Sequence[str],
    labels: LabelSelection | None,
    model: ModelMetadata | None,
    sheet: Path | None,
    progress: Progress,
) -> DataSummary:
    """Read every case under `data`, compare it with `model` if given, and write the contact sheet `sheet` if given."""
    dataset = find_dataset(data, channels=channels, labels=labels, model_channels=model.plan.channels if model else ())
    contact_sheet = ContactSheet(sheet, [case.name for case in dataset.cases]) if sheet else None
    fingerprint = extract_dataset_fingerprint(dataset, progress, contact_sheet.add_case if contact_sheet else None)
    if contact_sheet:
        contact_sheet.write(fingerprint.labels)

    compatibility = CompatibilityReport(problems=(), warnings=())
    is_compatible = None
    if model:
        compatibility = check_model_compatibility(fingerprint.cases, model.plan, model.cohort)
        is_compatible = bool(fingerprint.cases) and not (compatibility.problems or compatibility.warnings)
    shapes = [case.geometry.shape for case in fingerprint.cases]
    spacings = [case.geometry.spacing for case in fingerprint.cases if case.geometry.has_physical_spacing]
    return DataSummary(
        cases=len(fingerprint.cases),
        patients=fingerprint.patient_count,
        channels=fingerprint.channels,
        labels=tuple(
            LabelSummary(name, value, sum(value in case.label_values for case in fingerprint.cases))
            for value, name in fingerprint.labels.items()
        ),
        median_shape=tuple(np.median(shapes, axis=0).round().astype(int).tolist()) if shapes else (),
        median_spacing_mm=tuple(np.median(spacings, axis=0).round(3).tolist()) if spacings else (),
        skipped=dataset.skipped,
        problems=(*fingerprint.problems, *compatibility.problems),
        fits_model=is_compatible,
        warnings=(
            *_collect_label_warnings(dataset, fingerprint),
            *_collect_scan_warnings(fingerprint),
            *compatibility.warnings,
        ),
        sheet=sheet,
    )


def _collect_label_warnings(dataset: Dataset, fingerprint: DatasetFingerprint) -> list[str]:
    if dataset.labels is None:
        return []
    warnings = list(dataset.labels.warnings)
    for case_fingerprint in fingerprint.cases:
        case = case_fingerprint.case
        warnings += [
            f"case {case.name}: {overlap.voxel_count} voxel(s) of {dataset.labels.get_name(overlap.value)!r} overlap "
            f"the smaller {dataset.labels.get_name(overlap.smaller_value)!r}, and were moved to it. "
            "To keep a structure whole, select it with --label and omit the other."
            for overlap in case_fingerprint.overlaps
        ]
        if case.label and case.label.is_thresholded:
            warnings.append(f"case {case.name}: its mask has interpolated edges, and was thresholded at 128.")
    return warnings


def _collect_scan_warnings(fingerprint: DatasetFingerprint) -> list[str]:
    warnings = []
    for case_fingerprint in fingerprint.cases:
        case = case_fingerprint.case
        if case.dicom_series and (problem := case.dicom_series[0].find_export_error()):
            warnings.append(f"case {case.name}: it cannot get a DICOM SEG, RTSTRUCT or SR: {problem}")
        if len(case.images) > _MAX_TYPICAL_CHANNEL_COUNT and not (case.channel_names or case.label):
            warnings.append(
                f"case {case.name}: {len(case.images)} files that end in _0000, _0001 and so on are read as its "
                "channels. If they are separate cases, rename them."
            )
    return warnings
