"""Other projects' label files, and synthetic files modeled on public bug reports."""

import shutil
from pathlib import Path

import pytest
import SimpleITK
from numpy.testing import assert_equal

import segbridge
from tests.label_files import get_dice, read_structures

DATA_DIRECTORY = Path(__file__).parents[4] / "shared/data"
SYNTHETIC_DIRECTORY = DATA_DIRECTORY / "faults"
FORMATS_DIRECTORY = DATA_DIRECTORY / "formats"
BOX_VOXEL_COUNTS = {"liver": 216, "spleen": 512, "kidney": 64}

pytestmark = pytest.mark.skipif(not FORMATS_DIRECTORY.exists(), reason="needs ../shared/data")


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("seg_nrrd_with_layers", None, [BOX_VOXEL_COUNTS]),
        ("seg_nrrd_cropped_to_extent", None, [BOX_VOXEL_COUNTS]),
        ("seg_nrrd_with_swapped_values", None, [{"liver": 216, "spleen": 512}] * 2),
        ("scans_with_structure_folders", None, [{"liver": 216, "spleen": 512}] * 2),
        ("seg_with_three_segments", {"organ": [1, 3]}, [{"organ": 280}]),
        ("series_with_rtstruct", None, [{"spleen": 512}]),
    ],
)
def test_structures_have_expected_voxel_counts(name, labels, expected):
    cases = read_structures(SYNTHETIC_DIRECTORY / name, labels=labels).values()
    assert [{name: mask.sum() for name, mask in masks.items()} for masks in cases] == expected


@pytest.mark.parametrize(
    ("directory", "prediction", "reference", "structure_count"),
    [
        ("seg_nrrd_with_swapped_values", "labels/case1.seg.nrrd", "labels/case2.seg.nrrd", 2),
        ("dataset_with_ignore_label", "predictions", "labelsTr", 1),
        ("seg_with_unaligned_frames", "labels/case1.dcm", "truth.nii.gz", 1),
        ("png_mask_with_soft_edges", "masks", "masks", 1),
        ("series_with_rtstruct", ".", ".", 1),
    ],
)
def test_equivalent_labels_score_dice_100(directory, prediction, reference, structure_count):
    result = segbridge.evaluate(
        SYNTHETIC_DIRECTORY / directory / prediction, SYNTHETIC_DIRECTORY / directory / reference
    )
    assert list(get_dice(result).values()) == [100] * structure_count


@pytest.mark.parametrize(
    ("seg", "segment", "nrrd", "value"),
    [
        ("liver.dcm", "Liver", "liver_seg.nrrd", 1),
        ("partial_overlaps.dcm", "GREEN", "partial_overlaps-1.nrrd", 1),
        ("partial_overlaps.dcm", "ORANGE", "partial_overlaps-2.nrrd", 2),
        ("partial_overlaps.dcm", "PURPLE", "partial_overlaps-3.nrrd", 3),
        ("partial_overlaps.dcm", 4, "partial_overlaps-1.nrrd", 4),
        ("partial_overlaps.dcm", 5, "partial_overlaps-1.nrrd", 5),
    ],
)
def test_each_dcmqi_segment_matches_its_nrrd(tmp_path, seg, segment, nrrd, value):
    shutil.copytree(FORMATS_DIRECTORY / "dcmqi/ct-3slice", tmp_path / "a", copy_function=shutil.copyfile)
    (tmp_path / "a").chmod(0o700)
    shutil.copyfile(FORMATS_DIRECTORY / "dcmqi" / seg, tmp_path / seg)
    expected = value == SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(FORMATS_DIRECTORY / "dcmqi" / nrrd)).T
    assert_equal(read_structures(tmp_path, labels={"x": segment}), {"a": {"x": expected}})
    result = segbridge.evaluate(
        FORMATS_DIRECTORY / "dcmqi" / nrrd, FORMATS_DIRECTORY / "dcmqi" / seg, labels={"x": value}
    )
    assert get_dice(result) == {"x": 100}


@pytest.mark.parametrize(("name", "structure_count"), [("Segmentation", 7), ("SegmentationOverlapping", 8)])
def test_slicerio_segment_names_are_read(tmp_path, name, structure_count):
    for file_name in ("CTChest4.nrrd", f"{name}.seg.nrrd"):
        shutil.copyfile(FORMATS_DIRECTORY / "slicerio" / file_name, tmp_path / file_name)
    summary = segbridge.check(tmp_path)
    assert (summary.problems, len(summary.labels), summary.labels[0].name) == ((), structure_count, "ribs")


def test_rt_utils_contour_hole_is_preserved():
    (masks,) = read_structures(FORMATS_DIRECTORY / "rt-utils").values()
    # Both contours lie at z = 60 mm: a square from -51 to -27 mm, and a hole around its center.
    mask = masks["ROI-1"]
    assert mask.any(axis=(0, 1)).tolist() == [True, False]
    assert (mask[153, 153, 0], mask[176, 176, 0]) == (True, False)
