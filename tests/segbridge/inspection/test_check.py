"""The contact sheet, the model compatibility check and the warnings of `check`."""

import nibabel
import numpy as np
import pytest
from PIL import Image

import segbridge
from segbridge.cli.render import render_data_summary
from tests.dicom_files import build_classic_series, save_series
from tests.helpers import ORIENTATIONS, run_cli, save_nifti


def test_contact_sheet_uses_radiological_orientation(tmp_path):
    labels = np.zeros((40, 40, 40), np.uint8)
    labels[30:36, 28:34, 10:20] = 1  # With a RAS+ affine: right and anterior.
    image = np.random.default_rng(0).random(labels.shape, np.float32)
    for directory, voxels in (("images", image), ("labels", labels)):
        reoriented_image = nibabel.Nifti1Image(voxels, np.eye(4)).as_reoriented(ORIENTATIONS[37])
        save_nifti(tmp_path / directory / "患者.nii", np.asarray(reoriented_image.dataobj), reoriented_image.affine)
    assert run_cli("check", tmp_path, cwd=tmp_path).returncode == 0
    axial = np.asarray(Image.open(tmp_path / "contact-sheet.png"))[40:200, 4:164]
    rows, columns = np.nonzero((axial == (0xE6, 0x9F, 0x00)).all(-1))
    assert (columns.min(), columns.max(), rows.min(), rows.max()) == (16, 39, 24, 47)


def test_contact_sheet_overwrites_only_a_contact_sheet(mr_data, tmp_path):
    for _ in range(2):
        segbridge.check(mr_data, sheet=tmp_path / "sheet.png")
    Image.new("L", (4, 4)).save(tmp_path / "unrelated.png")
    with pytest.raises(segbridge.InputError, match="not a contact sheet"):
        segbridge.check(mr_data, sheet=tmp_path / "unrelated.png")


def test_check_reports_spacing_coverage_and_channel_mismatches(original_sites, mr_data, tmp_path):
    assert segbridge.check(mr_data, bundle=original_sites.bundle).fits_model
    image = nibabel.load(next((mr_data / "imagesTr").iterdir()))
    nibabel.save(image.slicer[:, :, 4:7], tmp_path / "short.nii")
    nibabel.save(image.slicer[::4], tmp_path / "coarse.nii")
    save_nifti(tmp_path / "double.nii", np.stack([image.dataobj] * 2, -1), image.affine)
    summary = segbridge.check(tmp_path, bundle=original_sites.bundle)
    assert summary.fits_model is False
    assert [warning.split(", and")[0] for warning in summary.warnings] == [
        "case coarse: its spacing along a row is 28 mm",
        "case short: it covers 48 mm across slices",
    ]
    assert "case double: it has 2 channel(s) but the model takes 1" in summary.problems[-1]


def render_summary(summary):
    return "\n".join(part for part in render_data_summary(summary) if isinstance(part, str))


def test_rendered_summary_matches_compatibility_result(original_sites, mr_data, tmp_path):
    nibabel.save(nibabel.load(next((mr_data / "imagesTr").iterdir())).slicer[::4], tmp_path / "a.nii")
    text = render_summary(segbridge.check(tmp_path, bundle=original_sites.bundle))
    assert "Not all scans fit" in text
    assert text.endswith("\n1 warning(s) found.")
    (tmp_path / "a.nii").write_bytes(b"damaged")
    summary = segbridge.check(tmp_path, bundle=original_sites.bundle)
    assert summary.fits_model is False
    assert "No scan can be read" in render_summary(summary)


def test_dicom_channel_is_named_after_modality(tmp_path):
    save_series(tmp_path / "a", build_classic_series())
    assert segbridge.check(tmp_path).channels == ("CT",)
    save_series(tmp_path / "b", build_classic_series(Modality="MR"))
    summary = segbridge.check(tmp_path)
    assert (summary.channels, summary.problems) == (("CT or MR",), ())


def test_model_accepts_series_of_another_modality(original_sites, tmp_path):
    summary = segbridge.check(
        save_series(tmp_path / "a", build_classic_series(Modality="MR")), bundle=original_sites.bundle
    )
    assert (summary.channels, summary.problems) == (("MR",), ())


def test_check_warns_when_seg_export_is_impossible(tmp_path):
    slices = build_classic_series()
    save_series(tmp_path / "good", build_classic_series())
    for image in slices:
        del image.StudyInstanceUID
    save_series(tmp_path / "bad", slices)
    (warning,) = segbridge.check(tmp_path).warnings
    assert warning.startswith("case bad: it cannot get a DICOM SEG")
