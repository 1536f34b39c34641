import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from shared.io.orientation import Orientation
from shared.io.scan import Geometry
from source_site.training.planning import BUDGETS, derive_plan


def derive_test_plan(*geometries, size="small", dimensions=None):
    return derive_plan(geometries, ("MR",), {1: "organ"}, size=size, dimension_count=dimensions)


def create_geometry(shape, spacing):
    return Geometry(shape, np.diag([*spacing, 1.0]))


@settings(max_examples=150)
@given(
    shape=st.tuples(*[st.integers(1, 1024)] * 3),
    spacing=st.tuples(*[st.floats(0.1, 12)] * 3),
    size=st.sampled_from(["small", "large"]),
    dimensions=st.sampled_from([None, 2, 3]),
)
def test_any_geometry_yields_valid_plan_within_budget(shape, spacing, size, dimensions):
    plan = derive_test_plan(create_geometry(shape, spacing), size=size, dimensions=dimensions)
    assert dimensions in (None, plan.dimension_count)
    assert math.prod(plan.patch_size) <= 1.5 * BUDGETS[size, plan.dimension_count].max_patch_voxels


def test_only_small_isotropic_scans_get_3d_plan():
    assert derive_test_plan(create_geometry((35, 50, 35), (1, 1, 1))).dimension_count == 3
    assert derive_test_plan(create_geometry((512, 512, 400), (0.8, 0.8, 0.8))).dimension_count == 2
    assert derive_test_plan(create_geometry((64, 64, 20), (1, 1, 8))).dimension_count == 2


def test_2d_patch_covers_three_quarters_of_slice():
    plan = derive_test_plan(create_geometry((512, 512, 100), (0.75, 0.75, 3)))
    assert plan.patch_size[0] * plan.preprocessing.spacing[1] >= 0.75 * 512 * 0.75


def test_double_oblique_scans_keep_acquired_slice_axis():
    rng = np.random.default_rng(0)
    geometries = []
    for _ in range(15):
        affine = np.eye(4)
        rotation = Rotation.from_euler("yz", np.array([65, -45]) + rng.normal(0, 9, 2), degrees=True)
        affine[:3, :3] = rotation.as_matrix() * (1.25, 1.25, 10)
        geometries.append(Geometry((192, 192, 10), affine))
    axis_directions = derive_test_plan(*geometries).preprocessing.axis_directions
    assert {Orientation.from_geometry(geometry, axis_directions).axis_order for geometry in geometries} in (
        {(2, 0, 1)},
        {(2, 1, 0)},
    )
