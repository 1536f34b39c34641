"""Resampling, intensity normalization and the cache."""

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from shared.errors import InputError
from shared.io.scan import Geometry, LabelMap, Scan
from shared.preprocessing.cache import preprocess_cases
from shared.preprocessing.intensity import compute_intensity_window, normalize_intensities
from shared.preprocessing.interpolation import compute_argmax
from shared.preprocessing.resampling import preprocess_image, preprocess_labels, resample_to_native_grid
from shared.runtime.progress import ignore_progress
from tests.helpers import ORIENTATIONS, create_case, create_tiny_plan, save_nifti


def convert_to_scan(image):
    return Scan(np.asarray(image.dataobj, np.float32)[None], Geometry(image.shape, image.affine))


@given(seed=st.integers(0, 2**32), degrees=st.floats(0, 30), dimensions=st.sampled_from([2, 3]))
def test_preprocessing_is_invariant_to_all_48_orientations(seed, degrees, dimensions):
    rng = np.random.default_rng(seed)
    affine = np.eye(4)
    axis = rng.normal(size=3)
    rotation = Rotation.from_rotvec(axis / np.linalg.norm(axis) * degrees, degrees=True).as_matrix()
    affine[:3] = np.c_[rotation * rng.uniform(0.8, 5, 3), rng.normal(0, 50, 3)]
    image = nibabel.Nifti1Image(rng.random((9, 7, 5), np.float32), affine)
    plan = create_tiny_plan(dimensions)
    expected, _ = preprocess_image(convert_to_scan(image), plan)
    for orientation in ORIENTATIONS:
        scan = convert_to_scan(image.as_reoriented(orientation))
        preprocessed_image, grid = preprocess_image(scan, plan)
        np.testing.assert_array_equal(preprocessed_image, expected)
        np.testing.assert_array_equal(
            grid.orientation.apply_inverse(grid.orientation.apply(scan.voxels[0])), scan.voxels[0]
        )


def test_working_axes_point_superior_posterior_left():
    voxels = np.zeros((8, 8, 8), np.float32)
    voxels[0, 0, -1] = 1  # With a RAS+ affine: left, posterior, superior.
    preprocessed_image, _ = preprocess_image(
        convert_to_scan(nibabel.Nifti1Image(voxels, np.diag([2.0, 2, 2, 1]))), create_tiny_plan(3)
    )
    assert np.argwhere(preprocessed_image[0]).tolist() == [[7, 7, 7]]


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("spacing", [(0.7, 0.9, 0.8), (3.0, 2.5, 5.0)])
def test_label_resampling_round_trip_preserves_dice(dimensions, spacing):
    shape = tuple(int(70 / voxel_size) for voxel_size in spacing)
    coordinates_mm = np.moveaxis(np.indices(shape), 0, -1) * spacing
    values = (np.linalg.norm(coordinates_mm - (30, 38, 33), axis=-1) < 22).astype(np.uint16) * 850
    geometry = Geometry(shape, np.diag([*spacing, 1]))
    plan = create_tiny_plan(dimensions)
    _, grid = preprocess_image(Scan(values[None].astype(np.float32), geometry), plan)
    label_map = torch.from_numpy(preprocess_labels(LabelMap(values, geometry), plan))
    one_hot = torch.stack([label_map == index for index in range(3)]).float()
    restored_mask = grid.orientation.apply_inverse(resample_to_native_grid(one_hot.split(3, dim=1), grid)) == 2
    assert 2 * (restored_mask & (values > 0)).sum() / (restored_mask.sum() + (values > 0).sum()) > 0.97
    np.testing.assert_array_equal(
        grid.orientation.apply_inverse(resample_to_native_grid([one_hot], grid)) == 2, restored_mask
    )
    np.testing.assert_allclose(coordinates_mm[restored_mask].mean(0), coordinates_mm[values > 0].mean(0), atol=0.3)


def test_normalization_is_robust_to_padding_outliers_and_nan():
    rng = np.random.default_rng(0)
    clean = np.rint(np.where(rng.random((30, 30, 30)) < 0.4, -1000, 40) + rng.normal(0, 10, (30, 30, 30)))
    corrupted = np.pad(clean, 8, constant_values=-3024)
    corrupted[0, 0, :3] = np.nan, np.inf, 30000
    result = normalize_intensities(corrupted, compute_intensity_window(corrupted))
    np.testing.assert_allclose(
        result[8:-8, 8:-8, 8:-8], normalize_intensities(clean, compute_intensity_window(clean)), atol=0.005
    )
    assert result[0, 0, :4].tolist() == [0, 1, 1, 0]


def test_excessive_spacing_is_rejected_before_resampling():
    image = nibabel.Nifti1Image(np.arange(512, dtype=np.float32).reshape(8, 8, 8), np.diag([2e3, 2e3, 2e3, 1]))
    with pytest.raises(InputError, match="Check the spacing"):
        preprocess_image(convert_to_scan(image), create_tiny_plan())


def test_compute_argmax_matches_torch():
    scores = torch.rand(7, 5, 6, generator=torch.Generator().manual_seed(0))
    assert torch.equal(compute_argmax(scores).long(), scores.argmax(0))


def test_cache_is_reused_until_scan_changes(tmp_path):
    voxels = np.random.default_rng(0).random((8, 8, 8), np.float32)
    cases = [create_case(save_nifti(tmp_path / "a.nii", voxels))]
    (original_case,) = preprocess_cases(cases, create_tiny_plan(), tmp_path / "cache", ignore_progress)
    modification_time = original_case.image_file.stat().st_mtime_ns
    original_image = original_case.load_image().copy()
    (cached_case,) = preprocess_cases(cases, create_tiny_plan(), tmp_path / "cache", ignore_progress)
    assert cached_case.image_file.stat().st_mtime_ns == modification_time
    save_nifti(tmp_path / "a.nii", voxels[::-1])
    (updated_case,) = preprocess_cases(cases, create_tiny_plan(), tmp_path / "cache", ignore_progress)
    np.testing.assert_array_equal(updated_case.load_image(), original_image[..., ::-1])
    assert not original_case.image_file.exists()
