"""Derivation of the plan from the geometry of the source's scans, so that users configure no network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shared.config.network import MIN_FEATURE_SIDE, NetworkConfig
from shared.config.plan import Plan, Size
from shared.config.preprocessing import PreprocessingConfig
from shared.config.structure import Structure
from shared.io.orientation import Orientation
from shared.io.scan import Geometry
from source_site.perturbation import round_to_two_significant_digits

_AXIAL_DIRECTIONS = np.array([[0.0, 0.0, 1.0], [0.0, -1.0, 0.0], [-1.0, 0.0, 0.0]])
_THICK_SLICE_RATIO = 1.5  # An axis whose spacing is this multiple of the others' is the acquisition's slice axis.
_MAX_ISOTROPIC_RATIO = 1.2
_MIN_SLICE_COVERAGE = 0.8  # The fraction of each side that a 2D patch spans, since organs are identified by context.
_BODY_MARGIN_FACTOR = 1.1
NEIGHBOR_GAP_PIXELS = 2.5


@dataclass(frozen=True)
class ComputeBudget:
    """The limits on the patch, the batch and the network for one size and number of dimensions."""

    max_patch_voxels: int
    batch_size: int
    widths: tuple[int, ...]


BUDGETS: dict[tuple[Size, int], ComputeBudget] = {
    ("small", 2): ComputeBudget(160**2, 8, (16, 32, 64, 128, 192, 192)),
    ("small", 3): ComputeBudget(48**3, 2, (16, 32, 64, 96)),
    ("large", 2): ComputeBudget(320**2, 16, (32, 64, 128, 256, 320, 320, 320)),
    ("large", 3): ComputeBudget(128**3, 2, (32, 64, 128, 256, 320, 320)),
}


def derive_plan(
    geometries: Sequence[Geometry],
    channels: tuple[str, ...],
    labels: dict[int, str],
    *,
    size: Size,
    dimension_count: int | None = None,
    body_size_mm: float = math.inf,
) -> Plan:
    """Return the default U-Net's plan for a cohort.

    Args:
        geometries: The geometry of each training scan.
        channels: The name of each channel.
        labels: The name of each structure, by its value in label files.
        size: Selects the compute budget.
        dimension_count: 2 or 3. By default, 3 if the median scan is nearly isotropic and fits in one patch.
        body_size_mm: The size of the body, which limits the patch's extent.
    """
    axis_directions = compute_cohort_axis_directions(geometries)
    native_spacing, extent_mm = compute_median_spacing_and_extent(geometries, axis_directions)
    native_shape = extent_mm / native_spacing
    if dimension_count is None:
        dimension_count = _select_dimension_count(native_shape, native_spacing, size)

    budget = BUDGETS[size, dimension_count]
    spacing = _compute_target_spacing(native_spacing, extent_mm, dimension_count, budget)
    body_shape = np.minimum(extent_mm, _BODY_MARGIN_FACTOR * body_size_mm) / spacing  # More background adds no context.
    patch_size, strides = derive_patch_size_and_strides(
        body_shape[-dimension_count:], spacing[-dimension_count:], budget
    )

    neighbor_slice_count = 0
    neighbor_gap_mm = 0.0
    if dimension_count == 2 and native_shape[0] >= 3:
        is_isotropic = native_spacing.max() < _MAX_ISOTROPIC_RATIO * native_spacing.min()
        neighbor_slice_count = 2 if is_isotropic else 1
        neighbor_gap_mm = round(NEIGHBOR_GAP_PIXELS * float(spacing[1]), 3)

    slice_direction, row_direction, column_direction = map(tuple, axis_directions.tolist())
    preprocessing = PreprocessingConfig(
        (slice_direction, row_direction, column_direction),
        tuple(spacing.tolist()),
        keep_thick_slices=dimension_count == 2,
    )
    return Plan(
        size=size,
        channels=channels,
        structures=tuple(Structure(name, value) for value, name in labels.items()),
        preprocessing=preprocessing,
        patch_size=patch_size,
        batch_size=budget.batch_size,
        neighbor_slice_count=neighbor_slice_count,
        neighbor_gap_mm=neighbor_gap_mm,
        network=NetworkConfig(budget.widths[: len(strides)], strides),
    )


def compute_median_spacing_and_extent(
    geometries: Sequence[Geometry], axis_directions: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Return the median spacing and field of view in mm, along each of `axis_directions`."""
    reoriented = [_reorient_geometry(geometry, axis_directions) for geometry in geometries]
    measurements = [(geometry.spacing, geometry.spacing * geometry.shape) for geometry in reoriented]
    spacing, extent_mm = np.median(measurements, axis=0)
    return spacing, extent_mm


def compute_cohort_axis_directions(geometries: Sequence[Geometry]) -> np.ndarray:
    """Return the cohort's mean (slice, row, column) directions. Double-oblique scans keep their acquired slice axis."""
    scan_directions = [_compute_acquisition_directions(geometry) for geometry in geometries]
    normals = np.array([directions[0] for directions in scan_directions])
    medoid_index = int(np.abs(normals @ normals.T).sum(axis=1).argmax())
    aligned = [_reorient_geometry(geometry, scan_directions[medoid_index]).directions for geometry in geometries]
    left_vectors, _, right_vectors = np.linalg.svd(np.mean(aligned, axis=0))
    return np.round(left_vectors @ right_vectors, 2) + 0.0  # The nearest orthonormal matrix, without -0.0.


def _reorient_geometry(geometry: Geometry, axis_directions: ArrayLike) -> Geometry:
    return Orientation.from_geometry(geometry, axis_directions).transform_geometry(geometry)


def _compute_acquisition_directions(geometry: Geometry) -> np.ndarray:
    """Return a scan's axis directions with its slice axis first. A nearly isotropic scan is treated as axial."""
    axial_geometry = _reorient_geometry(geometry, _AXIAL_DIRECTIONS)
    thickness = np.where(np.array(axial_geometry.shape) == 1, np.inf, axial_geometry.spacing)
    has_thick_slices = thickness.max() >= _THICK_SLICE_RATIO * np.median(thickness)
    slice_axis = int(thickness.argmax()) if has_thick_slices else 0
    in_plane_axes = [axis for axis in range(3) if axis != slice_axis]
    return axial_geometry.directions[[slice_axis, *in_plane_axes]]


def _select_dimension_count(shape: np.ndarray, spacing: np.ndarray, size: Size) -> int:
    has_thin_slices = spacing.max() < _THICK_SLICE_RATIO * spacing.min()
    allows_downsampling = shape.min() >= 4 * MIN_FEATURE_SIDE
    fits_one_patch = shape.prod() <= BUDGETS[size, 3].max_patch_voxels
    return 3 if has_thin_slices and allows_downsampling and fits_one_patch else 2


def _compute_target_spacing(
    native_spacing: np.ndarray, extent_mm: np.ndarray, dimension_count: int, budget: ComputeBudget
) -> np.ndarray:
    """Return the native spacing, coarsened until a patch covers enough, and rounded so that it identifies no scan."""
    coverage = _MIN_SLICE_COVERAGE if dimension_count == 2 else _MIN_SLICE_COVERAGE / 2
    patch_extent_mm = (coverage * extent_mm)[-dimension_count:]
    patch_spacing = native_spacing[-dimension_count:]
    min_spacing = patch_spacing.min()
    while (patch_extent_mm / np.maximum(patch_spacing, min_spacing)).prod() > budget.max_patch_voxels:
        min_spacing *= 1.01
    spacing = np.maximum(native_spacing, min_spacing)
    if dimension_count == 2:
        spacing[:] = spacing[1:].min()
    return np.array([round_to_two_significant_digits(axis_spacing) for axis_spacing in spacing])


def derive_patch_size_and_strides(
    shape: np.ndarray, spacing: np.ndarray, budget: ComputeBudget
) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """Return the patch within `budget` for an image of `shape`, and the strides of each stage of its network."""
    sides = np.maximum(np.rint(shape), MIN_FEATURE_SIDE)
    while sides.prod() > budget.max_patch_voxels:
        longest_axis = np.where(sides > MIN_FEATURE_SIDE, sides * spacing, 0).argmax()
        sides[longest_axis] -= 1

    strides = [(1,) * len(sides)]
    total_stride = np.ones(len(sides), int)
    while len(strides) < len(budget.widths):
        # Downsample the axes that are long enough, except those whose spacing is already twice the finest.
        is_long_enough = sides / total_stride >= 2 * MIN_FEATURE_SIDE
        if not is_long_enough.any():
            break
        stage_spacing = spacing * total_stride
        is_downsampled = is_long_enough & (stage_spacing < 2 * stage_spacing[is_long_enough].min())
        strides.append(tuple(np.where(is_downsampled, 2, 1).tolist()))
        total_stride *= strides[-1]
    patch_size = np.ceil(sides / total_stride - 0.25).astype(int) * total_stride
    return tuple(patch_size.tolist()), tuple(strides)
