"""The plans of the auxiliary networks: small networks that see a scan differently from the primary network.

Networks that differ only in their seed share their errors. A 3D network, and a 2D network across the slices, have the
context that a 2D network of the slices lacks, and so fail on other scans and in other places.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shared.config.network import MIN_FEATURE_SIDE, NetworkConfig
from shared.config.plan import Plan
from shared.preprocessing.preprocessed_case import PreprocessedCase
from source_site.perturbation import round_to_two_significant_digits
from source_site.training.planning import NEIGHBOR_GAP_PIXELS, ComputeBudget, derive_patch_size_and_strides

AUXILIARY_BUDGETS = {
    2: ComputeBudget(96**2, 8, (16, 32, 64, 128, 192)),
    3: ComputeBudget(40**3, 2, (16, 32, 64, 96)),
}
"""By dimension count."""
_MIN_PATCH_VOXELS = 64**2
_COVERAGE = {2: 0.8, 3: 0.6}
"""The fraction of each side of the median scan that a patch spans, by dimension count."""
_SLICE_PLANE = (0, 1, 2)
_ROW_PLANE = (1, 0, 2)
_MIN_CROSS_PLANE_SLICES = 24
"""With fewer slices, a plane across them is a strip that shows too little of a structure to identify it."""


def derive_auxiliary_plans(plan: Plan, cases: Sequence[PreprocessedCase]) -> tuple[Plan, ...]:
    """Return the plans of two auxiliary networks for `cases`, which were preprocessed according to `plan`."""
    spacing = np.median([case.spacing for case in cases], axis=0)
    extent_mm = np.median([np.multiply(case.shape, case.spacing) for case in cases], axis=0)
    slice_count = extent_mm[0] / spacing[0]
    views = (
        (3 if plan.dimension_count == 2 and slice_count >= MIN_FEATURE_SIDE else 2, _SLICE_PLANE),
        (2, _ROW_PLANE if slice_count >= _MIN_CROSS_PLANE_SLICES else _SLICE_PLANE),
    )
    return tuple(_derive_view_plan(plan, *view, spacing, extent_mm) for view in views)


def _derive_view_plan(
    plan: Plan, dimension_count: int, axis_order: tuple[int, ...], spacing: np.ndarray, extent_mm: np.ndarray
) -> Plan:
    """Return the plan with the finest spacing at which a patch of the budget has the required coverage."""
    budget = AUXILIARY_BUDGETS[dimension_count]
    # On small scans the full budget would make an auxiliary network costlier than the primary one.
    max_patch_voxels = max(plan.batch_size * math.prod(plan.patch_size) // budget.batch_size, _MIN_PATCH_VOXELS)
    budget = replace(budget, max_patch_voxels=min(budget.max_patch_voxels, max_patch_voxels))
    patch_extent_mm = np.take(extent_mm, axis_order)[-dimension_count:]
    # A 2D network has square pixels. A 3D network gains nothing from interpolated slices.
    finest_spacing = np.maximum(spacing if dimension_count == 3 else 0, min(plan.preprocessing.spacing) * np.ones(3))
    min_spacing = finest_spacing.min()
    covered_mm = _COVERAGE[dimension_count] * patch_extent_mm
    while (covered_mm / np.maximum(finest_spacing, min_spacing)[-dimension_count:]).prod() > budget.max_patch_voxels:
        min_spacing *= 1.01
    view_spacing = np.array([round_to_two_significant_digits(side) for side in np.maximum(finest_spacing, min_spacing)])
    patch_spacing = view_spacing[-dimension_count:]
    patch_size, strides = derive_patch_size_and_strides(patch_extent_mm / patch_spacing, patch_spacing, budget)
    has_neighbors = dimension_count == 2 and (plan.dimension_count == 3 or plan.neighbor_slice_count > 0)
    first, second, third = (plan.preprocessing.axis_directions[axis] for axis in axis_order)
    preprocessing = replace(
        plan.preprocessing,
        axis_directions=(first, second, third),
        spacing=tuple(view_spacing.tolist()),
        keep_thick_slices=dimension_count == 2,
    )
    return replace(
        plan,
        preprocessing=preprocessing,
        patch_size=patch_size,
        batch_size=budget.batch_size,
        neighbor_slice_count=int(has_neighbors),
        neighbor_gap_mm=round(NEIGHBOR_GAP_PIXELS * float(view_spacing[1]), 3) * has_neighbors,
        network=NetworkConfig(budget.widths[: len(strides)], strides),
    )
