"""Labels in layers, crops, contours and several files."""

import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from numpy.testing import assert_equal

import segbridge
from segbridge import InputError
from shared.config.structure import Structure
from shared.datasets.discovery import find_images
from shared.datasets.reading import read_scan
from shared.io.dicom import seg_writing
from shared.io.labels.polygons import rasterize_polygons
from shared.io.result_summary import ResultSummary
from tests.dicom_files import AFFINE, build_classic_series, save_series
from tests.helpers import save_nifti
from tests.label_files import (
    IMAGE,
    KIDNEY,
    LIVER,
    LPS_AFFINE,
    SPLEEN,
    TUMOR,
    create_box,
    create_rectangle,
    create_rtstruct,
    create_seg,
    get_dice,
    outline_box,
    read_structures,
    save_dataset,
    write_nrrd,
    write_slicer,
)

ORGANS = {"liver": LIVER, "spleen": SPLEEN, "kidney": KIDNEY}
TWO_ORGANS = {"liver": LIVER, "spleen": SPLEEN}
CROP = np.s_[1:12, 1:9, 1:5]


def write_layers(path):
    locations = {"liver": (0, 1), "spleen": (0, 2), "kidney": (1, 1)}
    segments = [{"Name": name, "Layer": layer, "LabelValue": value} for name, (layer, value) in locations.items()]
    return write_nrrd(path, np.stack([LIVER + 2 * SPLEEN, KIDNEY]), segments=segments)


def write_legacy_layers(path):
    empty_layers = [np.zeros_like(LIVER)] * 20
    segments = [{"Name": name} for name in (*ORGANS, *(f"empty {index}" for index in range(20)))]
    return write_nrrd(path, np.stack([*ORGANS.values(), *empty_layers]), segments=segments)


def write_crop(path):
    return write_slicer(path, {name: mask[CROP] for name, mask in ORGANS.items()}, origin=(1, 1, 1))


def write_flipped_with_margin(path):
    masks = {name: np.pad(mask, 2)[::-1] for name, mask in ORGANS.items()}
    return write_slicer(path, masks, origin=(14, -2, -2), directions="(-1,0,0) (0,1,0) (0,0,1)")


@pytest.mark.parametrize("write_labels", [write_layers, write_legacy_layers, write_crop, write_flipped_with_margin])
def test_slicer_segmentation_is_read_on_scan_grid(tmp_path, write_labels):
    write_nrrd(tmp_path / "images/a.nrrd", IMAGE)
    path = write_labels(tmp_path / "labels/a.seg.nrrd")
    assert_equal(read_structures(tmp_path), {"a": ORGANS})
    assert get_dice(segbridge.evaluate(write_crop(tmp_path / "b.seg.nrrd"), path)) == dict.fromkeys(ORGANS, 100)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"origin": (0.5, 0, 0)}, "do not coincide"), ({"origin": (5, 0, 0)}, "outside the image")],
)
def test_slicer_segmentation_on_another_grid_is_rejected(tmp_path, options, expected_message):
    write_nrrd(tmp_path / "images/a.nrrd", IMAGE)
    write_slicer(tmp_path / "labels/a.seg.nrrd", ORGANS, **options)
    assert expected_message in segbridge.check(tmp_path).problems[0]


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{}.nrrd", "{}.seg.nrrd"),
        ("{}.nrrd", "{}-label.nrrd"),
        ("{}/CT chest.nrrd", "{}/Segmentation.seg.nrrd"),
    ],
)
def test_colocated_slicer_segmentation_is_paired_with_scan(tmp_path, image, label):
    for name in ("p1", "p2"):
        write_nrrd(tmp_path / image.format(name), IMAGE)
        write_layers(tmp_path / label.format(name))
    assert_equal(read_structures(tmp_path), {"p1": ORGANS, "p2": ORGANS})
    assert [case.name for case in find_images(tmp_path).cases] == ["p1", "p2"]


def write_structure(path, name, mask, slices):
    if path.name.endswith(".seg.nrrd"):
        write_slicer(path, {"Segment_1": mask[CROP]}, origin=(1, 1, 1))
    elif path.name.endswith(".rt.dcm"):
        save_dataset(path, create_rtstruct(slices, {name: outline_box(mask)}))
    elif path.suffix == ".dcm":
        save_dataset(path, create_seg(slices, [(name, mask)]))
    elif path.suffix == ".nrrd":
        write_nrrd(path, mask[CROP], origin=(1, 1, 1))
    else:
        save_nifti(path, mask.astype(np.uint8) * 255, LPS_AFFINE)


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{case}/ct.nii.gz", "{case}/segmentations/{name}.nii.gz"),
        ("{case}/img.nii", "{case}/structures/{name}.nrrd"),
        ("{case}/image.nii", "{case}/mask_{name}.nii"),
        ("{case}/ct.nii", "{case}/{name}.seg.nrrd"),
        ("images/{case}.nii", "labels/{case}/{name}.nii"),
        ("images/{case}.nii", "labels/{case}/{name}.seg.nrrd"),
        ("imagesTr/{case}_0000.nii", "labelsTr/{case}_{name}.nii"),
        ("images/{case}.nii", "masks/{name}/{case}.nii"),
        ("{case}/ct", "{case}/segmentations/{name}.nii"),
        ("{case}/ct", "{case}/{name}.dcm"),
        ("images/{case}", "labels/{case}_{name}.dcm"),
        ("images/{case}", "labels/{case}/{name}.rt.dcm"),
    ],
)
def test_per_structure_label_files_are_combined(tmp_path, image, label):
    root = tmp_path / "data"
    expected = {"s1": TWO_ORGANS, "s2": {"liver": KIDNEY, "spleen": SPLEEN}}
    for case, masks in expected.items():
        slices = build_classic_series(IMAGE, LPS_AFFINE)
        if ".nii" in image:
            save_nifti(root / image.format(case=case), IMAGE, LPS_AFFINE)
        else:
            save_series(root / image.format(case=case), slices)
        for name, mask in masks.items():
            write_structure(root / label.format(case=case, name=name), name, mask, slices)
        write_slicer(tmp_path / f"out/{case}.seg.nrrd", dict(reversed(masks.items())))
    assert_equal(read_structures(root), expected)
    assert [case.name for case in find_images(root).cases] == ["s1", "s2"]
    references = root if label.startswith("{") else root / label.partition("/")[0]
    result = segbridge.evaluate(tmp_path / "out", references)
    assert (get_dice(result), list(result.cases)) == ({"liver": 100, "spleen": 100}, ["s1", "s2"])


def test_structure_file_with_several_values_is_rejected(tmp_path):
    save_nifti(tmp_path / "s1/ct.nii", IMAGE)
    save_nifti(tmp_path / "s1/segmentations/organs.nii", (LIVER + 2 * SPLEEN).astype(np.uint8))
    assert "has 2 label values" in segbridge.check(tmp_path).problems[0]


@pytest.mark.parametrize("pad_frames", [False, True])
@pytest.mark.parametrize("size", [(11, 11), (12, 9), (10, 10)])
def test_binary_seg_is_read_for_any_frame_size(tmp_path, size, pad_frames):
    mask = np.random.default_rng(0).random((*size, 6)) < 0.5
    slices = build_classic_series(IMAGE[: size[0], : size[1]])
    seg = save_dataset(tmp_path / "a.dcm", create_seg(slices, [("label_1", mask)], pad_frames))
    truth = save_nifti(tmp_path / "truth.nii", mask.astype(np.uint8), AFFINE)
    assert get_dice(segbridge.evaluate(seg, truth)) == {"label_1": 100}


def test_overlapping_voxels_are_assigned_to_smaller_segment(tmp_path):
    for name, segments in (("a", [("tumor", TUMOR), ("liver", LIVER)]), ("b", [("liver", LIVER), ("tumor", TUMOR)])):
        slices = build_classic_series(IMAGE)
        save_dataset(save_series(tmp_path / name, slices) / "seg", create_seg(slices, segments))
    assert_equal(read_structures(tmp_path), {name: {"liver": LIVER & ~TUMOR, "tumor": TUMOR} for name in "ab"})
    summary = segbridge.check(tmp_path)
    assert summary.problems == ()
    assert "case a: 6 voxel(s) of 'liver' overlap the smaller 'tumor'" in summary.warnings[0]
    assert_equal(read_structures(tmp_path, labels={"liver": "liver"})["a"], {"liver": LIVER})
    assert segbridge.check(tmp_path, labels={"liver": ["liver", "tumor"]}).warnings == ()


def test_seg_without_optional_attributes_is_read(tmp_path):
    slices = build_classic_series(IMAGE)
    seg = create_seg(slices, [("", LIVER)])
    del seg.SegmentSequence[0].SegmentLabel, seg.ReferencedSeriesSequence[0].SeriesInstanceUID
    del seg.Modality, seg.NumberOfFrames, seg.SegmentationType
    del seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SliceThickness
    for group in seg.PerFrameFunctionalGroupsSequence:
        del group.SegmentIdentificationSequence
    save_dataset(save_series(tmp_path / "a", slices) / "seg", seg)
    assert_equal(read_structures(tmp_path), {"a": {"label_1": LIVER}})


def test_slicer_and_rtstruct_files_without_optional_attributes_are_read(tmp_path):
    write_nrrd(tmp_path / "images/a.nrrd", IMAGE)
    write_nrrd(tmp_path / "labels/a.seg.nrrd", LIVER + 2 * SPLEEN, segments=[{"Name": "liver"}, {"ID": "x"}])
    slices = build_classic_series(IMAGE)
    save_series(tmp_path / "images/b", slices)
    rtstruct = create_rtstruct(slices, {"liver": outline_box(LIVER), "empty": [], "marker": [(0, [(1, 1)])]})
    rtstruct.ROIContourSequence[2].ContourSequence[0].ContourGeometricType = "POINT"
    del rtstruct.ReferencedFrameOfReferenceSequence, rtstruct.ROIContourSequence[1].ContourSequence
    save_dataset(tmp_path / "labels/b.dcm", rtstruct)
    assert_equal(read_structures(tmp_path), {"a": {"liver": LIVER, "label_2": SPLEEN}, "b": {"liver": LIVER}})


OUTER = create_rectangle(0.5, 0.5, 9.5, 9.5)
HOLE = create_rectangle(2.5, 2.5, 7.5, 7.5)
RING = create_box((1, 1, 2), (10, 10, 3)) & ~create_box((3, 3, 2), (8, 8, 3))


@pytest.mark.parametrize(
    ("polygons", "contour_type", "expected"),
    [
        ([HOLE, OUTER], "CLOSED_PLANAR", RING),
        ([OUTER, HOLE], "CLOSEDPLANAR_XOR", RING),
        ([[*OUTER, OUTER[0], HOLE[0], *HOLE[::-1]]], "CLOSED_PLANAR", RING),
        ([create_rectangle(1, 1, 9, 9), create_rectangle(2, 2, 8, 8)], "CLOSED_PLANAR", RING),
        ([OUTER, HOLE, create_rectangle(4.5, 4.5, 5.5, 5.5)], "CLOSED_PLANAR", RING | create_box((5, 5, 2), (6, 6, 3))),
        ([OUTER, create_rectangle(6.5, 0.5, 20, 9.5)], "CLOSED_PLANAR", create_box((1, 1, 2), (13, 10, 3))),
    ],
    ids=["nested", "xor", "keyhole", "through pixel centers", "island", "intersecting and clipped"],
)
def test_rtstruct_rasterization_preserves_holes(tmp_path, polygons, contour_type, expected):
    slices = build_classic_series(IMAGE)
    rtstruct = create_rtstruct(slices, {"wall": [(2, polygon) for polygon in polygons]}, contour_type)
    save_dataset(save_series(tmp_path / "a", slices) / "rs", rtstruct)
    assert_equal(read_structures(tmp_path), {"a": {"wall": expected}})


@given(seed=st.integers(0, 2**32))
def test_polygon_rasterization_matches_matplotlib(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False) + rng.random()
    vertices = np.c_[np.cos(angles), np.sin(angles)] * rng.uniform(2, 12, (9, 1)) + rng.uniform(5, 15, 2)
    centers = np.argwhere(np.ones((20, 17)))
    inner, outer = (
        Polygon([*vertices, vertices[0]], closed=True).contains_points(centers, radius=radius).reshape(20, 17)
        for radius in (-0.03, 0.03)
    )
    mask = rasterize_polygons([vertices], (20, 17), use_xor=False)
    assert (inner <= mask).all()
    assert (mask <= outer).all()


def test_contours_between_slices_are_rejected(tmp_path):
    slices = build_classic_series(IMAGE, LPS_AFFINE)
    rtstruct = create_rtstruct(slices, {"liver": outline_box(LIVER)})
    for image in slices:
        image.ImagePositionPatient[2] += 0.4
    save_dataset(save_series(tmp_path / "a", slices) / "rs", rtstruct)
    assert "lies between slices" in segbridge.check(tmp_path).problems[0]


@pytest.mark.skipif(not shutil.which("plastimatch"), reason="needs plastimatch")
def test_plastimatch_rtstruct_round_trip_preserves_mask(tmp_path):
    distances = np.linalg.norm(np.mgrid[:8, :24, :24].T - (3.5, 11.2, 12.4), axis=-1).T
    shell = (distances < 9) & (distances > 4)
    (tmp_path / "masks").mkdir()
    for path, voxels in (("ct.nrrd", distances.astype(np.int16)), ("masks/shell.nrrd", shell.astype(np.uint8))):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels), tmp_path / path)
    arguments = ["convert", "--input", "ct.nrrd", "--input-prefix", "masks", "--output-dicom", "data/a"]
    subprocess.run(["plastimatch", *arguments], cwd=tmp_path, check=True, capture_output=True)
    assert_equal(read_structures(tmp_path / "data"), {"a": {"shell": shell.T}})


def create_irregular_series(tilt, positions):
    slices = build_classic_series(IMAGE, LPS_AFFINE)
    for number, (image, position) in enumerate(zip(slices, positions, strict=True), 1):
        image.ImagePositionPatient = [0, round(tilt * position, 4), position]
        image.InstanceNumber = number
    return slices


@pytest.mark.parametrize(("tilt", "positions"), [(0.3, range(6)), (0, (0, 1, 2, 5, 8, 11)), (0.3, (0, 1, 2, 5, 8, 11))])
def test_dicom_labels_on_resampled_series_preserve_volumes(tmp_path, tilt, positions):
    root = tmp_path / "data"
    slices = create_irregular_series(tilt, positions)
    save_series(root / "images/a", slices)
    save_dataset(root / "labels/a.dcm", create_seg(slices, list(TWO_ORGANS.items())))
    structures = read_structures(root)["a"]
    (case,) = find_images(root).cases
    geometry = read_scan(case).geometry
    for name, mask in TWO_ORGANS.items():
        assert structures[name].sum() * geometry.spacing.prod() == pytest.approx(
            mask.sum(axis=(0, 1)) @ np.gradient(positions)
        )

    rois = {name: outline_box(mask) for name, mask in TWO_ORGANS.items()}
    rtstruct = save_dataset(tmp_path / "a.dcm", create_rtstruct(slices, rois))
    values = (structures["liver"] + 2 * structures["spleen"]).astype(np.uint8)
    nifti = save_nifti(tmp_path / "nifti/a.nii", values, geometry.affine)
    summary = ResultSummary(model_number=1, colors=dict.fromkeys(TWO_ORGANS, "#E69F00"))
    exported_seg = tmp_path / "exported.dcm"
    exported_seg.write_bytes(
        seg_writing.encode_seg(values, case.images[0], [Structure("liver", 1), Structure("spleen", 2)], summary)
    )
    pairs = [(prediction, root / "labels/a.dcm") for prediction in (rtstruct, nifti, exported_seg)]
    for pair in [*pairs, (exported_seg, nifti), (nifti, exported_seg), (exported_seg, exported_seg)]:
        assert get_dice(segbridge.evaluate(*pair, labels={"liver": 1, "spleen": 2})) == {"liver": 100, "spleen": 100}


def test_evaluate_rejects_two_rtstructs_without_series(tmp_path):
    path = save_dataset(
        tmp_path / "rs/a.dcm", create_rtstruct(build_classic_series(IMAGE), {"liver": outline_box(LIVER)})
    )
    with pytest.raises(InputError, match="Keep the series beside the labels"):
        segbridge.evaluate(path, path)
