"""The patient and study attributes that a derived DICOM object takes from its source image."""

import re
from datetime import datetime

from pydicom import Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.errors import BytesLengthException
from pydicom.valuerep import validate_value

from shared.io.dicom.frames import get_values

# Type 2 attributes: they must be present, and may be empty.
_REQUIRED_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "ReferringPhysicianName", "StudyDate", "StudyID", "StudyTime", "PositionReferenceIndicator"),
)
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "PatientAge", "PatientSize", "PatientWeight", "StudyDescription")
# Stricter than pydicom, which accepts the ranges of a query and any number of name components.
_VR_PATTERNS = {
    "DA": r"[12]\d{7}",
    "TM": r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?",
    "PN": r"[^^=]*(\^[^^=]*){0,4}(=[^^=]*(\^[^^=]*){0,4}){0,2}",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def copy_patient_and_study(source: Dataset, destination: Dataset) -> None:
    """Copy the patient and study attributes, except for values that are invalid for their VR or multiplicity."""
    for keyword in (*_REQUIRED_KEYWORDS, *_OPTIONAL_KEYWORDS):
        value = _get_valid_value(source, keyword)
        if value or keyword in _REQUIRED_KEYWORDS:
            setattr(destination, keyword, value)


def _get_valid_value(dataset: Dataset, keyword: str) -> str | None:
    vr = dictionary_VR(keyword)
    try:
        (value,) = get_values(dataset.get(keyword))
        text = str(value).strip()
        validate_value(vr, text, config.RAISE)
        if vr == "DA":
            datetime.strptime(text, "%Y%m%d")
    except (ValueError, BytesLengthException):
        return None
    pattern = "[MFO]" if keyword == "PatientSex" else _VR_PATTERNS.get(vr, ".*")
    return text if re.fullmatch(pattern, text) and not _CONTROL_CHARACTER.search(text) else None
