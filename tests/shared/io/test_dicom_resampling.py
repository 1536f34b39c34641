"""Gantry tilt and uneven slice gaps, against analytic shapes and dcm2niix's conversions."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy.ndimage import map_coordinates

from segbridge import InputError
from shared.preprocessing.intensity import compute_intensity_window
from tests.dicom_files import build_classic_series, build_enhanced_series, build_irregular_series, save_series
from tests.helpers import read_single_scan

DATA_DIRECTORY = Path(__file__).parents[4] / "shared/data"
EVEN_POSITIONS = np.arange(-24, 25, 2.0)
UNEVEN_POSITIONS = np.r_[np.arange(-24, 0, 1.5), np.arange(0, 25, 3.0)]
STACKS = [(EVEN_POSITIONS, 20), (EVEN_POSITIONS, -28), (UNEVEN_POSITIONS, 0), (UNEVEN_POSITIONS, 15)]
RADIUS_MM = 14


def compute_ramp(points):
    return points @ [30, -50, 70]


def is_in_sphere(points):
    return np.linalg.norm(points, axis=-1) < RADIUS_MM


def compute_grid_points(geometry):
    return apply_affine(geometry.affine, np.moveaxis(np.indices(geometry.shape), 0, -1))


@pytest.mark.parametrize("convert_slices", [list, build_enhanced_series])
@pytest.mark.parametrize(("positions", "tilt_degrees"), STACKS)
def test_resampled_voxels_have_the_value_at_their_patient_coordinates(
    tmp_path, positions, tilt_degrees, convert_slices
):
    slices, _ = build_irregular_series(compute_ramp, positions, tilt_degrees)
    scan = read_single_scan(save_series(tmp_path, convert_slices(slices[::-1])))
    points = compute_grid_points(scan.geometry)
    is_inside = is_in_sphere(points)
    np.testing.assert_allclose(scan.geometry.directions @ scan.geometry.directions.T, np.eye(3), atol=1e-5)
    np.testing.assert_allclose(scan.voxels[0][is_inside], compute_ramp(points)[is_inside], atol=0.6)


@pytest.mark.parametrize(("positions", "tilt_degrees"), STACKS)
def test_sphere_volume_is_correct_on_the_grid_and_on_the_slices(tmp_path, positions, tilt_degrees):
    slices, points = build_irregular_series(compute_ramp, positions, tilt_degrees)
    geometry = read_single_scan(save_series(tmp_path, slices)).geometry
    stack = geometry.slice_stack
    expected_volume = pytest.approx(4 / 3 * np.pi * RADIUS_MM**3, rel=0.025)

    grid_labels = stack.resample_labels_to_grid(is_in_sphere(points))
    assert grid_labels.sum() * abs(np.linalg.det(geometry.affine)) == expected_volume
    np.testing.assert_array_equal(stack.resample_labels_to_slices(grid_labels), is_in_sphere(points))
    slice_labels = stack.resample_labels_to_slices(is_in_sphere(compute_grid_points(geometry)))
    assert slice_labels.sum(axis=(0, 1)) @ stack.thicknesses_mm == expected_volume
    assert np.count_nonzero(slice_labels != is_in_sphere(points)) < 0.06 * slice_labels.sum()
    indices = np.indices(stack.shape).reshape(3, -1).T
    np.testing.assert_allclose(stack.locate_points(points.reshape(-1, 3)), indices, atol=1e-3)


def test_regular_series_is_not_resampled(tmp_path):
    assert read_single_scan(save_series(tmp_path, build_classic_series())).geometry.slice_stack is None


def test_fill_value_and_padding_do_not_change_the_intensity_window(tmp_path):
    def compute_values(points):
        values = np.where(is_in_sphere(points), 40, -1000) + points[..., 0]
        return np.where(np.linalg.norm(points[..., :2], axis=-1) > 17, -3024, values)

    windows = []
    for tilt_degrees in (0, 20):
        slices, _ = build_irregular_series(compute_values, EVEN_POSITIONS, tilt_degrees)
        windows.append(
            compute_intensity_window(read_single_scan(save_series(tmp_path / str(tilt_degrees), slices)).voxels[0])
        )
    np.testing.assert_allclose(*windows, atol=2)


@pytest.mark.parametrize(("positions", "tilt_degrees"), STACKS)
def test_gap_with_skipped_instance_number_is_rejected(tmp_path, positions, tilt_degrees):
    slices, _ = build_irregular_series(compute_ramp, positions, tilt_degrees, shape=(4, 4))
    del slices[5]
    with pytest.raises(InputError, match="a slice is missing between InstanceNumbers 5 and 7"):
        read_single_scan(save_series(tmp_path, slices))


def test_distant_stacks_are_not_joined_by_interpolation(tmp_path):
    slices, _ = build_irregular_series(compute_ramp, [0, 2, 4, 100, 102, 104], shape=(4, 4))
    with pytest.raises(InputError, match="separate stacks"):
        read_single_scan(save_series(tmp_path, slices))


@pytest.mark.skipif(not DATA_DIRECTORY.exists(), reason="needs ../shared/data")
class TestRealSeries:
    @pytest.mark.parametrize(
        "path", sorted(DATA_DIRECTORY.glob("formats/dcm_qa_ct/*_1.nii")), ids=lambda path: path.stem
    )
    def test_resampling_matches_dcm2niix(self, path):
        scan = read_single_scan(path.with_name(path.stem.rsplit("_", 3)[0]))
        expected = nibabel.load(path)
        indices = apply_affine(np.linalg.inv(expected.affine), compute_grid_points(scan.geometry))
        # dcm2niix fills with the minimum. Each slice of these series has one value.
        slice_values = expected.get_fdata().max(axis=(0, 1))
        expected_values = map_coordinates(slice_values, indices[None, ..., 2], order=1, mode="nearest")
        is_acquired = np.isfinite(scan.voxels[0])
        np.testing.assert_allclose(scan.voxels[0][is_acquired], expected_values[is_acquired], atol=0.7)
        assert (np.abs(indices[is_acquired] - (np.array(expected.shape) - 1) / 2) <= np.array(expected.shape) / 2).all()

    @pytest.mark.parametrize(
        ("name", "slice_count", "spacing"), [("gantrytilting", 4, 4.8515), ("sliceincrement", 5, 5)]
    )
    def test_irregular_ct_is_resampled(self, name, slice_count, spacing):
        geometry = read_single_scan(DATA_DIRECTORY / "dicom/failing" / name).geometry
        assert geometry.shape[2] == slice_count
        assert geometry.spacing[2] == pytest.approx(spacing, abs=1e-3)
