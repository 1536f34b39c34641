"""Reading NRRD, MetaImage and detached NIfTI headers."""

import nibabel
import numpy as np
import pytest
import SimpleITK

from segbridge import InputError
from tests.dicom_files import AFFINE, VOXELS
from tests.helpers import assert_equal_in_world_coordinates, read_single_scan, save_nifti


def convert_with_itk(tmp_path, name, compress=False):
    """Convert a NIfTI file with ITK, which is thereby the oracle for the axes of both formats."""
    image = SimpleITK.ReadImage(save_nifti(tmp_path / "original.nii", VOXELS, AFFINE))
    (tmp_path / "converted").mkdir()
    SimpleITK.WriteImage(image, tmp_path / "converted" / name, compress)
    return tmp_path / "converted" / name


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd", "a.hdr"])
@pytest.mark.parametrize("compress", [False, True])
def test_itk_formats_give_equal_voxels_in_world_coordinates(tmp_path, name, compress):
    assert_equal_in_world_coordinates(
        read_single_scan(convert_with_itk(tmp_path, name, compress).parent), VOXELS, AFFINE
    )


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
@pytest.mark.parametrize(("compress", "corruption"), [(False, "truncated"), (True, "truncated"), (True, "bit flip")])
def test_corrupt_file_is_rejected(tmp_path, name, compress, corruption):
    path = convert_with_itk(tmp_path, name, compress)
    data = bytearray(path.read_bytes())
    data[-3000] ^= 1
    path.write_bytes(data[:-200] if corruption == "truncated" else data)
    with pytest.raises(InputError, match=name):
        read_single_scan(path)


def test_files_without_orientation_are_rejected(tmp_path):
    nibabel.save(nibabel.AnalyzeImage(VOXELS, AFFINE), tmp_path / "a.img")
    data = bytes(range(8))
    (tmp_path / "a.nrrd").write_bytes(b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n\n" + data)
    (tmp_path / "a.mha").write_bytes(
        b"NDims = 3\nDimSize = 2 2 2\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n" + data
    )
    for name in ("a.hdr", "a.nrrd", "a.mha"):
        with pytest.raises(InputError, match="left and right are unknown"):
            read_single_scan(tmp_path / name)


def test_channels_may_be_files_a_fourth_axis_or_vectors(tmp_path):
    channels = np.stack([VOXELS, VOXELS[::-1]])
    for index, channel in enumerate(channels):
        save_nifti(tmp_path / f"files/a_{index:04d}.nii", channel, AFFINE)
    path_4d = save_nifti(tmp_path / "a.nii", np.moveaxis(channels, 0, -1), AFFINE)
    SimpleITK.WriteImage(SimpleITK.ReadImage(path_4d), tmp_path / "a.mha")
    SimpleITK.WriteImage(
        SimpleITK.Compose([SimpleITK.ReadImage(path) for path in sorted((tmp_path / "files").iterdir())]),
        tmp_path / "a.nrrd",
    )
    for name in ("files", "a.nii", "a.mha", "a.nrrd"):
        np.testing.assert_array_equal(read_single_scan(tmp_path / name).voxels, channels)
