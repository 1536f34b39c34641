"""Reading and writing NIfTI."""

import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK

from shared.datasets.case import CaseLabels
from shared.datasets.reading import read_labels
from shared.errors import InputError
from shared.io.formats import nifti
from shared.io.labels.label_map_file import LabelMapFile
from shared.io.scan import Geometry
from shared.io.volume_file import VolumeFile
from tests.helpers import read_single_scan, save_nifti

VOXELS = np.random.default_rng(0).integers(0, 200, (12, 10, 8)).astype(np.int16)
AFFINE = np.array([[0, -2.0, 0, 30], [1.5, 0, 0, -20], [0, 0, 4.0, 5], [0, 0, 0, 1]])


def read_label_file(path, reference_geometry=None):
    source = LabelMapFile.from_volume(VolumeFile.from_path(path))
    return read_labels(CaseLabels(source), reference_geometry=reference_geometry)


def apply_scaling(image):
    converted = nibabel.Nifti1Image((VOXELS * 2 + 20).astype(np.uint16), AFFINE)
    converted.header.set_slope_inter(0.5, -10)
    return converted


def convert_to_big_endian(image):
    return nibabel.Nifti1Image(VOXELS, AFFINE, image.header.as_byteswapped(">"))


def convert_to_meters(image):
    converted = nibabel.Nifti1Image(VOXELS, np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
    converted.header.set_xyzt_units("meter")
    return converted


def remove_sform(image):
    image.set_qform(AFFINE, 1)
    image.set_sform(None, 0)
    return image


def append_singleton_axis(image):
    return nibabel.Nifti1Image(VOXELS[..., None], AFFINE)


def convert_to_nifti_2(image):
    return nibabel.Nifti2Image(VOXELS, AFFINE)


@pytest.mark.parametrize(
    "convert_image",
    [apply_scaling, convert_to_big_endian, convert_to_meters, remove_sform, append_singleton_axis, convert_to_nifti_2],
)
@pytest.mark.parametrize("name", ["scan.nii", "SCAN.NII.GZ"])
def test_storage_variants_give_equal_voxels_and_affine(tmp_path, convert_image, name):
    nibabel.save(convert_image(nibabel.Nifti1Image(VOXELS, AFFINE)), tmp_path / name)
    scan = read_single_scan(tmp_path / name)
    np.testing.assert_array_equal(scan.voxels, VOXELS[None])
    np.testing.assert_allclose(scan.geometry.affine, AFFINE, atol=1e-4)


def test_scan_without_orientation_is_rejected(tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, None), tmp_path / "scan.nii")
    with pytest.raises(InputError, match="left and right are unknown"):
        read_single_scan(tmp_path / "scan.nii")


@pytest.mark.parametrize("flips", [(-1, 1, 1), (-1, -1, 1)])
def test_qform_and_sform_with_conflicting_laterality_are_rejected(tmp_path, flips):
    image = nibabel.Nifti1Image(VOXELS, AFFINE)
    image.set_qform(np.diag([*flips, 1]) @ AFFINE, 1, update_affine=False)
    nibabel.save(image, tmp_path / "scan.nii")
    with pytest.raises(InputError, match="disagree on left and right"):
        read_single_scan(tmp_path / "scan.nii")


@pytest.mark.parametrize("corruption", ["truncated", "bit flip", "empty"])
def test_corrupt_gzip_is_rejected(tmp_path, corruption):
    voxels = np.tile(VOXELS, (4, 4, 4))
    data = bytearray(gzip.compress(nibabel.Nifti1Image(voxels, AFFINE).to_bytes(), compresslevel=0))
    data[-100] ^= corruption == "bit flip"
    (tmp_path / "scan.nii.gz").write_bytes({"truncated": data[:-400], "bit flip": data, "empty": b""}[corruption])
    with pytest.raises(InputError, match=r"scan\.nii\.gz cannot be read"):
        read_single_scan(tmp_path / "scan.nii.gz")


def test_header_that_exceeds_the_voxel_limit_is_rejected(tmp_path):
    header = nibabel.Nifti1Image(VOXELS, AFFINE).header
    header.set_data_shape((30000, 30000, 30000))
    header["vox_offset"] = 352
    (tmp_path / "scan.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(InputError, match=r"30000×30000×30000 voxels .* the limit"):
        read_single_scan(tmp_path / "scan.nii")


@pytest.mark.parametrize("value", [7.0, np.nan])
def test_constant_image_is_rejected(tmp_path, value):
    with pytest.raises(InputError, match="blank"):
        read_single_scan(save_nifti(tmp_path / "scan.nii", np.full((4, 4, 4), value, np.float32)))


def test_float_labels_are_rounded_and_interpolated_labels_are_rejected(tmp_path):
    labels = np.array([0, 0.9999, 205.0001, 850], np.float32).reshape(2, 2, 1)
    assert read_label_file(save_nifti(tmp_path / "a.nii", labels)).list_values() == [1, 205, 850]
    with pytest.raises(InputError, match="whole numbers"):
        read_label_file(save_nifti(tmp_path / "b.nii", labels + 0.4))


@pytest.mark.parametrize(("shift", "is_accepted"), [(1e-3, True), (1.0, False)])
def test_label_geometry_may_differ_from_image_geometry_only_by_rounding(tmp_path, shift, is_accepted):
    geometry = read_single_scan(save_nifti(tmp_path / "scan.nii", VOXELS, AFFINE)).geometry
    shifted_affine = AFFINE.copy()
    shifted_affine[0, 3] += shift
    path = save_nifti(tmp_path / "label.nii", VOXELS, shifted_affine)
    if is_accepted:
        np.testing.assert_array_equal(read_label_file(path, geometry).voxels, VOXELS)
    else:
        with pytest.raises(InputError, match="differ in spacing, origin or direction"):
            read_label_file(path, geometry)


def test_output_for_non_nifti_input_has_qform_and_sform():
    contents = nifti.encode_volume(VOXELS, Geometry(VOXELS.shape, AFFINE))
    header = nibabel.Nifti1Image.from_bytes(gzip.decompress(contents)).header
    for form, code in (header.get_qform(coded=True), header.get_sform(coded=True)):
        assert code == 1
        np.testing.assert_allclose(form, AFFINE, atol=1e-5)


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 2), (1, 1), (1, 4), (0, 2), (1, 0)])
@pytest.mark.parametrize("unit", ["mm", "meter"])
def test_output_has_the_forms_of_the_input_and_none_of_its_text(tmp_path, qform_code, sform_code, unit):
    image = nibabel.Nifti1Image(VOXELS, None)
    image.set_sform(nibabel.affines.from_matvec(np.eye(3), [30, -20, 10]) @ AFFINE, sform_code)
    image.set_qform(AFFINE, qform_code)
    image.header.set_xyzt_units(unit)
    image.header["descrip"] = image.header["aux_file"] = "SECRET"
    input_path = tmp_path / "scan.nii"
    output_path = tmp_path / "output.nii.gz"
    nibabel.save(image, input_path)
    output_path.write_bytes(nifti.encode_volume(VOXELS, read_single_scan(input_path).geometry))

    expected = nibabel.load(input_path).header
    actual = nibabel.load(output_path).header
    np.testing.assert_equal(actual.get_qform(coded=True), expected.get_qform(coded=True))
    np.testing.assert_equal(actual.get_sform(coded=True), expected.get_sform(coded=True))
    assert SimpleITK.ReadImage(output_path).IsSameImageGeometryAs(SimpleITK.ReadImage(input_path))
    assert b"SECRET" not in gzip.decompress(output_path.read_bytes())
