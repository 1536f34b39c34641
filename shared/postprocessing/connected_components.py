"""The connected-component rule: an organ that is one component in the source cohort keeps only one."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.postprocessing.findings import may_be_finding
from shared.postprocessing.masks import Box, iterate_class_masks
from shared.postprocessing.position import PositionPrior
from shared.preprocessing.preprocessed_case import IGNORED_CLASS

_FULL_CONNECTIVITY = np.ones((3, 3, 3), bool)
_MIN_LARGEST_COMPONENT_FRACTION = 0.95
_MIN_SINGLE_PREVALENCE = 0.95
_MIN_USUALLY_SINGLE_PREVALENCE = 0.75
_MIN_VOLUME_FRACTION = 0.1
_MIN_VOLUME_Z_SCORE = -4.0
_IMPLAUSIBLE_COMPONENT_WEIGHT = 0.2
"""The weight of a component that is too small or out of range. It is not 0, because a kidney can lie in the pelvis."""


class ConnectedComponents(NamedTuple):
    """The connected components of one structure."""

    component_map: np.ndarray
    """Each voxel's component number, from 1, within the structure's bounding box."""
    sizes: np.ndarray
    """Each component's voxel count."""
    centroid_slices: np.ndarray
    """The slice coordinate of each component's centroid."""


def label_connected_components(mask: np.ndarray, box: Box) -> ConnectedComponents:
    """Label the 26-connected components of `mask`, which covers `box` of the scan."""
    component_map, _ = ndimage.label(mask, _FULL_CONNECTIVITY)
    # Each run of voxels along a row lies in one component, and runs are far fewer than voxels.
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    run_lengths = edges[1::2] - edges[::2]
    run_slices, run_rows, run_columns = np.unravel_index(edges[::2], np.add(mask.shape, (0, 0, 1)))
    run_components = component_map[run_slices, run_rows, run_columns]
    sizes = np.bincount(run_components, run_lengths)[1:].astype(np.intp)
    slice_sums = np.bincount(run_components, run_lengths * (box[0].start + run_slices))[1:]
    return ConnectedComponents(component_map, sizes, slice_sums / sizes)


def measure_single_component(components: ConnectedComponents) -> bool:
    """Return whether one patient's structure is a single component, apart from small ones."""
    return bool(components.sizes.max() >= _MIN_LARGEST_COMPONENT_FRACTION * components.sizes.sum())


def aggregate_patient_components(single_component_flags: Sequence[bool]) -> tuple[bool, bool]:
    """Return a structure's `is_single_component` and `is_usually_single_component` from one flag per patient."""
    prevalence = fmean(single_component_flags)
    return prevalence >= _MIN_SINGLE_PREVALENCE, prevalence >= _MIN_USUALLY_SINGLE_PREVALENCE


def aggregate_member_components(members: Sequence[StructureStatistics]) -> tuple[bool, bool]:
    """Return `is_single_component` and `is_usually_single_component` for a federation: each must hold at all."""
    return (
        all(member.is_single_component for member in members),
        all(member.is_usually_single_component for member in members),
    )


def keep_largest_components(
    label_map: np.ndarray, cohort: CohortStatistics, spacing: Sequence[float], *, strict: bool = False
) -> np.ndarray:
    """Return a copy in which each single-component organ keeps its largest component, preferring one in range.

    If that component is implausibly small, the structure is removed, unless the scan's boundary may have truncated it.
    A structure that may be a finding is never changed. A model's only structure has no other to confirm that it is
    an organ, so it also keeps every component of plausible volume.

    Args:
        label_map: Class indices, with shape (slices, rows, columns).
        cohort: The source cohort's statistics.
        spacing: The voxel size of `label_map` in mm.
        strict: Keep no component whose position is out of range. This is correct for pseudo-labels, but not for a
            patient's result.
    """
    result = label_map.copy()
    voxel_ml = math.prod(spacing) / 1000
    prior = PositionPrior(cohort, spacing[0])
    for class_index, box, mask in iterate_class_masks(label_map, cohort.classes_by_descending_volume):
        statistics = cohort.structures[class_index - 1]
        if statistics is None or not statistics.is_single_component or may_be_finding(cohort, class_index):
            continue
        component_map, sizes, centroid_slices = label_connected_components(mask, box)
        is_in_range = prior.is_within_range(class_index, centroid_slices)
        is_large_enough = sizes >= _compute_min_component_volume(statistics) / voxel_ml
        weights = np.where(is_in_range & is_large_enough, 1.0, _IMPLAUSIBLE_COMPONENT_WEIGHT)
        if strict:
            weights *= is_in_range
        best_index = (weights * sizes).argmax()
        kept_mask = component_map == best_index + 1
        if strict and not is_in_range[best_index]:
            kept_mask[:] = False
        elif is_large_enough[best_index]:
            prior.record_centroid(class_index, centroid_slices[best_index])
        elif not _touches_scan_boundary(kept_mask, box, label_map.shape):
            kept_mask[:] = False
        if len(cohort.structures) == 1:
            kept_mask |= np.r_[False, is_large_enough][component_map]
        result[box][mask > kept_mask] = 0
    return result


def mark_secondary_components_ignored(label_map: np.ndarray, cohort: CohortStatistics) -> np.ndarray:
    """Return a copy with IGNORED_CLASS in all but the largest component of each usually single-component structure.

    A secondary component of a finding may be a false positive or another lesion, so it is learned as neither.
    """
    result = label_map.copy()
    for class_index, box, mask in iterate_class_masks(label_map):
        statistics = cohort.structures[class_index - 1]
        if statistics and statistics.is_usually_single_component:
            components = label_connected_components(mask, box)
            result[box][mask & (components.component_map != components.sizes.argmax() + 1)] = IGNORED_CLASS
    return result


def compute_min_organ_diameter(cohort: CohortStatistics) -> float:
    """Return the diameter in mm of a sphere with the smallest volume that `keep_largest_components` keeps.

    It is 0 if any structure can have smaller components: a possible finding, or an organ with several components.
    """
    volumes_ml = [
        _compute_min_component_volume(statistics)
        if statistics and statistics.is_single_component and not may_be_finding(cohort, class_index)
        else 0
        for class_index, statistics in enumerate(cohort.structures, start=1)
    ]
    return math.cbrt(6000 * min(volumes_ml) / math.pi)


def _compute_min_component_volume(statistics: StructureStatistics) -> float:
    """Return a volume in mL that is far below the cohort's mean, both as a fraction and in standard deviations."""
    fraction = min(_MIN_VOLUME_FRACTION, math.exp(_MIN_VOLUME_Z_SCORE * statistics.log_volume_std))
    return math.exp(statistics.log_volume_mean) * fraction


def _touches_scan_boundary(mask: np.ndarray, box: Box, scan_shape: tuple[int, ...]) -> bool:
    return any(
        (extent.start == 0 and mask.take(0, axis).any()) or (extent.stop == length and mask.take(-1, axis).any())
        for axis, (extent, length) in enumerate(zip(box, scan_shape, strict=True))
    )
