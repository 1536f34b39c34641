"""The air rule: remove air from the mask of a structure that contains none in the source cohort.

A model trained with strong intensity augmentation can mistake a lung for a dark liver.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from shared.augmentation.intensity import AIR_INTENSITY
from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.postprocessing.masks import Box, iterate_class_masks

_TISSUE_QUANTILE = 0.75
"""This quantile of a mask's intensities estimates the tissue intensity, even if most of the mask is air."""
_MAX_AIR_RATIO = 0.25
_MIN_TISSUE_RATIO = 0.5
"""Both ratios are relative to the tissue intensity. Voxels between them are intermediate."""
_NOISE_FLOOR = 3 * AIR_INTENSITY
"""Below this tissue intensity, clipped noise would be classified as air."""
_MIN_AIR_FRACTION = 0.05
_MAX_INTERMEDIATE_PER_AIR_VOXEL = 0.5
"""Air forms a separate mode of the histogram, with few intermediate voxels. A bias field does not."""
_MIN_AIR_FREE_PREVALENCE = 0.95


def measure_air_free_classes(label_map: np.ndarray, image: np.ndarray) -> set[int]:
    """Return the classes of one labeled scan that contain no air and, unlike a lung, are not dark throughout."""
    subsampled = image[:, :, ::4, ::4].max(0)
    body_intensities = subsampled[subsampled > AIR_INTENSITY]
    body_intensity = _estimate_tissue_intensity(body_intensities) if body_intensities.size else np.inf
    air_free_classes = set()
    for class_index, box, mask in iterate_class_masks(label_map):
        intensities = _get_max_channel_intensities(image, box, mask)
        is_bright = _estimate_tissue_intensity(intensities) >= _MIN_TISSUE_RATIO * body_intensity
        if is_bright and not _detect_air(intensities).any():
            air_free_classes.add(class_index)
    return air_free_classes


def aggregate_patient_air_free(air_free_flags: Sequence[bool], *, has_variable_location: bool) -> bool:
    """Return a structure's `is_air_free` from one flag per patient.

    It is false for a structure with a variable location, because a lesion's core can be black in another sequence.
    """
    return fmean(air_free_flags) >= _MIN_AIR_FREE_PREVALENCE and not has_variable_location


def aggregate_member_air_free(members: Sequence[StructureStatistics]) -> bool:
    """Return a structure's `is_air_free` for a federation: it must hold at every member."""
    return all(member.is_air_free for member in members)


def remove_air_voxels(label_map: np.ndarray, image: np.ndarray, cohort: CohortStatistics) -> np.ndarray:
    """Return a copy of `label_map` in which the air voxels of each air-free structure are background."""
    result = label_map.copy()
    for class_index, box, mask in iterate_class_masks(label_map):
        statistics = cohort.structures[class_index - 1]
        if statistics and statistics.is_air_free:
            is_air = _detect_air(_get_max_channel_intensities(image, box, mask))
            result[box][mask] = np.where(is_air, 0, class_index)
    return result


def _get_max_channel_intensities(image: np.ndarray, box: Box, mask: np.ndarray) -> np.ndarray:
    return image[:, *box][:, mask].astype(np.float32).max(0)


def _estimate_tissue_intensity(intensities: np.ndarray) -> float:
    return float(np.quantile(intensities.astype(np.float32), _TISSUE_QUANTILE))


def _detect_air(intensities: np.ndarray) -> np.ndarray:
    tissue_intensity = _estimate_tissue_intensity(intensities)
    is_dark = intensities < _MAX_AIR_RATIO * tissue_intensity
    dark_count = is_dark.sum()
    intermediate_count = np.count_nonzero(intensities < _MIN_TISSUE_RATIO * tissue_intensity) - dark_count
    contains_air = (
        tissue_intensity > _NOISE_FLOOR
        and is_dark.mean() >= _MIN_AIR_FRACTION
        and intermediate_count <= _MAX_INTERMEDIATE_PER_AIR_VOXEL * dark_count
    )
    return is_dark & contains_air
