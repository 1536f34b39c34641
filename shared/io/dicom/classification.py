"""Classifying DICOM files, and extracting the attributes by which their frames are grouped into volumes."""

import re
import sys
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.uid import UID

from shared.errors import InputError
from shared.io.dicom.frames import get_frame_attribute, get_values
from shared.storage.digests import compute_cache_key

_LOCALIZER = re.compile(r"locali[sz]er|scout|topogram", re.IGNORECASE)
_RADIOGRAPH_MODALITIES = {"CR", "DX", "IO", "MG", "PX", "RG"}
_CAPTURE_IMAGE_TYPES = {"PROJECTION IMAGE", "SCREEN SAVE", "REF_SURVIEW", "DOSE_INFO", "CT_SOM5 PROT"}
_COMPONENT_IMAGE_TYPES = {
    "magnitude": ("M", "MAGNITUDE"),
    "phase": ("P", "PHASE"),
    "real": ("R", "REAL"),
    "imaginary": ("I", "IMAGINARY"),
    "water": ("W", "WATER"),
    "fat": ("F", "FAT"),
    "inphase": ("IP", "IN_PHASE"),
    "opposedphase": ("OP", "OUT_OF_PHASE", "OUT_PHASE", "OPP_PHASE"),
}
_COMPONENTS = {image_type: name for name, image_types in _COMPONENT_IMAGE_TYPES.items() for image_type in image_types}
_GE_COMPONENTS = {0: "magnitude", 1: "phase", 2: "real", 3: "imaginary"}
_GE_COMPONENT_TAG = 0x0043102F


@dataclass(frozen=True, slots=True)
class FrameRecord:
    """The sorting attributes of one frame. Strings are interned, because a cohort can have a million frames."""

    path: str
    index: int
    frame_count: int
    directory: str
    """The first-level directory under the root, or empty for a file in the root."""
    patient_key: str
    """A digest of PatientID or PatientName. Empty if the header has neither."""
    study_uid: str
    series_uid: str
    series_number: str
    series_description: str
    modality: str
    echo_number: str
    echo_time: float
    component: str
    """For example magnitude or phase. Empty if the header does not specify it."""
    position: tuple[float, ...]
    """Empty for a radiograph."""
    orientation: tuple[float, ...]
    is_capture: bool
    """Whether it is a secondary capture or a projection, which is a scan only as part of a stack."""
    has_value_transform: bool
    """Whether MONOCHROME1, a modality LUT or a padding value applies."""


def find_skip_reason(header: Dataset) -> str | None:
    """Return why the file is neither a slice nor a radiograph, or None if it is one.

    Raises:
        InputError: The header lacks an attribute that every image has.
    """
    if "Rows" not in header and "Image Storage" in UID(header.get("SOPClassUID") or "").name:
        raise InputError("it is an image without the attribute Rows. Export the original series.")
    if "Rows" not in header or header.get("Modality") == "RTDOSE":
        return "a report or another object that is not a scan"
    if "LOCALIZER" in get_values(header.get("ImageType")) or _LOCALIZER.search(str(header.get("SeriesDescription"))):
        return "a localizer"
    if _is_capture(header) and not _is_monochrome(header):
        return "a screenshot or another secondary capture"
    if not (_get_position(header, 0) or _is_radiograph(header)):
        return "a screenshot or another image without ImagePositionPatient"
    if "SeriesInstanceUID" not in header:
        raise InputError("it lacks the attribute SeriesInstanceUID. Export the series with its UIDs.")
    return None


def build_frame_records(header: Dataset, path: str, directory: str) -> list[FrameRecord]:
    """Return a record for each frame of a file that has no skip reason."""

    def get_text(keyword: str) -> str:
        return sys.intern(str(header.get(keyword) or ""))

    identity = (get_text("PatientID") or get_text("PatientName")).strip()
    frame_count = len(header.get("PerFrameFunctionalGroupsSequence") or [None])
    return [
        FrameRecord(
            path=path,
            index=index,
            frame_count=frame_count,
            directory=sys.intern(directory),
            patient_key=sys.intern(identity and compute_cache_key(identity)),
            study_uid=get_text("StudyInstanceUID"),
            series_uid=get_text("SeriesInstanceUID"),
            series_number=get_text("SeriesNumber") or "0",
            series_description=get_text("SeriesDescription"),
            modality=get_text("Modality"),
            echo_number=get_text("EchoNumbers"),
            echo_time=_get_echo_time(header, index),
            component=_get_component(header, index),
            position=_get_position(header, index),
            orientation=_get_numbers(header, index, "PlaneOrientationSequence", "ImageOrientationPatient"),
            is_capture=_is_capture(header),
            has_value_transform=_has_value_transform(header, index),
        )
        for index in range(frame_count)
    ]


def _is_monochrome(header: Dataset) -> bool:
    return str(header.get("PhotometricInterpretation")).startswith("MONOCHROME")


def _has_capture_image_type(header: Dataset) -> bool:
    return not _CAPTURE_IMAGE_TYPES.isdisjoint(get_values(header.get("ImageType")))


def _is_capture(header: Dataset) -> bool:
    return _has_capture_image_type(header) or "Secondary Capture" in UID(header.get("SOPClassUID") or "").name


def _is_radiograph(header: Dataset) -> bool:
    """Anonymized and digitized radiographs are often secondary captures, so the SOP class is ignored."""
    if header.get("Modality") not in _RADIOGRAPH_MODALITIES or _has_capture_image_type(header):
        return False
    return int(header.get("NumberOfFrames") or 1) == 1 and _is_monochrome(header)


def _get_numbers(header: Dataset, index: int, group: str, keyword: str) -> tuple[float, ...]:
    return tuple(map(float, get_values(get_frame_attribute(header, index, group, keyword))))


def _get_position(header: Dataset, index: int) -> tuple[float, ...]:
    if _is_radiograph(header) and not (header.get("ImageOrientationPatient") and header.get("PixelSpacing")):
        return ()
    return _get_numbers(header, index, "PlanePositionSequence", "ImagePositionPatient")


def _get_echo_time(header: Dataset, index: int) -> float:
    value = get_frame_attribute(header, index, "MREchoSequence", "EffectiveEchoTime") or header.get("EchoTime")
    return round(value, 3) if isinstance(value, float) else 0.0


def _get_component(header: Dataset, index: int) -> str:
    image_type = get_frame_attribute(header, index, "MRImageFrameTypeSequence", "FrameType") or header.get("ImageType")
    complex_component = get_frame_attribute(header, index, "MRImageFrameTypeSequence", "ComplexImageComponent")
    # The later values are the more specific: a Dixon water image is also a magnitude image.
    for value in reversed([complex_component, *get_values(image_type)[2:]]):
        if value in _COMPONENTS:
            return _COMPONENTS[value]
    if str(header.get("Manufacturer")).startswith("GE") and _GE_COMPONENT_TAG in header:
        value = header[_GE_COMPONENT_TAG].value
        return _GE_COMPONENTS.get(value, "") if isinstance(value, int) else ""
    return ""


def _has_value_transform(header: Dataset, index: int) -> bool:
    return bool(
        header.get("PhotometricInterpretation") == "MONOCHROME1"
        or header.get("PixelPaddingValue") is not None
        or header.get("FloatPixelPaddingValue") is not None
        or get_frame_attribute(header, index, "PixelValueTransformationSequence", "ModalityLUTSequence")
    )
