"""DICOM objects that hold labels. pydicom is imported only when one is read, because the import is slow."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from shared.errors import InputError
from shared.io.dicom.authorship import is_segbridge_output, is_unreviewed_output
from shared.io.file_names import escape_file_name
from shared.io.labels.segments import Code, Segment, SegmentMask
from shared.io.labels.source import LabelSource
from shared.io.scan import Geometry
from shared.io.validation import translate_read_errors

if TYPE_CHECKING:
    from pydicom import Dataset

_CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")

_MODALITY_BY_SOP_CLASS = {
    "1.2.840.10008.5.1.4.1.1.66.4": "SEG",
    "1.2.840.10008.5.1.4.1.1.66.7": "SEG",
    "1.2.840.10008.5.1.4.1.1.481.3": "RTSTRUCT",
}


@dataclass(frozen=True, kw_only=True)
class DicomSeg(LabelSource):
    """A binary, fractional or label map Segmentation object."""

    @classmethod
    def from_header(cls, header: "Dataset", path: Path, name: str) -> "DicomSeg":
        """Describe the file at `path` from its `header`."""
        is_label_map = header.get("SegmentationType") == "LABELMAP"
        segments = []
        for index, item in enumerate(header.SegmentSequence, start=1):
            number = index if item.get("SegmentNumber") is None else int(item.SegmentNumber)
            if is_label_map and number == 0:  # The background.
                continue
            type_item = _get_first_item(item, "SegmentedPropertyTypeCodeSequence")
            modifier_item = _get_first_item(type_item, "SegmentedPropertyTypeModifierCodeSequence")
            label = _get_text(item, "SegmentLabel")
            description = _get_text(item, "SegmentDescription")
            segments.append(Segment(number, label, _parse_code(type_item), _parse_code(modifier_item), description))
        series_uid = _get_text(_get_first_item(header, "ReferencedSeriesSequence"), "SeriesInstanceUID")
        return cls(name=name, files=(path,), segments=tuple(segments), series_uid=series_uid)

    @property
    def uses_acquired_slices(self) -> bool:
        """True, because frames are located by their position."""
        return True

    def read_masks(self, geometry: Geometry, numbers: Collection[int]) -> Iterator[SegmentMask]:
        """Yield a mask for each non-empty frame of the selected segments."""
        from shared.io.dicom.seg_reading import read_segment_masks

        with translate_read_errors(self.display_name):
            yield from read_segment_masks(self.files[0], geometry, numbers, self.segments)

    def read_geometries(self) -> list[Geometry]:
        """Return one grid that contains every frame."""
        from shared.io.dicom.seg_reading import compute_bounding_grid

        with translate_read_errors(self.display_name):
            return [compute_bounding_grid(self.files[0])]


@dataclass(frozen=True, kw_only=True)
class RtStructureSet(LabelSource):
    """An RT Structure Set. Each region of interest that has closed contours is a segment."""

    @classmethod
    def from_header(cls, header: "Dataset", path: Path, name: str) -> "RtStructureSet":
        """Describe the file at `path` from its `header`."""
        rois = {item.get("ROINumber"): item for item in header.get("StructureSetROISequence") or ()}
        observations = {item.get("ReferencedROINumber"): item for item in header.get("RTROIObservationsSequence") or ()}
        segments = {}
        for item in header.get("ROIContourSequence") or ():
            number = item.get("ReferencedROINumber")
            # In segbridge's structure set, an empty region is a result: the structure was not found.
            if number is not None and (list_closed_contours(item) or is_segbridge_output(header)):
                code_item = _get_first_item(observations.get(number), "RTROIIdentificationCodeSequence")
                modifier_item = _get_first_item(code_item, "SegmentedPropertyTypeModifierCodeSequence")
                label = _get_text(rois.get(number), "ROIName")
                segments[number] = Segment(int(number), label, _parse_code(code_item), _parse_code(modifier_item))
        series_item = _get_first_item(
            header, "ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"
        )
        series_uid = _get_text(series_item, "SeriesInstanceUID")
        return cls(name=name, files=(path,), segments=tuple(segments.values()), series_uid=series_uid)

    @property
    def uses_acquired_slices(self) -> bool:
        """True, because contours are located by their position."""
        return True

    @property
    def is_contour_based(self) -> bool:
        """True for every structure set."""
        return True

    def read_masks(self, geometry: Geometry, numbers: Collection[int]) -> Iterator[SegmentMask]:
        """Yield a mask for each slice on which a selected region has contours."""
        from shared.io.dicom.rtstruct_reading import read_roi_masks

        with translate_read_errors(self.display_name):
            if not self.segments:
                raise InputError("it has no closed contour. Export the structure set with its contours.")
            yield from read_roi_masks(self.files[0], geometry, numbers)

    def read_geometries(self) -> list[Geometry]:
        """Return no grid, because contours have none."""
        return []


# To read another kind of DICOM label object, list its modality and its parser here.
_PARSERS_BY_MODALITY: dict[str, Callable[["Dataset", Path, str], LabelSource]] = {
    "SEG": DicomSeg.from_header,
    "RTSTRUCT": RtStructureSet.from_header,
}


def is_label_object(header: "Dataset") -> bool:
    """Return whether `header` belongs to a SEG or an RTSTRUCT."""
    return _get_modality(header) in _PARSERS_BY_MODALITY


def parse_label_object(header: "Dataset", path: Path, name: str) -> LabelSource:
    """Return the label source for a `header` that `is_label_object` accepts."""
    source = _PARSERS_BY_MODALITY[_get_modality(header)](header, path, escape_file_name(name))
    return replace(source, is_model_output=is_unreviewed_output(header))


def list_closed_contours(roi_contour: "Dataset") -> list["Dataset"]:
    """Return the contours of an ROIContourSequence item that enclose an area, and not its points and lines."""
    return [
        contour
        for contour in roi_contour.get("ContourSequence") or ()
        if "ContourData" in contour
        and (contour.get("ContourGeometricType") or "CLOSED_PLANAR") in _CLOSED_CONTOUR_TYPES
    ]


def _get_modality(header: "Dataset") -> str:
    return _MODALITY_BY_SOP_CLASS.get(_get_text(header, "SOPClassUID")) or _get_text(header, "Modality")


def _get_first_item(dataset: "Dataset | None", *keywords: str) -> "Dataset | None":
    """Return the first item of nested sequences, or None if one of them is absent or empty."""
    for keyword in keywords:
        sequence = None if dataset is None else dataset.get(keyword)
        dataset = sequence[0] if sequence else None
    return dataset


def _get_text(dataset: "Dataset | None", keyword: str) -> str:
    return "" if dataset is None else str(dataset.get(keyword) or "").strip()


def _parse_code(item: "Dataset | None") -> Code:
    return Code(*(_get_text(item, keyword) for keyword in ("CodingSchemeDesignator", "CodeValue", "CodeMeaning")))
