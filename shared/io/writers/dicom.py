"""The output formats that reference the scan's DICOM series: SEG and RTSTRUCT."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shared.config.structure import Structure
from shared.errors import InputError
from shared.io.dicom.series import DicomSeries
from shared.io.result_summary import ResultSummary
from shared.io.scan import LabelMap
from shared.io.writers.base import SegmentationWriter

if TYPE_CHECKING:
    from shared.io.volume import Volume


class DicomObjectWriter(SegmentationWriter):
    """The base class of the writers whose output joins the scan's study, and can have a measurement report."""

    def select_suffix(self, image: "Volume") -> str:
        """Accept only a DICOM series that has slice positions and the UIDs that the object references."""
        if message := _require_series(image).find_export_error():
            raise InputError(message)
        return self.suffixes[0]


class DicomSegWriter(DicomObjectWriter):
    """Writes a binary Segmentation object."""

    suffixes = (".dcm",)

    def encode_labels(
        self, labels: LabelMap, image: "Volume", structures: Sequence[Structure], summary: ResultSummary
    ) -> bytes:
        """Store one segment for each structure that occurs, on the acquired slices."""
        from shared.io.dicom.seg_writing import encode_seg  # Slow to import.

        return encode_seg(labels.voxels, _require_series(image), structures, summary)


class RtStructWriter(DicomObjectWriter):
    """Writes an RT Structure Set."""

    suffixes = (".rtstruct.dcm",)

    def encode_labels(
        self, labels: LabelMap, image: "Volume", structures: Sequence[Structure], summary: ResultSummary
    ) -> bytes:
        """Store one region of interest for each structure that occurs, as contours on the acquired slices."""
        from shared.io.dicom.rtstruct_writing import encode_rtstruct  # Slow to import.

        return encode_rtstruct(labels.voxels, _require_series(image), structures, summary)


def _require_series(image: "Volume") -> DicomSeries:
    if not isinstance(image, DicomSeries):
        raise InputError(
            f"a DICOM SEG or RTSTRUCT must reference a DICOM series, and {image.display_name} is not one. "
            "Use --format nifti."
        )
    return image
