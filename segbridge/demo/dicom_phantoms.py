"""Encode a phantom as a DICOM study of a synthetic patient, so that it can be sent to a PACS."""

from collections.abc import Iterator
from datetime import date
from io import BytesIO
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, MRImageStorage, generate_uid

from shared.io.scan import Geometry

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_ATTRIBUTES_BY_CONTRAST: dict[str, dict[str, object]] = {
    "ct": {
        "SOPClassUID": CTImageStorage,
        "Modality": "CT",
        "RescaleIntercept": 0,
        "RescaleSlope": 1,
        "KVP": None,
        "AcquisitionNumber": None,
    },
    "mr": {
        "SOPClassUID": MRImageStorage,
        "Modality": "MR",
        "ScanningSequence": "RM",
        "SequenceVariant": "NONE",
        **dict.fromkeys(("ScanOptions", "MRAcquisitionType", "RepetitionTime", "EchoTime", "EchoTrainLength")),
    },
}
_EMPTY_KEYWORDS = ("PatientBirthDate", "PatientSex", "ReferringPhysicianName", "PositionReferenceIndicator")


def encode_study(image: np.ndarray, geometry: Geometry, contrast: str, name: str) -> Iterator[bytes]:
    """Yield a Part 10 file for each slice along the last axis of the int16 `image`. The study is dated today."""
    affine = _RAS_TO_LPS @ geometry.affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    series_attributes: dict[Any, Any] = {
        **_ATTRIBUTES_BY_CONTRAST[contrast],
        **dict.fromkeys(_EMPTY_KEYWORDS),
        "PatientID": f"PHANTOM-{name}",
        "PatientName": f"Phantom^{name}",
        "PatientPosition": "HFS",
        "StudyInstanceUID": generate_uid(None),
        "StudyDate": f"{date.today():%Y%m%d}",
        "StudyTime": "000000",
        "StudyID": "1",
        "AccessionNumber": name,
        "SeriesInstanceUID": generate_uid(None),
        "SeriesNumber": 1,
        "SeriesDescription": "Synthetic abdomen",
        "BodyPartExamined": "ABDOMEN",
        "FrameOfReferenceUID": generate_uid(None),
        "Manufacturer": "Synthetic",
        "ManufacturerModelName": f"Phantom {contrast.upper()}",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImageOrientationPatient": (affine[:3, :2] / spacing[:2]).T.ravel().round(6).tolist(),
        "PixelSpacing": spacing[1::-1].round(6).tolist(),  # The distance between rows comes first.
        "SliceThickness": round(spacing[2], 6),
    }
    for index in range(image.shape[2]):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.update(series_attributes)
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient = (affine @ [0, 0, index, 1])[:3].round(4).tolist()
        dataset.set_pixel_data(np.ascontiguousarray(image[..., index].T), "MONOCHROME2", 16)
        stream = BytesIO()
        dataset.save_as(stream, enforce_file_format=True)
        yield stream.getvalue()
