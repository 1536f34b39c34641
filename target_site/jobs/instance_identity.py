"""Which patient and series a DICOM instance belongs to."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shared.errors import InputError
from shared.io.dicom.series import is_dicom_file
from shared.io.validation import translate_read_errors
from shared.storage.digests import compute_cache_key

if TYPE_CHECKING:
    from pydicom import Dataset


@dataclass(frozen=True, slots=True)
class InstanceIdentity:
    """Digests of a header's identifiers. Each includes the patient, so colliding UIDs never join two patients.

    Attributes:
        slice_key: Includes the position, because some anonymizers give all files one SOPInstanceUID.
    """

    patient_id: str
    patient_key: str
    study_key: str
    series_key: str
    slice_key: str

    @classmethod
    def from_header(cls, header: "Dataset", anonymous_scope: str = "") -> "InstanceIdentity":
        """Identify the patient by ID and name, or by `anonymous_scope` if the header has neither."""

        def get_text(keyword: str) -> str:
            return str(header.get(keyword) or "").strip()

        patient_id = get_text("PatientID")
        # Archives change the case and the trailing separators of a name.
        patient_name = re.sub(r"[\s^=]", "", get_text("PatientName")).casefold()
        patient_key = compute_cache_key(patient_id, patient_name, "" if patient_id or patient_name else anonymous_scope)
        study_key = compute_cache_key(patient_key, get_text("StudyInstanceUID"))
        return cls(
            patient_id=patient_id,
            patient_key=patient_key,
            study_key=study_key,
            series_key=compute_cache_key(study_key, get_text("SeriesInstanceUID")),
            slice_key=compute_cache_key(get_text("SOPInstanceUID"), get_text("ImagePositionPatient")),
        )


def read_header(path: Path) -> "Dataset":
    """Read a DICOM file without its pixels. Raises InputError if that fails."""
    from shared.io.dicom.frames import open_dicom  # Slow to import.

    with translate_read_errors(path.name):
        return open_dicom(path, with_pixels=False)


def read_instance_identity(path: Path, anonymous_scope: str = "") -> InstanceIdentity | None:
    """Return None for a file that is missing, is not DICOM, or has no readable SeriesInstanceUID."""
    try:
        with translate_read_errors(path.name):
            if is_dicom_file(path) and "SeriesInstanceUID" in (header := read_header(path)):
                return InstanceIdentity.from_header(header, anonymous_scope)
    except InputError:
        return None
    return None
