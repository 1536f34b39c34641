"""Writing the volumes and quality scores of a SEG or RTSTRUCT as a TID 1500 measurement report (PS3.16)."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

from pydicom import Dataset, dcmread
from pydicom.uid import ComprehensiveSRStorage, generate_uid

from shared.config.structure import Structure
from shared.io.dicom.authorship import PRODUCT_NAME
from shared.io.dicom.derived_objects import (
    build_code_sequence,
    build_dataset,
    build_header,
    describe_result,
    encode_dataset,
    format_decimals,
)
from shared.io.labels.segments import Code
from shared.io.labels.terminology import ANATOMICAL_STRUCTURE, resolve_concepts
from shared.io.result_summary import ResultSummary

_PRIVATE_SCHEME = "99SEGBRIDGE"
_DEVICE_UID = generate_uid(entropy_srcs=[PRODUCT_NAME])

_REPORT = Code("DCM", "126000", "Imaging Measurement Report")
_LANGUAGE = Code("DCM", "121049", "Language of Content Item and Descendants")
_ENGLISH = Code("RFC5646", "en-US", "English (United States)")
_OBSERVER_TYPE = Code("DCM", "121005", "Observer Type")
_DEVICE = Code("DCM", "121007", "Device")
_DEVICE_OBSERVER_UID = Code("DCM", "121012", "Device Observer UID")
_DEVICE_OBSERVER_NAME = Code("DCM", "121013", "Device Observer Name")
_PROCEDURE_REPORTED = Code("DCM", "121058", "Procedure reported")
_IMAGING_PROCEDURE = Code("SCT", "363679005", "Imaging procedure")
_IMAGE_LIBRARY = Code("DCM", "111028", "Image Library")
_MEASUREMENTS = Code("DCM", "126010", "Imaging Measurements")
_MEASUREMENT_GROUP = Code("DCM", "125007", "Measurement Group")
_TRACKING_IDENTIFIER = Code("DCM", "112039", "Tracking Identifier")
_TRACKING_UID = Code("DCM", "112040", "Tracking Unique Identifier")
_FINDING = Code("DCM", "121071", "Finding")
_FINDING_SITE = Code("SCT", "363698007", "Finding Site")
_LATERALITY = Code("SCT", "272741003", "Laterality")
_REFERENCED_SEGMENT = Code("DCM", "121191", "Referenced Segment")
_SOURCE_SERIES = Code("DCM", "121232", "Source series for segmentation")
_REGION_IN_SPACE = Code("DCM", "130488", "Region in Space")
_REGION_IDENTIFIER = Code("DCM", "130489", "Referenced Region of Interest Identifier")
_VOLUME = Code("SCT", "118565006", "Volume")
_EVALUATIONS = Code("UMLS", "C0034375", "Qualitative Evaluations")
_COMMENT = Code("DCM", "121106", "Comment")
_YES = Code("SCT", "373066001", "Yes")
_NO = Code("SCT", "373067005", "No")
_MILLILITER = Code("UCUM", "ml", "milliliter")
_SCORE_RANGE = Code("UCUM", "{0:100}", "range: 0:100")
_QUALITY_SCORE = Code(_PRIVATE_SCHEME, "QUALITY", "Contour quality score (ranks cases; not an accuracy)")
_NEEDS_REVIEW = Code(_PRIVATE_SCHEME, "REVIEW", "Flagged for review by automatic checks")


def encode_sr(segmentation_file: bytes, structures: Sequence[Structure], summary: ResultSummary) -> bytes:
    """Return the contents of a Comprehensive SR, with a measurement group for each structure that has a contour.

    Args:
        segmentation_file: The contents of the SEG or RTSTRUCT that segbridge wrote for `summary`.
        structures: The model's structures.
        summary: The volumes, scores and review reasons.
    """
    segmentation = dcmread(io.BytesIO(segmentation_file))
    report = build_header(segmentation, ComprehensiveSRStorage, "SR", 9002, summary)
    report.update(
        build_dataset(
            ContentDate=report.InstanceCreationDate,
            ContentTime=report.InstanceCreationTime,
            CompletionFlag="COMPLETE",
            VerificationFlag="UNVERIFIED",
            PreliminaryFlag="PRELIMINARY",
            ReferencedPerformedProcedureStepSequence=[],
            PerformedProcedureCodeSequence=[],
            CodingSchemeIdentificationSequence=[
                build_dataset(CodingSchemeDesignator=_PRIVATE_SCHEME, CodingSchemeName=PRODUCT_NAME)
            ],
            CurrentRequestedProcedureEvidenceSequence=[_build_evidence(segmentation)],
            ValueType="CONTAINER",
            ConceptNameCodeSequence=build_code_sequence(_REPORT),
            ContinuityOfContent="SEPARATE",
            ContentTemplateSequence=_build_template_sequence("1500"),
            ContentSequence=list(_iterate_report_items(segmentation, structures, summary)),
        )
    )
    return encode_dataset(report)


def _iterate_report_items(
    segmentation: Dataset, structures: Sequence[Structure], summary: ResultSummary
) -> Iterator[Dataset]:
    yield _build_code_item("HAS CONCEPT MOD", _LANGUAGE, _ENGLISH)
    yield _build_code_item("HAS OBS CONTEXT", _OBSERVER_TYPE, _DEVICE)
    yield _build_item("HAS OBS CONTEXT", "UIDREF", _DEVICE_OBSERVER_UID, UID=_DEVICE_UID)
    yield _build_item("HAS OBS CONTEXT", "TEXT", _DEVICE_OBSERVER_NAME, TextValue=summary.model_description)
    yield _build_code_item("HAS CONCEPT MOD", _PROCEDURE_REPORTED, _IMAGING_PROCEDURE)
    yield _build_container(_IMAGE_LIBRARY, [])
    groups = []
    absent_names = []
    contoured_names = _list_segment_names(segmentation) if _has_contours(segmentation) else []
    for structure in structures:
        if structure.name in contoured_names:
            group = _build_container(_MEASUREMENT_GROUP, list(_iterate_group_items(segmentation, structure, summary)))
            group.ContentTemplateSequence = _build_template_sequence("1411")
            groups.append(group)
        else:
            absent_names.append(structure.name)
    if groups:
        yield _build_container(_MEASUREMENTS, groups)
    evaluations = [
        _build_item("CONTAINS", "TEXT", _COMMENT, TextValue=describe_result(summary)),
        _build_code_item("CONTAINS", _NEEDS_REVIEW, _YES if summary.review_reasons else _NO),
    ]
    if summary.quality_score is not None:  # This container holds only codes and text.
        evaluations.append(_build_item("CONTAINS", "TEXT", _QUALITY_SCORE, TextValue=f"{summary.quality_score} of 100"))
    if absent_names:
        text = f"The model made no contour for: {', '.join(absent_names)}."
        evaluations.append(_build_item("CONTAINS", "TEXT", _COMMENT, TextValue=text))
    yield _build_container(_EVALUATIONS, evaluations)


def _has_contours(segmentation: Dataset) -> bool:
    """Return whether the object is not empty. It then lists only the structures that occur."""
    if segmentation.Modality == "SEG":
        return bool(segmentation.PixelData.strip(b"\0"))
    return "ContourSequence" in segmentation.ROIContourSequence[0]


def _iterate_group_items(segmentation: Dataset, structure: Structure, summary: ResultSummary) -> Iterator[Dataset]:
    number = _list_segment_names(segmentation).index(structure.name) + 1
    tracking_uid = generate_uid(entropy_srcs=[segmentation.SOPInstanceUID, str(number)])
    yield _build_item("HAS OBS CONTEXT", "TEXT", _TRACKING_IDENTIFIER, TextValue=structure.name)
    yield _build_item("HAS OBS CONTEXT", "UIDREF", _TRACKING_UID, UID=tracking_uid)
    concepts = resolve_concepts(structure)
    yield _build_code_item("CONTAINS", _FINDING, concepts.property_type)
    reference = _build_instance_reference(segmentation)
    if segmentation.Modality == "SEG":
        reference.ReferencedSegmentNumber = number
        yield _build_item("CONTAINS", "IMAGE", _REFERENCED_SEGMENT, ReferencedSOPSequence=[reference])
        series_uid = segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID
        yield _build_item("CONTAINS", "UIDREF", _SOURCE_SERIES, UID=series_uid)
    else:
        region = _build_item("CONTAINS", "COMPOSITE", _REGION_IN_SPACE, ReferencedSOPSequence=[reference])
        # TID 1411 has HAS PROPERTIES here, which DCMTK rejects under a COMPOSITE item, and with it the whole report.
        region.ContentSequence = [_build_item("HAS CONCEPT MOD", "TEXT", _REGION_IDENTIFIER, TextValue=str(number))]
        yield region
    if concepts.region or concepts.laterality or concepts.category == ANATOMICAL_STRUCTURE:
        site = _build_code_item("HAS CONCEPT MOD", _FINDING_SITE, concepts.region or concepts.property_type)
        if concepts.laterality:
            site.ContentSequence = [_build_code_item("HAS CONCEPT MOD", _LATERALITY, concepts.laterality)]
        yield site
    yield _build_number_item(_VOLUME, summary.volumes_ml[structure.name], _MILLILITER)
    if (score := summary.structure_scores.get(structure.name)) is not None:
        yield _build_number_item(_QUALITY_SCORE, score, _SCORE_RANGE)


def _list_segment_names(segmentation: Dataset) -> list[str]:
    """Return the structure name of each segment or ROI. Their numbers start at 1."""
    if segmentation.Modality == "SEG":
        return [item.SegmentDescription for item in segmentation.SegmentSequence]
    return [item.ROIDescription for item in segmentation.StructureSetROISequence]


def _build_evidence(segmentation: Dataset) -> Dataset:
    """Return the study item that lists the segmentation and its source images."""
    instances_by_series = {segmentation.SeriesInstanceUID: [_build_instance_reference(segmentation)]}
    if segmentation.Modality == "SEG":
        for series in segmentation.ReferencedSeriesSequence:
            instances_by_series[series.SeriesInstanceUID] = list(series.ReferencedInstanceSequence)
    else:
        (study,) = segmentation.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
        for series in study.RTReferencedSeriesSequence:
            instances_by_series[series.SeriesInstanceUID] = list(series.ContourImageSequence)
    series_items = [
        build_dataset(SeriesInstanceUID=series_uid, ReferencedSOPSequence=instances)
        for series_uid, instances in instances_by_series.items()
    ]
    return build_dataset(StudyInstanceUID=segmentation.StudyInstanceUID, ReferencedSeriesSequence=series_items)


def _build_instance_reference(instance: Dataset) -> Dataset:
    return build_dataset(ReferencedSOPClassUID=instance.SOPClassUID, ReferencedSOPInstanceUID=instance.SOPInstanceUID)


def _build_template_sequence(identifier: str) -> list[Dataset]:
    return [build_dataset(MappingResource="DCMR", TemplateIdentifier=identifier)]


def _build_container(concept: Code, children: list[Dataset]) -> Dataset:
    container = _build_item("CONTAINS", "CONTAINER", concept, ContinuityOfContent="SEPARATE")
    if children:
        container.ContentSequence = children
    return container


def _build_code_item(relationship: str, concept: Code, value: Code) -> Dataset:
    return _build_item(relationship, "CODE", concept, ConceptCodeSequence=build_code_sequence(value))


def _build_number_item(concept: Code, value: float, unit: Code) -> Dataset:
    measured_value = build_dataset(
        NumericValue=format_decimals([value]), MeasurementUnitsCodeSequence=build_code_sequence(unit)
    )
    return _build_item("CONTAINS", "NUM", concept, MeasuredValueSequence=[measured_value])


def _build_item(relationship: str, value_type: str, concept: Code, **attributes: Any) -> Dataset:
    return build_dataset(
        RelationshipType=relationship,
        ValueType=value_type,
        ConceptNameCodeSequence=build_code_sequence(concept),
        **attributes,
    )
