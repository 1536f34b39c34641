"""The series that a SEG or RTSTRUCT is derived from: its acquired slices, and the references to them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.uid import UID, generate_uid

from shared.io.dicom.derived_objects import build_dataset
from shared.io.dicom.frames import open_dicom
from shared.io.dicom.pixels import SeriesLayout, read_layout
from shared.io.dicom.series import DicomSeries
from shared.io.validation import translate_read_errors

_REFERENCED_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")


def find_export_error(series: DicomSeries) -> str | None:
    """Return why a SEG or an RTSTRUCT cannot reference `series`, or None if both can."""
    if series.is_radiograph:
        return (
            "a DICOM SEG or RTSTRUCT needs ImagePositionPatient, which a radiograph lacks. Omit --format to get a PNG."
        )
    for path in series.files:
        with translate_read_errors(path.name):
            header = open_dicom(path, with_pixels=False)
            missing = [keyword for keyword in _REFERENCED_KEYWORDS if not header.get(keyword)]
        if missing:
            return (
                f"a DICOM SEG or RTSTRUCT must reference the {missing[0]} of {path.name}, which has none. "
                "Use --format nifti."
            )
    return None


@dataclass(frozen=True)
class SourceSeries:
    """The headers of a series for which `find_export_error` returns None.

    Attributes:
        header: The header of the first file.
        layout: The position of each acquired slice.
        slice_references: By slice index, the attributes that reference its image and frame.
        series_references: The items of a ReferencedSeriesSequence. There are several if each slice has its own UID.
    """

    header: Dataset
    layout: SeriesLayout
    slice_references: dict[int, dict[str, Any]]
    series_references: list[Dataset]

    @classmethod
    def from_series(cls, series: DicomSeries) -> "SourceSeries":
        """Read the headers of `series`, or raise InputError."""
        slice_references = {}
        instances_by_series: dict[UID, dict[UID, Dataset]] = {}
        with translate_read_errors(series.display_name):
            layout = read_layout(series)
            for path, slice_indices in layout.slice_indices.items():
                header = open_dicom(path, with_pixels=False)
                instance = {
                    "ReferencedSOPClassUID": header.SOPClassUID,
                    "ReferencedSOPInstanceUID": header.SOPInstanceUID,
                }
                is_multiframe = int(header.get("NumberOfFrames") or 1) > 1
                for frame_index, slice_index in slice_indices.items():
                    if slice_index not in slice_references:
                        frame_reference = {"ReferencedFrameNumber": frame_index + 1} if is_multiframe else {}
                        slice_references[slice_index] = instance | frame_reference
                        instances = instances_by_series.setdefault(header.SeriesInstanceUID, {})
                        instances[header.SOPInstanceUID] = build_dataset(**instance)
            first_header = open_dicom(series.files[0], with_pixels=False)
        series_references = [
            build_dataset(SeriesInstanceUID=series_uid, ReferencedInstanceSequence=list(instances.values()))
            for series_uid, instances in instances_by_series.items()
        ]
        return cls(first_header, layout, slice_references, series_references)

    @property
    def frame_of_reference_uid(self) -> UID:
        """The FrameOfReferenceUID. If it is absent, one that is derived from the SeriesInstanceUID."""
        return self.header.get("FrameOfReferenceUID") or generate_uid(entropy_srcs=[self.header.SeriesInstanceUID])

    def resample_to_slices(self, values: np.ndarray) -> np.ndarray:
        """Convert label values on the grid that `DicomSeries.read` returns to values on the acquired slices."""
        slice_stack = self.layout.geometry.slice_stack
        return slice_stack.resample_labels_to_slices(values) if slice_stack else values
