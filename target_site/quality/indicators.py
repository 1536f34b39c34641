"""Label-free measurements of a segmentation: its agreement with other predictions, and its anatomical plausibility."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.metrics.segmentation import compute_mean_agreement
from shared.postprocessing.air import remove_air_voxels
from shared.postprocessing.masks import count_voxels_by_class
from shared.postprocessing.position import PositionPrior

_MAX_PLAUSIBLE_Z_SCORE = 2.0
_POSITION_OUTLIER_SCORE = 0.2
_MIN_LOG_VOLUME_STD = 0.2
"""A small cohort underestimates the variation between patients."""


@dataclass(frozen=True, eq=False)
class QualityIndicators:
    """The measurements of one segmentation. Each array has one value per structure."""

    volumes_ml: np.ndarray
    agreement: np.ndarray
    """The mean Dice with the other predictions, from 0 to 100. NaN if no prediction has the structure."""
    volume_plausibility: np.ndarray
    """From 0 to 1. It is 0 for a missing structure that every source patient had."""
    position_score: np.ndarray
    """1, or much less for a structure that is far from the position that the other structures imply."""
    non_air_fraction: np.ndarray
    """The fraction of the voxels that are not air. It is 1 for a structure that may contain air."""

    @property
    def plausibility(self) -> np.ndarray:
        """The product of the anatomical factors, from 0 to 1."""
        return self.volume_plausibility * self.position_score * self.non_air_fraction

    @property
    def score(self) -> np.ndarray:
        """The agreement times the plausibility, from 0 to 100. NaN for a structure that is validly absent."""
        return np.where(self.volume_plausibility > 0, self.agreement * self.plausibility, 0.0)


def compute_quality_indicators(
    label_map: np.ndarray,
    other_label_maps: Sequence[np.ndarray],
    image: np.ndarray,
    spacing: tuple[float, ...],
    cohort: CohortStatistics,
) -> QualityIndicators:
    """Measure `label_map` against `other_label_maps`. All are post-processed, and on the grid of `image`."""
    structure_count = len(cohort.structures)
    voxel_counts = count_voxels_by_class(label_map, structure_count)
    volumes_ml = voxel_counts * math.prod(spacing) / 1000
    position_outliers = PositionPrior.from_label_map(label_map, cohort, spacing[0]).position_outliers
    non_air_counts = count_voxels_by_class(remove_air_voxels(label_map, image, cohort), structure_count)
    return QualityIndicators(
        volumes_ml=volumes_ml,
        agreement=compute_mean_agreement(label_map, other_label_maps, structure_count),
        volume_plausibility=_compute_volume_plausibilities(volumes_ml, cohort),
        position_score=np.where(position_outliers, _POSITION_OUTLIER_SCORE, 1.0),
        non_air_fraction=np.divide(non_air_counts, voxel_counts, out=np.ones(structure_count), where=voxel_counts > 0),
    )


def compute_volume_plausibility(volume_ml: float, statistics: StructureStatistics) -> float:
    """Return 1 within two standard deviations of the cohort's mean log volume, decaying to 0 beyond."""
    log_volume_std = max(statistics.log_volume_std, _MIN_LOG_VOLUME_STD)
    z_score = abs(math.log(volume_ml) - statistics.log_volume_mean) / log_volume_std
    return math.exp(-0.125 * max(0.0, z_score - _MAX_PLAUSIBLE_Z_SCORE) ** 2)


def compute_mean_score(scores: np.ndarray) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    return None if np.isnan(scores).all() else float(np.nanmean(scores))


def _compute_volume_plausibilities(volumes_ml: np.ndarray, cohort: CohortStatistics) -> np.ndarray:
    plausibilities = np.ones(len(volumes_ml))
    for index, (volume_ml, statistics) in enumerate(zip(volumes_ml, cohort.structures, strict=True)):
        if statistics is None:
            continue
        if volume_ml:
            plausibilities[index] = compute_volume_plausibility(volume_ml, statistics)
        elif statistics.patient_count >= cohort.patient_count:
            plausibilities[index] = 0
    return plausibilities
