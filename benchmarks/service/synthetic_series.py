"""Tiny DICOM series whose segmentations all differ, and a site with a model that segments them."""

import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from pydicom import Dataset, FileMetaDataset, uid

import segbridge

SHAPE = (12, 12, 4)
"""Columns, rows and slices."""
SPACING_MM = (2.0, 2.0, 3.0)
_STORED_SITES_PATH = Path(__file__).parents[2] / "tests/stored/format-2.tar.xz"


@dataclass(frozen=True, eq=False)
class SyntheticSeries:
    """An axial CT series whose first voxel is at the origin."""

    voxels: np.ndarray
    instances: list[Dataset]

    @property
    def uid(self) -> str:
        """The SeriesInstanceUID."""
        return str(self.instances[0].SeriesInstanceUID)


def extract_target_site(directory: Path) -> Path:
    """Return a new target site whose active model segments a bright block, and whose rules accept every CT series."""
    with tarfile.open(_STORED_SITES_PATH) as archive:
        archive.extractall(directory, filter="data")
    site_directory = directory / "target"
    segbridge.Target(site_directory).use(1)
    with (site_directory / "site.toml").open("a") as stream:
        stream.write('\n[series]\nmodalities = ["CT"]\n')
    return site_directory


def generate_uid(rng: Generator) -> str:
    """Return a reproducible UID under the root for UUIDs."""
    return f"2.25.{int.from_bytes(rng.bytes(16))}"


def generate_series(patient_index: int, rng: Generator) -> SyntheticSeries:
    """Return a series, in a study of its own, that has a bright rectangle of a random size in each slice."""
    is_bright = np.zeros(SHAPE, bool)
    for index in range(SHAPE[2]):
        is_bright[rng.integers(2, 5) : rng.integers(8, 11), rng.integers(3, 6) : rng.integers(8, 11), index] = True
    voxels = rng.normal(100 + 80 * is_bright, 9).astype(np.int16)
    series_attributes = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "Manufacturer": "Synthetic",
        "PatientID": f"PATIENT-{patient_index:04d}",
        "PatientName": f"PATIENT^{patient_index:04d}",
        "StudyInstanceUID": generate_uid(rng),
        "SeriesInstanceUID": generate_uid(rng),
        "FrameOfReferenceUID": generate_uid(rng),
        # As on a real scanner, nothing but the UIDs distinguishes the series of one patient.
        "SeriesNumber": 2,
        "SeriesDescription": "Abdomen",
        "StudyDate": "20240101",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": list(SPACING_MM[:2]),
        "SliceThickness": SPACING_MM[2],
    }
    instances = []
    for index in range(SHAPE[2]):
        instance = Dataset()
        instance.file_meta = FileMetaDataset()
        for keyword, value in series_attributes.items():
            setattr(instance, keyword, value)
        instance.SOPInstanceUID = generate_uid(rng)
        instance.ImagePositionPatient = [0, 0, index * SPACING_MM[2]]
        pixels = np.ascontiguousarray(voxels[..., index].T)
        instance.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        instances.append(instance)
    return SyntheticSeries(voxels, instances)
