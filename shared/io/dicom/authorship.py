"""Recognizing the DICOM objects that segbridge wrote."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydicom import Dataset

PRODUCT_NAME = "segbridge"
"""The Manufacturer, and the algorithm name, of every object that segbridge writes."""


def is_segbridge_output(header: "Dataset") -> bool:
    """Return whether the header's Manufacturer is segbridge. An editor that exports the object writes its own."""
    return str(header.get("Manufacturer") or "").strip() == PRODUCT_NAME


def is_unreviewed_output(header: "Dataset") -> bool:
    """Return whether a SEG or RTSTRUCT is segbridge's, and records neither a manual edit nor an approval."""
    if not is_segbridge_output(header) or header.get("ApprovalStatus") == "APPROVED":
        return False
    algorithm_types = {item.get("SegmentAlgorithmType") for item in header.get("SegmentSequence") or ()}
    algorithm_types |= {item.get("ROIGenerationAlgorithm") for item in header.get("StructureSetROISequence") or ()}
    return algorithm_types.isdisjoint({"MANUAL", "SEMIAUTOMATIC"})
