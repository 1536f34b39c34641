"""Reading DICOM series into volumes."""

import copy
from pathlib import Path

import gdcm
import nibabel
import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.fileset import FileSet

import segbridge
from segbridge import InputError
from shared.datasets.discovery import find_images
from tests.dicom_files import AFFINE, VOXELS, build_classic_series, build_enhanced_series, save_series
from tests.helpers import ORIENTATIONS, assert_equal_in_world_coordinates, read_single_scan

REAL_SERIES_DIRECTORY = Path(__file__).parents[4] / "shared/data/dicom"


def test_shuffled_series_is_read_in_all_48_orientations(tmp_path):
    voxels = VOXELS[:4, :3]
    for index, orientation in enumerate(ORIENTATIONS):
        image = nibabel.Nifti1Image(voxels, AFFINE).as_reoriented(orientation)
        directory = save_series(tmp_path / str(index), build_classic_series(np.asarray(image.dataobj), image.affine))
        assert_equal_in_world_coordinates(read_single_scan(directory), voxels, AFFINE)


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless", "ImplicitVRLittleEndian"]
)
@pytest.mark.parametrize("convert_slices", [list, build_enhanced_series])
def test_lossless_transfer_syntaxes_give_equal_voxels(tmp_path, syntax, convert_slices):
    for path in save_series(tmp_path, convert_slices(build_classic_series())).iterdir():
        reader = gdcm.ImageReader()
        transcoder = gdcm.ImageChangeTransferSyntax()
        writer = gdcm.PixmapWriter()
        reader.SetFileName(str(path))
        assert reader.Read()
        transcoder.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        transcoder.SetInput(reader.GetImage())
        assert transcoder.Change()
        writer.SetFileName(str(path))
        writer.SetFile(reader.GetFile())
        writer.SetPixmap(transcoder.GetOutput())
        assert writer.Write()
    assert_equal_in_world_coordinates(read_single_scan(tmp_path), VOXELS, AFFINE)


@pytest.mark.parametrize("convert_slices", [list, build_enhanced_series])
def test_rescale_is_applied_per_slice(tmp_path, convert_slices):
    slices = build_classic_series()
    for index, dataset in enumerate(slices):
        dataset.RescaleSlope = 0.5 + index
        dataset.RescaleIntercept = -100 * index
    expected = VOXELS * (0.5 + np.arange(5)) - 100 * np.arange(5)
    assert_equal_in_world_coordinates(
        read_single_scan(save_series(tmp_path, convert_slices(slices[::-1]))), expected, AFFINE
    )


def test_files_without_a_preamble_are_read(tmp_path):
    for index, dataset in enumerate(build_classic_series()):
        del dataset.file_meta
        dataset.save_as(tmp_path / str(index), implicit_vr=True)
    assert_equal_in_world_coordinates(read_single_scan(tmp_path), VOXELS, AFFINE)


def test_series_across_directories_with_a_duplicate_slice_is_one_volume(tmp_path):
    slices = build_classic_series()
    save_series(tmp_path / "a/deep/down", [*slices[:3], slices[1]])
    save_series(tmp_path / "b", slices[3:])
    assert_equal_in_world_coordinates(read_single_scan(tmp_path), VOXELS, AFFINE)


def test_export_is_split_by_series_and_other_objects_are_listed_as_skipped(tmp_path):
    report = Dataset()
    (screenshot,) = build_classic_series(VOXELS[..., :1], SOPClassUID=uid.SecondaryCaptureImageStorage)
    report.file_meta = FileMetaDataset()
    report.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    report.update({"SOPClassUID": uid.BasicTextSRStorage, "SOPInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.4"})
    del screenshot.ImagePositionPatient
    localizer = build_classic_series(VOXELS[..., :2], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    save_series(
        tmp_path / "patient 1",
        [*build_classic_series(), *build_classic_series(SeriesNumber=7), *localizer, report, screenshot],
    )
    save_series(tmp_path / "patient 2/study/series", build_classic_series())
    FileSet().write(tmp_path)
    (tmp_path / "viewer.png").touch()
    dataset = find_images(tmp_path)
    assert [case.name for case in dataset.cases] == ["patient 1_s2", "patient 1_s7", "patient 2"]
    assert not dataset.problems
    assert len(dataset.skipped) == 4
    assert all(kind in " ".join(dataset.skipped) for kind in ("localizer", "report", "screenshot", "viewer.png"))


def test_two_echoes_in_one_series_are_split(tmp_path):
    for echo in (1, 2):
        slices = build_classic_series(VOXELS + echo, SeriesInstanceUID="1.2.3", PatientID="a", EchoNumbers=echo)
        save_series(tmp_path / "a", slices)
    summary = segbridge.check(tmp_path)
    assert (summary.cases, summary.patients, summary.problems) == (2, 1, ())


def test_series_copied_to_two_directories_is_two_cases_and_one_patient(tmp_path):
    slices = build_classic_series()
    for name in ("a", "b"):
        save_series(tmp_path / name, slices)
    summary = segbridge.check(tmp_path)
    assert (summary.cases, summary.patients) == (2, 1)


def translate_slice(slices, index, offset):
    slices[index].ImagePositionPatient = (np.array(slices[index].ImagePositionPatient) + offset).round(4).tolist()
    return slices


def update_third_slice(slices, **attributes):
    slices[2].update(attributes)
    return slices


def append_second_phase(slices):
    second_phase = copy.deepcopy(slices)
    for dataset in second_phase:
        dataset.PixelData = dataset.PixelData[::-1]
    return slices + second_phase


def convert_to_rgb(slices):
    for dataset in slices:
        dataset.set_pixel_data(np.zeros((36, 40, 3), np.uint8), "RGB", 8)
    return slices


@pytest.mark.parametrize(
    ("corrupt_series", "expected_message"),
    [
        (lambda slices: slices[:2] + slices[3:], "from 4 to 8 mm apart: a slice is missing"),
        (lambda slices: translate_slice(slices, 4, (0.56, 0, 1.92)), "unevenly spaced"),
        (lambda slices: translate_slice(slices, 2, (0, 6, 0)), "shifted in-plane"),
        (append_second_phase, "two echoes or phases"),
        (lambda slices: update_third_slice(slices, ImageOrientationPatient=[1, 0, 0, 0, 1, 0]), "a slice is missing"),
        (
            lambda slices: update_third_slice(slices[:3], ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
            "differ in orientation",
        ),
        (lambda slices: update_third_slice(slices, ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"]), "Siemens mosaic"),
        (convert_to_rgb, "in color"),
        (lambda slices: update_third_slice(slices, Rows=65535, Columns=65535), "the limit is"),
    ],
)
def test_irregular_series_is_rejected_with_the_cause(tmp_path, corrupt_series, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_single_scan(save_series(tmp_path, corrupt_series(build_classic_series())))


def test_slice_truncated_at_any_length_is_reported(tmp_path):
    slices = build_classic_series()
    last_path = tmp_path / "last"
    save_series(tmp_path, slices[:-1])
    slices[-1].save_as(last_path, enforce_file_format=True)
    contents = last_path.read_bytes()
    for length in (*range(132, 1100, 9), len(contents) - 10):
        last_path.write_bytes(contents[:length])
        assert segbridge.check(tmp_path).problems, length


@pytest.mark.skipif(not REAL_SERIES_DIRECTORY.exists(), reason="needs dicom2nifti's test data in ../shared/data/dicom")
class TestRealScanners:
    @pytest.mark.parametrize(
        "reference_path",
        sorted(REAL_SERIES_DIRECTORY.rglob("*_ground_truth.nii.gz")),
        ids=lambda path: "/".join(path.parts[-3:]),
    )
    def test_series_matches_reference_nifti(self, reference_path):
        scan = read_single_scan(reference_path.with_name(reference_path.name.removesuffix("_ground_truth.nii.gz")))
        expected = nibabel.load(reference_path)
        voxels = expected.get_fdata().reshape(expected.shape[:3])
        affine = expected.affine
        if voxels.shape[2] == 1:  # One slice has no step to the next, so converters differ on that column.
            affine[:3, 2] = scan.geometry.affine[:3, 2]
        assert_equal_in_world_coordinates(scan, voxels, affine, tolerance=1e-3)

    def test_two_stacks_of_different_orientation_are_rejected(self):
        with pytest.raises(InputError, match="differ in orientation"):
            read_single_scan(REAL_SERIES_DIRECTORY / "failing/sliceorientation")
