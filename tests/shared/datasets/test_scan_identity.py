"""A DICOM case's identity is the text of its header."""

from shared.datasets.discovery import find_images
from shared.datasets.scan_identity import ScanIdentity, read_scan_identity
from tests.dicom_files import AFFINE, VOXELS, build_classic_series, save_series
from tests.helpers import save_nifti


def test_identity_keeps_leading_zeros_and_backslashes(tmp_path):
    slices = build_classic_series(PatientID="007", SeriesDescription="T1\\T2", ManufacturerModelName="Model A")
    assert read_scan_identity(find_images(save_series(tmp_path, slices)).cases[0]) == ScanIdentity(
        patient_id="007",
        series_description="T1\\T2",
        study_uid=slices[0].StudyInstanceUID,
        series_uid=slices[0].SeriesInstanceUID,
        scanner_model="Model A",
    )


def test_nifti_case_has_no_identity(tmp_path):
    assert read_scan_identity(find_images(save_nifti(tmp_path / "a.nii", VOXELS, AFFINE)).cases[0]) is None
