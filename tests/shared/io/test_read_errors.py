"""Read errors name their root cause."""

import os

import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from segbridge import InputError
from shared.io.dicom.series import DicomSeries
from shared.io.volume_file import VolumeFile
from tests.dicom_files import VOXELS, build_classic_series, save_series
from tests.helpers import read_single_scan, save_nifti

FILE_NAMES = ["a.nii.gz", "a.nrrd", "a.png", "a.dcm"]


def get_error_message(path):
    volume = VolumeFile.from_path(path) or DicomSeries("a", (str(path),), "1.2", "")
    with pytest.raises(InputError) as error_info:
        volume.read()
    return str(error_info.value)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_missing_file_and_dangling_link_are_distinguished(tmp_path, name):
    assert f"{name} does not exist" in get_error_message(tmp_path / name)
    (tmp_path / name).symlink_to("unmounted")
    assert "is a link to unmounted, which does not exist" in get_error_message(tmp_path / name)


def test_dangling_link_to_a_slice_is_reported(tmp_path):
    (save_series(tmp_path, build_classic_series()) / "notes.txt").symlink_to("unrelated")
    read_single_scan(tmp_path)
    (tmp_path / "IM5").symlink_to("unmounted")
    with pytest.raises(InputError, match="IM5 is a link to unmounted"):
        read_single_scan(tmp_path)


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
@pytest.mark.parametrize("name", FILE_NAMES)
def test_permission_error_is_named(tmp_path, name):
    (tmp_path / name).touch(mode=0)
    assert "permission denied" in get_error_message(tmp_path / name)


@pytest.mark.parametrize("length", [200, -20])
def test_truncated_file_is_reported_as_truncated(tmp_path, length):
    (dicom_path,) = save_series(tmp_path / "dicom", build_classic_series(VOXELS[..., :1])).iterdir()
    for path in (dicom_path, save_nifti(tmp_path / "a.nii", VOXELS)):
        path.write_bytes(path.read_bytes()[:length])
        assert "truncated or damaged" in get_error_message(path)


def test_unsupported_transfer_syntax_is_named(tmp_path):
    (dataset,) = build_classic_series(VOXELS[..., :1])
    dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    dataset.PixelData = encapsulate([bytes(8)])
    with pytest.raises(InputError, match="transfer syntax, MPEG2 Main Profile / Main Level, is not supported"):
        read_single_scan(save_series(tmp_path, [dataset]))


@pytest.mark.parametrize(
    "keyword", ["SeriesInstanceUID", "Rows", "Columns", "PixelSpacing", "ImageOrientationPatient", "BitsAllocated"]
)
def test_missing_attribute_is_named(tmp_path, keyword):
    slices = build_classic_series()
    for dataset in slices:
        delattr(dataset, keyword)
    with pytest.raises(InputError, match=f"the attribute .*{keyword.replace('sA', 's A')}") as error_info:
        read_single_scan(save_series(tmp_path, slices))
    assert "damaged" not in str(error_info.value)
