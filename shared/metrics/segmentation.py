"""Overlap and surface distance between two masks on one grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shared.config.options import DEFAULT_NSD_TOLERANCE_MM
from shared.metrics.surface_distance import MASK_PADDING, compute_surface_distances, extract_surface

_TOLERANCE_FACTOR = 1 + 1e-5  # A float32 spacing in a header must not move a distance across the tolerance.


@dataclass(frozen=True)
class SegmentationMetrics:
    """The agreement of a predicted mask with a reference mask.

    Attributes:
        dice: The Dice score, from 0 to 100.
        asd_mm: The average symmetric surface distance. None if either mask is empty.
        hd95_mm: The larger of the two directed 95th-percentile Hausdorff distances. None if either mask is empty.
        nsd: The surface Dice, from 0 to 100: the percentage of both masks' surface voxels that lie within the
            tolerance of the other surface. 0 if one mask is empty, and None if the scan has no physical spacing.
    """

    dice: float
    asd_mm: float | None
    hd95_mm: float | None
    nsd: float | None = None


def compute_mask_metrics(
    predicted: np.ndarray, reference: np.ndarray, affine: np.ndarray, nsd_tolerance_mm: float = DEFAULT_NSD_TOLERANCE_MM
) -> SegmentationMetrics | None:
    """Compare two boolean 3D masks. Return None if both are empty: the score is then undefined, not 0 or 100."""
    axis_vectors = affine[:3, :3]
    if predicted.flags.f_contiguous:  # As NIfTI stores it. Every pass below is faster in memory order.
        predicted = predicted.T
        reference = reference.T
        axis_vectors = axis_vectors[:, ::-1]
    bounding_box = _compute_bounding_box(predicted, reference)
    if bounding_box is None:
        return None
    # Along an axis of length 1, the scan is a plane and its faces are not a surface.
    surface_axes = [axis for axis, size in enumerate(predicted.shape) if size > 1]
    predicted = _pad_mask(predicted[bounding_box])
    reference = _pad_mask(reference[bounding_box])
    voxel_counts = (np.count_nonzero(predicted), np.count_nonzero(reference))
    if not all(voxel_counts):
        return SegmentationMetrics(0.0, None, None, 0.0)
    dice = 200 * np.count_nonzero(predicted & reference) / sum(voxel_counts)
    directed_distances = compute_surface_distances(
        extract_surface(predicted, surface_axes), extract_surface(reference, surface_axes), axis_vectors
    )
    all_distances = np.concatenate(directed_distances)
    nsd = 100 * np.mean(all_distances <= nsd_tolerance_mm * _TOLERANCE_FACTOR)
    hd95_mm = max(_interpolate_quantile(distances, 0.95) for distances in directed_distances)
    return SegmentationMetrics(float(dice), float(all_distances.mean()), float(hd95_mm), float(nsd))


def compute_dice_by_class(first: np.ndarray, second: np.ndarray, structure_count: int) -> np.ndarray:
    """Return the Dice score (0 to 100) of classes 1 to `structure_count`, or NaN where neither label map has one."""
    scores = np.full(structure_count, np.nan)
    for index in range(structure_count):
        first_mask = first == index + 1
        second_mask = second == index + 1
        if voxel_count := np.count_nonzero(first_mask) + np.count_nonzero(second_mask):
            scores[index] = 200 * np.count_nonzero(first_mask & second_mask) / voxel_count
    return scores


def compute_mean_agreement(label_map: np.ndarray, others: Sequence[np.ndarray], structure_count: int) -> np.ndarray:
    """Return each class's mean Dice with `others`, or NaN if no label map has the class. Two empty masks agree."""
    scores = np.array([compute_dice_by_class(label_map, other, structure_count) for other in others])
    return np.where(np.isnan(scores).all(axis=0), np.nan, np.nan_to_num(scores, nan=100.0).mean(axis=0))


def _compute_bounding_box(first: np.ndarray, second: np.ndarray) -> tuple[slice, ...] | None:
    """Return the box around both masks. Only whole slices are reduced, because reducing short rows is slow."""
    first_flags, second_flags = (np.any(mask, axis=(1, 2)) for mask in (first, second))
    slice_flags = first_flags | second_flags
    if not slice_flags.any():
        return None
    projection = np.any(first[_find_true_range(first_flags)], axis=0)
    projection |= np.any(second[_find_true_range(second_flags)], axis=0)
    return tuple(map(_find_true_range, (slice_flags, np.any(projection, axis=1), np.any(projection, axis=0))))


def _find_true_range(flags: np.ndarray) -> slice:
    """Return the range from the first true flag to the last, or the whole range if there is none."""
    return slice(int(flags.argmax()), len(flags) - int(flags[::-1].argmax()))


def _pad_mask(mask: np.ndarray) -> np.ndarray:
    padded = np.zeros([side + 2 * MASK_PADDING for side in mask.shape], bool)
    padded[(slice(MASK_PADDING, -MASK_PADDING),) * 3] = mask
    return padded


def _interpolate_quantile(sorted_values: np.ndarray, fraction: float) -> float:
    """Return `np.quantile(sorted_values, fraction)` without a pass over the values."""
    index, weight = divmod(fraction * (len(sorted_values) - 1), 1)
    return np.interp(weight, (0, 1), sorted_values.take((int(index), int(index) + 1), mode="clip")).item()
