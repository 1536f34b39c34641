"""The attributes and encoding that segbridge's SEG, RTSTRUCT and SR objects have in common."""

import io
from collections.abc import Iterable
from datetime import datetime
from importlib.metadata import version
from typing import Any

from pydicom import Dataset, FileMetaDataset
from pydicom.uid import UID, ExplicitVRLittleEndian, generate_uid

from shared.io.dicom.authorship import PRODUCT_NAME
from shared.io.dicom.patient_attributes import copy_patient_and_study
from shared.io.labels.segments import Code
from shared.io.labels.terminology import SegmentConcepts
from shared.io.result_summary import ResultSummary

_MAX_SHORT_STRING_BYTES = 16
_MAX_LONG_STRING_BYTES = 64
_MAX_SHORT_TEXT_BYTES = 1024


def build_header(source: Dataset, sop_class: UID, modality: str, series_number: int, summary: ResultSummary) -> Dataset:
    """Return the patient, study, series and equipment modules of the only instance of a new series.

    Args:
        source: An instance of the study that the new series joins.
        sop_class: The SOPClassUID.
        modality: The Modality.
        series_number: The SeriesNumber.
        summary: The model and review status, which the SeriesDescription states because every PACS displays it.
    """
    now = datetime.now()
    status = "NEEDS REVIEW" if summary.review_reasons else "unreviewed"
    header = build_dataset(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=generate_uid(None),
        InstanceCreationDate=f"{now:%Y%m%d}",
        InstanceCreationTime=f"{now:%H%M%S}",
        StudyInstanceUID=source.StudyInstanceUID,
        SeriesInstanceUID=generate_uid(None),
        Modality=modality,
        SeriesNumber=series_number,
        SeriesDescription=f"AI-generated, {status}; research use only; model {summary.model_number}",
        InstanceNumber=1,
        Manufacturer=PRODUCT_NAME,
        ManufacturerModelName=PRODUCT_NAME,
        SoftwareVersions=version("segbridge"),
        DeviceSerialNumber="0",
    )
    copy_patient_and_study(source, header)
    if modality == "SR":  # An SR has no Frame of Reference module.
        del header.PositionReferenceIndicator
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return header


def describe_result(summary: ResultSummary) -> str:
    """Return a notice for clinicians of the result's origin, intended use and review status."""
    origin = (
        f"Contours generated automatically by {summary.model_description}. "
        "For research use only, not for diagnosis or treatment. No person has reviewed them."
    )
    if summary.review_reasons:
        return f"{origin} NEEDS REVIEW: {'; '.join(summary.review_reasons)}."
    return f"{origin} The automatic checks did not flag them for review, but they can still be wrong."


def build_algorithm_sequence() -> list[Dataset]:
    """Return the Algorithm Identification macro of a segment or region of interest."""
    algorithm = build_dataset(
        AlgorithmFamilyCodeSequence=build_code_sequence(Code("DCM", "123110", "Artificial Intelligence")),
        AlgorithmName=PRODUCT_NAME,
        AlgorithmVersion=version("segbridge"),
    )
    return [algorithm]


def build_terminology(concepts: SegmentConcepts, type_keyword: str) -> dict[str, list[Dataset]]:
    """Return a segment's code sequences by keyword. SEG and RTSTRUCT differ in the `type_keyword` of its type."""
    sequences = {
        "SegmentedPropertyCategoryCodeSequence": build_code_sequence(concepts.category),
        type_keyword: build_code_sequence(concepts.property_type),
    }
    if concepts.region:
        sequences["AnatomicRegionSequence"] = build_code_sequence(concepts.region)
    if concepts.laterality:
        modifier = build_code_sequence(concepts.laterality)
        if concepts.region:
            sequences["AnatomicRegionSequence"][0].AnatomicRegionModifierSequence = modifier
        else:
            sequences[type_keyword][0].SegmentedPropertyTypeModifierCodeSequence = modifier
    return sequences


def build_code_sequence(code: Code) -> list[Dataset]:
    """Return a code sequence of one item."""
    value_keyword = "CodeValue" if len(code.value.encode()) <= _MAX_SHORT_STRING_BYTES else "LongCodeValue"
    attributes = {value_keyword: code.value, "CodingSchemeDesignator": code.scheme}
    return [build_dataset(**attributes, CodeMeaning=format_long_string(code.meaning))]


def build_dataset(**attributes: Any) -> Dataset:
    """Return a dataset with `attributes`, which are given by DICOM keyword."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def encode_dataset(dataset: Dataset) -> bytes:
    """Return the contents of a Part 10 file."""
    stream = io.BytesIO()
    dataset.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


def format_decimals(numbers: Iterable[float]) -> list[str]:
    """Format numbers within the 16 characters of a decimal string."""
    return [f"{number:.10g}" for number in numbers]


def format_long_string(text: str) -> str:
    """Return `text` as one LO value, which is limited in length and cannot hold a backslash."""
    return text.replace("\\", "/").encode()[:_MAX_LONG_STRING_BYTES].decode(errors="ignore")


def format_short_text(text: str) -> str:
    """Truncate `text` to the length of an ST value."""
    return text.encode()[:_MAX_SHORT_TEXT_BYTES].decode(errors="ignore")
