import nibabel
import numpy as np
import pytest

import segbridge
from tests.helpers import assert_equal_in_world_coordinates, read_single_scan


@pytest.mark.parametrize("contrast", ["ct", "mr"])
def test_dicom_phantom_equals_nifti_phantom(tmp_path, contrast):
    segbridge.phantoms(tmp_path / "nifti", contrast=contrast, train=1, test=0)
    segbridge.phantoms(tmp_path / "dicom", contrast=contrast, train=1, test=0, dicom=True)
    expected = nibabel.load(tmp_path / f"nifti/imagesTr/{contrast}000_0000.nii.gz")
    scan = read_single_scan(tmp_path / "dicom/imagesTr")
    assert_equal_in_world_coordinates(scan, np.asarray(expected.dataobj), expected.affine)
