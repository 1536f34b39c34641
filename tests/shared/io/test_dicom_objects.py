"""The SEG, RTSTRUCT and SR of a result, as dciodvfy, plastimatch, dcmqi, dcmtk and highdicom read them."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK
from matplotlib.path import Path as PolygonPath
from pydicom.sr.codedict import codes
from scipy import ndimage

import segbridge
from shared.config.structure import Structure
from shared.datasets.case import CaseLabels
from shared.datasets.discovery import find_dataset, find_images
from shared.datasets.reading import read_labels
from shared.errors import InputError
from shared.io.dicom.authorship import is_segbridge_output
from shared.io.dicom.label_objects import parse_label_object
from shared.io.formats import nifti
from shared.io.labels.contours import trace_polygons
from shared.io.scan import LabelMap
from target_site.prediction.output_formats import encode_measurement_report, encode_output
from target_site.quality.schema import CaseQuality
from tests.dicom_files import AFFINE, VOXELS, build_classic_series, build_irregular_series, save_series
from tests.helpers import create_tiny_plan
from tests.shared.io.test_seg_export import DCMQI, SERIES_BUILDERS

pytestmark = pytest.mark.filterwarnings("ignore:.*(VR|value length)")

STRUCTURES = (Structure("left kidney", 205), Structure("Kidney_R", 2), Structure("liver tumour", 850))
NAMES = [structure.name for structure in STRUCTURES]
PLAN = create_tiny_plan(structures=STRUCTURES)
QUALITY = CaseQuality(
    score=71.5,
    structures=dict(zip(NAMES, (55.0, 88.0, None), strict=True)),
    volumes_ml=dict(zip(NAMES, (150.25, 140.0, 0.0), strict=True)),
    reasons=("left kidney is unstable",),
)
REPORT_COLORS = [[0xE6, 0x9F, 0x00], [0x56, 0xB4, 0xE9], [0x00, 0x9E, 0x73]]
needs_tools = pytest.mark.skipif(
    not (DCMQI and all(map(shutil.which, ("dciodvfy", "dsrdump", "plastimatch")))),
    reason="needs dcmqi, dicom3tools, dcmtk and plastimatch",
)


def create_labels(shape):
    """Return nested holes and islands, single voxels, voxels on every border, and a slice of noise."""
    distance = np.abs(np.indices(shape[:2]) - np.array(shape[:2])[:, None, None] // 2).max(axis=0)
    labels = np.zeros(shape, np.uint16)
    labels[(distance < 12) & (distance % 4 < 2)] = 205
    labels[[0, 0, -1, -1], [0, -1, 0, -1]] = 850
    labels[2:-2, -1] = 2
    labels[..., -1] = np.random.default_rng(0).choice([0, 205, 2, 850], shape[:2], p=[0.1, 0.7, 0.1, 0.1])
    return labels


def write_objects(series_path, output_directory, create_values=create_labels, plan=PLAN, quality=QUALITY):
    """Write both formats and their SRs for the first case, and return the label map."""
    case = find_images(series_path).cases[0]
    geometry = case.images[0].read()[1]
    labels = LabelMap(create_values(geometry.shape), geometry)
    for output_format in ("dicom-seg", "rtstruct"):
        directory = output_directory / output_format
        directory.mkdir(parents=True, exist_ok=True)
        contents = encode_output(labels, case, output_format, plan, 7, quality)
        (directory / f"{case.name}.dcm").write_bytes(contents)
        (directory / f"{case.name}.sr.dcm").write_bytes(encode_measurement_report(contents, plan, 7, quality))
    return labels


def run_program(*arguments):
    result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def assert_objects_are_valid(output_directory):
    paths = list(output_directory.glob("*/*.dcm"))
    assert len(paths) == 4
    for path in paths:
        output = run_program("dciodvfy", path)
        assert {"Segmentation", "RTStructureSet", "ComprehensiveSR"} & set(output.splitlines())
        assert "Error" not in output


def assert_plastimatch_output_equal(path, grid_arguments, expected):
    run_program("plastimatch", "convert", "--input", path, *grid_arguments, "--output-prefix", path.parent / "masks")
    for structure in STRUCTURES:
        mask = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path.parent / f"masks/{structure.name}.mha")).T
        np.testing.assert_array_equal(mask > 0, expected == structure.value)


def read_label_values(path, geometry):
    source = parse_label_object(pydicom.dcmread(path), path, "a")
    pairs = tuple((segment.number, STRUCTURES[NAMES.index(segment.name)].value) for segment in source.segments)
    return read_labels(CaseLabels(source, pairs), reference_geometry=geometry).voxels


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("objects")
    write_objects(save_series(root / "a", build_classic_series()), root / "out")
    return root


@pytest.mark.parametrize("density", [0.3, 0.6, 0.9])
def test_polygons_enclose_each_pixel_of_a_random_mask_once(density):
    rng = np.random.default_rng(0)
    for _ in range(20):
        mask = rng.random(rng.integers(1, 14, 2)) < density
        polygons = trace_polygons(mask)
        centers = np.indices(mask.shape).reshape(2, -1).T
        counts = sum(PolygonPath(polygon).contains_points(centers).astype(int) for polygon in polygons)
        np.testing.assert_array_equal(counts, mask.ravel())
        assert len(polygons) == ndimage.label(mask)[1]


@needs_tools
@pytest.mark.parametrize(
    "affine",
    [np.diag([-0.7, -0.9, 3, 1]), AFFINE, np.array([[0, 0, 3, 5], [-1, 0, 0, 9], [0, -1, 0, 2], [0, 0, 0, 1]])],
    ids=["axial", "oblique", "sagittal"],
)
def test_plastimatch_and_segbridge_restore_every_voxel_of_an_rtstruct(tmp_path, affine):
    labels = write_objects(save_series(tmp_path / "a", build_classic_series(VOXELS, affine)), tmp_path / "out")
    path = tmp_path / "out/rtstruct/a.dcm"
    np.testing.assert_array_equal(read_label_values(path, labels.geometry), labels.voxels)
    assert_plastimatch_output_equal(path, ["--referenced-ct", tmp_path / "a"], labels.voxels)


@pytest.mark.parametrize("positions", [np.arange(5) * 2.0, [0, 1, 2, 4, 6]])
def test_rtstruct_of_a_tilted_series_has_the_voxels_of_its_seg(tmp_path, positions):
    slices, _ = build_irregular_series(lambda points: points[..., 0], positions, tilt_degrees=20)
    geometry = write_objects(save_series(tmp_path / "a", slices), tmp_path / "out").geometry
    expected = read_label_values(tmp_path / "out/dicom-seg/a.dcm", geometry)
    assert set(np.unique(expected)) == {0, 2, 205, 850}
    np.testing.assert_array_equal(read_label_values(tmp_path / "out/rtstruct/a.dcm", geometry), expected)


@needs_tools
def test_plastimatch_restores_a_tilted_series_on_its_regular_grid(tmp_path):
    slices, _ = build_irregular_series(lambda points: points[..., 0], np.arange(5) * 2.0, tilt_degrees=20)
    geometry = write_objects(save_series(tmp_path / "a", slices), tmp_path / "out").geometry
    expected = read_label_values(tmp_path / "out/dicom-seg/a.dcm", geometry)
    (tmp_path / "grid.nii.gz").write_bytes(nifti.encode_volume(expected, geometry))
    assert_plastimatch_output_equal(tmp_path / "out/rtstruct/a.dcm", ["--fixed", tmp_path / "grid.nii.gz"], expected)


def test_contour_over_64_kilobytes_keeps_its_value_representation(tmp_path):
    def create_values(shape):
        return 2 * (np.random.default_rng(0).random(shape) < 0.8)

    slices = build_classic_series(np.arange(12100, dtype=np.int16).reshape(110, 110, 1))
    labels = write_objects(save_series(tmp_path / "a", slices), tmp_path / "out", create_values)
    path = tmp_path / "out/rtstruct/a.dcm"
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_implicit_VR
    np.testing.assert_array_equal(read_label_values(path, labels.geometry), labels.voxels)


@needs_tools
@pytest.mark.parametrize(
    ("name", "values"),
    [("no thickness", (2, 205, 850)), ("one slice", (0,)), ("UID per slice", (2,)), ("enhanced echoes", (850, 205))],
)
def test_objects_pass_dciodvfy(tmp_path, name, values):
    def create_values(shape):
        labels = create_labels(shape)
        return labels * np.isin(labels, values)

    write_objects(save_series(tmp_path / "a", SERIES_BUILDERS[name]()), tmp_path / "out", create_values)
    assert_objects_are_valid(tmp_path / "out")


@needs_tools
def test_dcmqi_reads_codes_colors_and_volumes(results, tmp_path):
    directory = results / "out/dicom-seg"
    run_program(DCMQI, "--inputDICOM", directory / "a.dcm", "--outputDirectory", tmp_path, "--mergeSegments")
    (segments,) = json.loads((tmp_path / "meta.json").read_bytes())["segmentAttributes"]
    assert [segment["SegmentLabel"] for segment in segments] == NAMES
    meanings = [segment["SegmentedPropertyTypeCodeSequence"]["CodeMeaning"] for segment in segments]
    assert meanings == ["Kidney", "Kidney", "Neoplasm"]
    sides = [segment["SegmentedPropertyTypeModifierCodeSequence"]["CodeMeaning"] for segment in segments[:2]]
    assert sides == ["Left", "Right"]
    assert segments[2]["AnatomicRegionSequence"]["CodeMeaning"] == "Liver"
    np.testing.assert_allclose([segment["recommendedDisplayRGBValue"] for segment in segments], REPORT_COLORS, atol=1)

    reader = Path(DCMQI).with_name("tid1500reader")
    run_program(reader, "--inputDICOM", directory / "a.sr.dcm", "--outputMetadata", tmp_path / "sr.json")
    groups = json.loads((tmp_path / "sr.json").read_bytes())["Measurements"]
    assert [(group["TrackingIdentifier"], group["ReferencedSegment"]) for group in groups] == [
        (name, number) for number, name in enumerate(NAMES, start=1)
    ]
    assert [float(group["measurementItems"][0]["value"]) for group in groups] == [150.25, 140, 0]


@needs_tools
@pytest.mark.parametrize("output_format", ["dicom-seg", "rtstruct"])
def test_dcmtk_and_highdicom_read_the_report(results, output_format):
    path = results / "out" / output_format / "a.sr.dcm"
    output = run_program("dsrdump", "+Pl", path)
    assert not [line for line in output.splitlines() if line.startswith(("E:", "W:")) and "VR checker" not in line]
    assert "71.5 of 100" in output
    report = highdicom.sr.srread(path)
    (measurements,) = report.content[0].ContentSequence.find(codes.DCM.ImagingMeasurements)
    (volume,) = measurements.ContentSequence[0].ContentSequence.find(codes.SCT.Volume)
    assert (volume.value, volume.unit.value) == (150.25, "ml")


def test_each_object_states_its_origin_and_review_status(results):
    paths = list(results.glob("out/*/*.dcm"))
    assert len(paths) == 4
    for path in paths:
        header = pydicom.dcmread(path)
        assert is_segbridge_output(header)
        assert header.SeriesDescription == "AI-generated, NEEDS REVIEW; research use only; model 7"
        assert b"the left kidney contour changes when" in path.read_bytes()
        assert b"unstable" not in path.read_bytes()
    rois = pydicom.dcmread(results / "out/rtstruct/a.dcm").ROIContourSequence
    assert [roi.ROIDisplayColor for roi in rois] == REPORT_COLORS
    assert not is_segbridge_output(pydicom.dcmread(results / "a/IM0"))


def test_report_of_an_empty_result_has_no_volume(results, tmp_path):
    write_objects(results / "a", tmp_path, lambda shape: np.zeros(shape, np.uint8))
    for path in (tmp_path / "dicom-seg/a.sr.dcm", tmp_path / "rtstruct/a.sr.dcm"):
        assert b"no contour for: left kidney, Kidney_R, liver tumour" in path.read_bytes()
        assert b"Volume" not in path.read_bytes()
    assert segbridge.evaluate(tmp_path / "rtstruct", results / "out/dicom-seg").mean.dice == 0


def test_evaluate_matches_structures_that_share_a_code_and_ignores_the_report(results):
    evaluation = segbridge.evaluate(results / "out/rtstruct", results / "out/dicom-seg")
    assert {name: scores.dice for name, scores in evaluation.cases["a"].items()} == dict.fromkeys(NAMES, 100)


def test_evaluate_keeps_model_structures_with_one_code_separate(results, tmp_path):
    plan = replace(PLAN, structures=(Structure("liver tumor", 1), Structure("kidney tumor", 2)))
    quality = QUALITY.model_copy(update={"volumes_ml": {"liver tumor": 1.0, "kidney tumor": 1.0}})
    write_objects(results / "a", tmp_path / "first", lambda shape: np.full(shape, 1), plan, quality)
    write_objects(results / "a", tmp_path / "second", lambda shape: np.full(shape, 2), plan, quality)
    assert segbridge.evaluate(tmp_path / "first/dicom-seg", tmp_path / "second/dicom-seg").mean.dice == 0


def test_unreviewed_results_beside_the_scans_are_not_labels(results, tmp_path):
    shutil.copytree(results / "a", tmp_path / "a")
    shutil.copytree(results / "out", tmp_path / "a/results")
    summary = segbridge.check(tmp_path)
    assert (summary.cases, summary.labels, summary.problems) == (1, (), ())
    assert any(message.startswith("2 file(s)") and "unreviewed" in message for message in summary.skipped)
    with pytest.raises(InputError, match="no reference labels"):
        segbridge.evaluate(results / "out/dicom-seg", tmp_path)

    structure_set = pydicom.dcmread(results / "out/rtstruct/a.dcm")
    structure_set.ApprovalStatus = "APPROVED"
    structure_set.save_as(tmp_path / "a/approved.dcm")
    assert find_dataset(tmp_path).cases[0].label.source.files == (tmp_path / "a/approved.dcm",)
