"""Writing an RT Structure Set (PS3.3 A.19) with contours on the acquired slices of a series."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydicom import DataElement, Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from shared.config.structure import Structure
from shared.io.dicom.derived_objects import (
    build_algorithm_sequence,
    build_dataset,
    build_header,
    build_terminology,
    describe_result,
    encode_dataset,
    format_long_string,
    format_short_text,
)
from shared.io.dicom.series import DicomSeries
from shared.io.dicom.source_series import SourceSeries
from shared.io.labels.contours import trace_polygons
from shared.io.labels.terminology import ANATOMICAL_STRUCTURE, resolve_concepts
from shared.io.result_summary import ResultSummary

_STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # Retired, but it is what planning systems expect.
_MAX_EXPLICIT_VR_BYTES = 0xFFFE


def encode_rtstruct(
    values: np.ndarray, series: DicomSeries, structures: Sequence[Structure], summary: ResultSummary
) -> bytes:
    """Return the contents of an RTSTRUCT that references `series`.

    As in a SEG, only the structures that occur become regions. If none occurs, every structure is an empty region.

    Args:
        values: Label values on the grid that `series.read` returns.
        series: A series for which `find_export_error` returns None.
        structures: The name and code of each label value.
        summary: The model, review status and colors.
    """
    source = SourceSeries.from_series(series)
    contours = _build_contours(source.resample_to_slices(values), source)
    structures = [structure for structure in structures if structure.value in contours] or structures
    structure_set = build_header(source.header, RTStructureSetStorage, "RTSTRUCT", 9001, summary)
    structure_set.update(
        build_dataset(
            OperatorsName=None,
            FrameOfReferenceUID=source.frame_of_reference_uid,
            StructureSetLabel="AI research only",
            StructureSetName=structure_set.SeriesDescription,
            StructureSetDescription=format_short_text(describe_result(summary)),
            StructureSetDate=structure_set.InstanceCreationDate,
            StructureSetTime=structure_set.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_build_frame_of_reference_item(source)],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    for number, structure in enumerate(structures, start=1):
        structure_set.StructureSetROISequence.append(_build_roi(number, structure, source, summary))
        structure_set.RTROIObservationsSequence.append(_build_observation(number, structure))
        color = list(bytes.fromhex(summary.colors[structure.name][1:]))
        roi_contour = build_dataset(ReferencedROINumber=number, ROIDisplayColor=color)
        if structure.value in contours:
            roi_contour.ContourSequence = contours[structure.value]
        structure_set.ROIContourSequence.append(roi_contour)
    if any(len(item.ContourData) > _MAX_EXPLICIT_VR_BYTES for items in contours.values() for item in items):
        structure_set.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian  # Its value lengths have 32 bits.
    return encode_dataset(structure_set)


def _build_contours(values: np.ndarray, source: SourceSeries) -> dict[int, list[Dataset]]:
    """Return the ContourSequence items of each label value that occurs."""
    contours = defaultdict(list)
    for slice_index, frame in enumerate(source.layout.slice_frames):
        plane = values[..., slice_index]
        for value in np.unique(plane[plane > 0]).tolist():
            for polygon in trace_polygons(plane == value):
                contour = build_dataset(
                    ContourImageSequence=[build_dataset(**source.slice_references[slice_index])],
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(polygon),
                )
                coordinates = _select_first_point(frame.origin + polygon @ frame.pixel_steps).ravel().tolist()
                # As one string, because pydicom would create and validate an object for each number.
                text = "\\".join(f"{coordinate:.8g}" for coordinate in coordinates)
                contour.add(DataElement("ContourData", "DS", text, already_converted=True))
                contours[value].append(contour)
    return dict(contours)


def _select_first_point(points: np.ndarray) -> np.ndarray:
    """Rotate the (point_count, 3) points of a polygon so that its closing edge is the longest in x and y.

    plastimatch drops the last point if it differs from the first only in z, as it can in a sagittal or coronal slice.
    """
    edge_lengths = np.linalg.norm((points - np.roll(points, 1, axis=0))[:, :2], axis=1)
    return np.roll(points, -edge_lengths.argmax(), axis=0)


def _build_frame_of_reference_item(source: SourceSeries) -> Dataset:
    series_items = [
        build_dataset(SeriesInstanceUID=item.SeriesInstanceUID, ContourImageSequence=item.ReferencedInstanceSequence)
        for item in source.series_references
    ]
    study_item = build_dataset(
        ReferencedSOPClassUID=_STUDY_SOP_CLASS_UID,
        ReferencedSOPInstanceUID=source.header.StudyInstanceUID,
        RTReferencedSeriesSequence=series_items,
    )
    return build_dataset(FrameOfReferenceUID=source.frame_of_reference_uid, RTReferencedStudySequence=[study_item])


def _build_roi(number: int, structure: Structure, source: SourceSeries, summary: ResultSummary) -> Dataset:
    return build_dataset(
        ROINumber=number,
        ReferencedFrameOfReferenceUID=source.frame_of_reference_uid,
        ROIName=format_long_string(structure.name),
        ROIDescription=structure.name,
        ROIGenerationAlgorithm="AUTOMATIC",
        ROIGenerationDescription=summary.model_description,
        ROIDerivationAlgorithmIdentificationSequence=build_algorithm_sequence(),
    )


def _build_observation(number: int, structure: Structure) -> Dataset:
    concepts = resolve_concepts(structure)
    return build_dataset(
        ObservationNumber=number,
        ReferencedROINumber=number,
        # A type such as GTV would be a clinician's decision.
        RTROIInterpretedType="ORGAN" if concepts.category == ANATOMICAL_STRUCTURE else None,
        ROIInterpreter=None,
        **build_terminology(concepts, "RTROIIdentificationCodeSequence"),
    )
