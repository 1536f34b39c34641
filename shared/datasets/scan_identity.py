"""The DICOM attributes that identify a case's patient, study, series and scanner."""

from shared.datasets.case import Case
from shared.io.validation import translate_read_errors
from shared.storage.schemas import StrictSchema

_KEYWORDS_BY_FIELD = {
    "patient_id": "PatientID",
    "accession_number": "AccessionNumber",
    "study_date": "StudyDate",
    "series_description": "SeriesDescription",
    "study_uid": "StudyInstanceUID",
    "series_uid": "SeriesInstanceUID",
    "manufacturer": "Manufacturer",
    "scanner_model": "ManufacturerModelName",
}


class ScanIdentity(StrictSchema):
    """Header values as text, without validation. An absent attribute is an empty string."""

    patient_id: str = ""
    accession_number: str = ""
    study_date: str = ""
    """YYYYMMDD in a valid header."""
    series_description: str = ""
    study_uid: str = ""
    series_uid: str = ""
    manufacturer: str = ""
    scanner_model: str = ""


def read_scan_identity(case: Case) -> ScanIdentity | None:
    """Return the identity in the first file of the case's first DICOM series, or None if it has no such series.

    Raises:
        InputError: The file cannot be read.
    """
    if not case.dicom_series:
        return None
    from shared.io.dicom.frames import get_values, open_dicom  # Slow to import.

    series = case.dicom_series[0]
    with translate_read_errors(series.display_name):
        header = open_dicom(series.files[0], with_pixels=False)
        # pydicom splits text at each backslash.
        values = {
            field: "\\".join(map(str, get_values(header.get(keyword)))).strip()
            for field, keyword in _KEYWORDS_BY_FIELD.items()
        }
    return ScanIdentity(**values)
