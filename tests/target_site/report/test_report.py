"""The report's tables, views and stored values."""

import base64
import io
from pathlib import Path

import nibabel
import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image
from rich.console import Console
from scipy import ndimage

import segbridge
from segbridge.cli.render import render_predictions
from shared.errors import InputError
from shared.html.display import get_structure_color
from shared.io.scan import Geometry
from source_site.perturbation import round_logarithmically, round_mean
from target_site.prediction.result import PredictionResult
from target_site.quality.schema import CaseQuality, DiceEstimate
from target_site.report.baseline import BaselineLabelMap
from target_site.report.presentation import compute_reference_range
from target_site.report.views import add_corrected_overlay, render_views
from target_site.report.writer import read_report
from tests.helpers import ORIENTATIONS
from tests.target_site.report.helpers import INJECTION_NAME, find_case, read_csv_rows


def test_csv_escapes_formulas_and_matches_the_output_volumes(output_directory):
    rows = {row["case"]: row for row in read_csv_rows(output_directory)}
    assert (rows["'" + INJECTION_NAME]["file"], rows["noise"]["needs_review"]) == (f"'{INJECTION_NAME}.nii.gz", "yes")
    saved = nibabel.load(output_directory / "b9.nii.gz")
    voxel_ml = np.prod(saved.header.get_zooms()) / 1000
    assert float(rows["b9"]["label_1_ml"]) == pytest.approx((saved.get_fdata() == 1).sum() * voxel_ml, abs=1e-2)


def test_label_tables_match_the_viewer_formats(output_directory):
    assert (output_directory / "labels.ctbl").read_text().splitlines()[2] == "1 label_1 230 159 0 255"
    assert (output_directory / "labels-itksnap.txt").read_text().splitlines()[2] == '1 230 159 0 1 1 1 "label_1"'


def test_later_run_extends_the_report_and_backs_up_an_edited_csv(results, output_directory, mr_data):
    notes = (output_directory / "cases.csv").read_bytes() + b"checked by the reviewer\r\n"
    (output_directory / "cases.csv").write_bytes(notes)
    results.target.predict(next((mr_data / "imagesTr").iterdir()), output_directory, model=1)
    assert sorted(case.model_number for case in read_report(output_directory).cases) == [1, 2, 2, 2, 2]
    assert [path.read_bytes() for path in (output_directory / "earlier").iterdir()] == [notes]


@pytest.mark.parametrize("orientation", ORIENTATIONS[::5])
def test_structure_is_rendered_on_the_side_that_the_edge_labels_name(orientation):
    label_map = np.zeros((20, 24, 28), np.uint8)
    label_map[14:18, 16:22, 20:26] = 1  # Right, anterior and superior.
    stored = nibabel.Nifti1Image(label_map, np.eye(4)).as_reoriented(orientation)
    voxels = np.asarray(stored.dataobj)
    views = render_views(voxels.astype(np.float16), voxels, None, Geometry(voxels.shape, stored.affine))
    for plane in views.key_slices:
        for uri in (plane.scan_uri, plane.adapted_overlay_uri):
            pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))))
            row, column = np.argwhere(pixels > pixels.max() / 2).mean(axis=0) / pixels.shape
            assert {
                plane.edge_labels[int(column > 0.5)],
                plane.edge_labels[2 + int(row > 0.5)],
                plane.slice_positions[0][0],
            } == set("RAS")


def test_dice_and_volumes_before_adaptation_match_a_prediction_with_the_unadapted_model(results):
    results.target.predict(results.root / "images", results.root / "unadapted", model=1)
    for labels in (None, {"organs": [1, 2]}):
        expected = segbridge.evaluate(results.root / "unadapted", results.root / "labels", labels=labels).cases["b9"]
        segbridge.evaluate(results.output_directory, results.root / "labels", labels=labels, report=True)
        case = find_case(read_report(results.output_directory), "b9")
        assert case.baseline_dice == pytest.approx({name: score.dice for name, score in expected.items()}, abs=1)
    expected_volumes_ml = find_case(read_report(results.root / "unadapted"), "b9").quality.volumes_ml
    assert case.baseline.volumes_ml == pytest.approx(tuple(expected_volumes_ml.values()), rel=0.02)
    row = next(row for row in read_csv_rows(results.output_directory) if row["case"] == "b9")
    assert float(row["dice_before"]) == pytest.approx(expected["organs"].dice, abs=1)
    assert row["dice_before"] != row["dice"]


@pytest.mark.parametrize("native_shape", [(13, 23, 17), (5, 7, 19), (1, 23, 17)])
def test_baseline_resampling_matches_scipy(native_shape, monkeypatch):
    monkeypatch.setattr("target_site.report.baseline._MAX_SLAB_VOXELS", 1000)
    label_map = ndimage.gaussian_filter(np.random.default_rng(0).random((4, 6, 10, 8)), (0, 1, 1, 1)).argmax(0)
    geometry = Geometry(label_map.shape, np.diag([2.0, 3.0, 4.0, 1.0]))
    baseline = BaselineLabelMap.from_label_map(label_map.astype(np.uint8), geometry, Geometry(native_shape, np.eye(4)))
    zoom = np.divide(native_shape, label_map.shape)
    fractions = np.stack(
        [ndimage.zoom(1.0 * (label_map == index), zoom, order=1, mode="nearest", grid_mode=True) for index in range(4)]
    )
    actual = baseline.resample_to_native_grid()
    np.testing.assert_allclose(np.take_along_axis(fractions, actual.voxels[None], 0)[0], fractions.max(0), atol=1e-5)
    np.testing.assert_allclose(actual.geometry.affine @ (-0.5, -0.5, -0.5, 1), (-1, -1.5, -2, 1))
    with pytest.raises(InputError, match="damaged"):
        baseline.model_copy(update={"encoded_voxels": baseline.encoded_voxels[:40]}).resample_to_native_grid()


@given(strategies.floats(-3, 9), strategies.floats(0.001, 2), strategies.integers(2, 500))
def test_reference_range_contains_the_unrounded_range(log_mean, log_std, patient_count):
    released_std = round_logarithmically(log_std)
    released_mean = round_mean(log_mean, released_std, patient_count)
    lower_ml, upper_ml = compute_reference_range(np.exp(released_mean + np.array([-2, 0, 2]) * released_std))
    assert lower_ml <= np.exp(log_mean - 2 * log_std) < np.exp(log_mean + 2 * log_std) <= upper_ml
    assert np.log(upper_ml / lower_ml) < 6.2 * log_std + 0.25


def test_every_structure_has_a_distinct_color():
    assert len({get_structure_color(index) for index in range(255)}) == 255


@pytest.mark.parametrize("orientation", ORIENTATIONS[::11])
def test_correction_on_a_finer_grid_is_drawn_where_the_model_would_draw_it(orientation):
    label_map = np.zeros((16, 16, 16), np.uint8)
    label_map[2:5, 6:12, 9:14] = 2
    geometry = Geometry(label_map.shape, np.diag([3.0, 3.0, 3.0, 1.0]))
    fine = nibabel.Nifti1Image(np.kron(label_map, np.ones((3, 3, 3), np.uint8)), np.eye(4)).as_reoriented(orientation)
    for plane in render_views(label_map.astype(np.float16), label_map, None, geometry).stacks:
        corrected = add_corrected_overlay(plane, np.asarray(fine.dataobj), Geometry(fine.shape, fine.affine))
        assert corrected.corrected_overlay_uri == plane.adapted_overlay_uri


@pytest.mark.parametrize("estimate", [None, DiceEstimate(value=84.2, lower=75.6, upper=90.1)])
def test_terminal_output_gives_an_estimate_only_for_a_calibrated_model(estimate):
    reasons = ("left_kidney is unstable",)
    quality = CaseQuality(score=84.2, structures={}, volumes_ml={}, reasons=reasons, expected_dice=estimate)
    console = Console(file=io.StringIO(), width=200)
    console.print(*render_predictions(PredictionResult(1, {"a": Path("a")}, {"a": quality}, (), (), Path("r"), {})))
    text = console.file.getvalue()
    assert "the left kidney contour changes" in text
    assert ("84 (76–90)" in text, "Dice" in text, "uncalibrated" not in text) == (estimate is not None,) * 3
