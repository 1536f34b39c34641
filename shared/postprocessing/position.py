"""The position rule: the offsets between structures along the slice axis must resemble the source cohort's.

A network that sees a few slices at a time can mistake a hip for a kidney. Positions are fractions of the bounding box
of all structures, which is given by its (start, stop) corners, with shape (2, 3).
"""

from collections.abc import Sequence

import numpy as np

from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.config.preprocessing import Triple
from shared.mixtures.latents import compute_relative_position
from shared.postprocessing.masks import iterate_class_masks

_POSITION_TOLERANCE = 0.25
"""Relative positions within this distance are consistent with each other."""
_MIN_CONSISTENT_PREVALENCE = 0.95
_MAX_POSITION_DEVIATION = 0.5
"""Of a predicted centroid. It allows for a reference structure that the scan's boundary truncates."""


def measure_relative_position(centroid_slice: float, bounding_box: np.ndarray) -> float:
    """Return a centroid's position along the slice axis, from 0 to 1 across `bounding_box`."""
    return float(compute_relative_position(np.array(centroid_slice), bounding_box[:, 0]))


def measure_bounding_box_size(bounding_box: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Return the size of `bounding_box` in mm along each axis."""
    return (bounding_box[1] - bounding_box[0]) * np.array(spacing)


def aggregate_patient_positions(
    relative_positions: Sequence[float], *, is_single_component: bool, has_variable_location: bool
) -> float | None:
    """Return a structure's `relative_slice_position` from one position per patient, or None if it has no stable one."""
    if has_variable_location or not is_single_component:
        return None
    positions = np.array(relative_positions)
    prevalence = np.mean(abs(positions - positions.mean()) <= _POSITION_TOLERANCE)
    return round(float(positions.mean()), 1) if prevalence >= _MIN_CONSISTENT_PREVALENCE else None


def aggregate_member_positions(members: Sequence[StructureStatistics]) -> float | None:
    """Return a structure's `relative_slice_position` for a federation, or None unless all members agree on it."""
    positions = [member.relative_slice_position for member in members if member.relative_slice_position is not None]
    if len(positions) < len(members) or np.ptp(positions) > _POSITION_TOLERANCE:
        return None
    return round(float(np.average(positions, weights=[member.patient_count for member in members])), 1)


def aggregate_member_bounding_boxes(cohorts: Sequence[CohortStatistics]) -> Triple:
    """Return `bounding_box_size_mm` for a federation: the patient-weighted mean over the members that have one."""
    measured_cohorts = [cohort for cohort in cohorts if all(cohort.bounding_box_size_mm)]
    if not measured_cohorts:
        return 0.0, 0.0, 0.0
    sizes = [cohort.bounding_box_size_mm for cohort in measured_cohorts]
    patient_counts = [cohort.patient_count for cohort in measured_cohorts]
    depth, height, width = np.average(sizes, 0, patient_counts).round(1).tolist()
    return depth, height, width


class PositionPrior:
    """The expected slice positions of the structures in one scan.

    The first structure recorded is the reference for the others, so record them by descending volume.

    Attributes:
        position_outliers: For each structure, whether its recorded centroid is out of range.
    """

    def __init__(self, cohort: CohortStatistics, slice_spacing: float) -> None:
        depth_mm = cohort.bounding_box_size_mm[0]
        self._expected_positions = [
            statistics.relative_slice_position if statistics and depth_mm else None for statistics in cohort.structures
        ]
        self._depth_in_slices = depth_mm / slice_spacing
        self._first_slice: float | None = None
        self.position_outliers = np.zeros(len(cohort.structures), bool)

    @classmethod
    def from_label_map(cls, label_map: np.ndarray, cohort: CohortStatistics, slice_spacing: float) -> "PositionPrior":
        """Record the centroid of every structure of a post-processed `label_map`."""
        prior = cls(cohort, slice_spacing)
        for class_index, box, mask in iterate_class_masks(label_map, cohort.classes_by_descending_volume):
            slice_areas = np.count_nonzero(mask, (1, 2))
            prior.record_centroid(class_index, float(np.average(np.r_[box[0]], weights=slice_areas)))
        return prior

    def record_centroid(self, class_index: int, centroid_slice: float) -> None:
        """Record a structure's centroid, and whether it is an outlier."""
        expected_position = self._expected_positions[class_index - 1]
        if self._first_slice is None and expected_position is not None:
            self._first_slice = centroid_slice - expected_position * self._depth_in_slices
        self.position_outliers[class_index - 1] = not self.is_within_range(class_index, np.array(centroid_slice))

    def is_within_range(self, class_index: int, slice_coordinates: np.ndarray) -> np.ndarray:
        """Return whether each of `slice_coordinates` is a plausible centroid for the structure."""
        expected_position = self._expected_positions[class_index - 1]
        if self._first_slice is None or expected_position is None:
            return np.ones_like(slice_coordinates, bool)
        positions = (slice_coordinates - self._first_slice) / self._depth_in_slices
        return abs(positions - expected_position) <= _MAX_POSITION_DEVIATION

    def count_removed_voxels_in_range(self, raw_label_map: np.ndarray, label_map: np.ndarray) -> np.ndarray:
        """Count each structure's voxels that post-processing removed from slices within its range."""
        counts = np.zeros_like(self.position_outliers, int)
        for class_index, box, mask in iterate_class_masks(raw_label_map):
            removed_mask = mask & (label_map[box] == 0)
            counts[class_index - 1] = np.count_nonzero(removed_mask[self.is_within_range(class_index, np.r_[box[0]])])
        return counts
