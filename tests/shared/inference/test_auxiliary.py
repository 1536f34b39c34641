from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from scipy import ndimage

from shared.config.auxiliary import get_axis_order, validate_auxiliary_plan
from shared.config.structure import Structure
from shared.preprocessing.auxiliary_grid import AuxiliaryGrid, resample_case
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, save_array
from source_site.training.auxiliary_plans import derive_auxiliary_plans
from tests.helpers import AXIAL_DIRECTIONS, create_block_case, create_tiny_plan

AXIS_ORDERS = list(permutations(range(3)))
PRIMARY_PLAN = create_tiny_plan()


def create_auxiliary_plan(axis_order, spacing=(3.0, 3.0, 3.0)):
    directions = tuple(AXIAL_DIRECTIONS[axis] for axis in axis_order)
    preprocessing = replace(PRIMARY_PLAN.preprocessing, axis_directions=directions, spacing=spacing)
    return replace(PRIMARY_PLAN, preprocessing=preprocessing)


@pytest.mark.parametrize("axis_order", AXIS_ORDERS)
def test_probabilities_return_to_the_primary_grid_as_scipy_interpolates_them(axis_order):
    grid = AuxiliaryGrid.from_plans(create_auxiliary_plan(axis_order), PRIMARY_PLAN, (9, 20, 26), slice_spacing=5.0)
    probabilities = torch.rand(3, *grid.shape, generator=torch.Generator().manual_seed(0))
    volume = np.moveaxis(probabilities.numpy(), (1, 2, 3), np.add(axis_order, 1))
    expected = ndimage.zoom(volume, np.divide((3, 9, 20, 26), volume.shape), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(torch.cat(list(grid.iterate_primary_slabs(probabilities)), dim=1), expected, atol=1e-5)


@pytest.mark.parametrize("axis_order", AXIS_ORDERS)
def test_resampled_labels_stay_on_their_structures_and_keep_ignored_voxels(axis_order, tmp_path):
    case = create_block_case(tmp_path)
    targets = np.array(case.load_targets())
    targets[:, 16:] = IGNORED_CLASS
    case = case.attach_label_map(save_array(tmp_path / "partial.npy", targets))
    resampled = resample_case(case, create_auxiliary_plan(axis_order), PRIMARY_PLAN, tmp_path / "grid")
    labels = resampled.load_targets()
    assert resampled.shape == tuple(np.take((7, 13, 15), axis_order))
    assert [np.median(resampled.load_image()[0][labels == index]) for index in range(3)] == pytest.approx(
        [0.1, 0.5, 0.9], abs=0.2
    )
    assert (labels == IGNORED_CLASS).mean() == pytest.approx(0.2, abs=0.06)


@pytest.mark.parametrize("dimension_count", [2, 3])
@pytest.mark.parametrize("shape", [(1, 20, 22), (3, 300, 300), (6, 20, 22), (40, 200, 30)])
def test_derived_plans_are_valid_for_any_shape(dimension_count, shape, tmp_path):
    plan = create_tiny_plan(dimension_count)
    auxiliary_plans = derive_auxiliary_plans(plan, [create_block_case(tmp_path, shape=shape)])
    assert len(auxiliary_plans) == 2
    for auxiliary_plan in auxiliary_plans:
        validate_auxiliary_plan(auxiliary_plan, plan)


@pytest.mark.parametrize(("slice_count", "expected_order"), [(12, (0, 1, 2)), (40, (1, 0, 2))])
def test_network_across_the_slices_needs_enough_slices(slice_count, expected_order, tmp_path):
    plan = create_tiny_plan(2)
    volume_plan, plane_plan = derive_auxiliary_plans(plan, [create_block_case(tmp_path, shape=(slice_count, 20, 22))])
    assert volume_plan.dimension_count == 3
    assert get_axis_order(plane_plan, plan) == expected_order


def test_auxiliary_batch_is_about_as_small_as_a_small_primary_batch(tmp_path):
    plan = create_tiny_plan(2, patch_size=(64, 64), batch_size=8)
    for auxiliary_plan in derive_auxiliary_plans(plan, [create_block_case(tmp_path, shape=(60, 80, 80))]):
        assert 0.6 < auxiliary_plan.batch_size * np.prod(auxiliary_plan.patch_size) / (8 * 64 * 64) < 1.3


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (create_auxiliary_plan((0, 1, 2), spacing=(0.1, 2.0, 2.0)), "expected at least 2.0 mm"),
        (replace(PRIMARY_PLAN, structures=(Structure("a patient's name", 205),)), "other channels or structures"),
        (
            replace(
                PRIMARY_PLAN,
                preprocessing=replace(PRIMARY_PLAN.preprocessing, axis_directions=((1, 0, 0), (0, 1, 0), (0, 0, 1))),
            ),
            "expected a permutation",
        ),
    ],
)
def test_plan_that_does_not_fit_the_primary_plan_is_refused(plan, message):
    with pytest.raises(ValueError, match=message):
        validate_auxiliary_plan(plan, PRIMARY_PLAN)
