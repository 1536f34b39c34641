"""Copy-paste augmentation of structures that have no fixed location, such as tumors.

A small cohort has its lesions in few locations, and a network would learn those instead of the lesions' appearance.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shared.augmentation.intensity import AIR_INTENSITY, apply_gaussian_blur, sample_uniform
from shared.preprocessing.preprocessed_case import PreprocessedCase

MIN_CASES_FOR_LOCATION = 5
_VARIABLE_LOCATION_THRESHOLD = 0.4  # The standard deviation of a structure's centroid, in body radii.
_CANDIDATE_SHIFT_COUNT = 6
_BLEND_SIGMA_PIXELS = 1.2


def find_variable_location_classes(cases: Sequence[PreprocessedCase], class_count: int) -> tuple[int, ...]:
    """Return the classes whose in-plane position varies between cases by a large fraction of the body's radius."""
    offsets_by_class: list[list[np.ndarray]] = [[] for _ in range(class_count)]
    for case in cases:
        for coordinates in case.foreground_coordinates:
            median_slice = case.load_image()[0, int(np.median(coordinates[:, 0]))]
            body_coordinates = np.argwhere(median_slice > AIR_INTENSITY)
            if len(body_coordinates) > 1:
                class_index = case.load_targets()[tuple(coordinates[0])]
                offset = coordinates[:, 1:].mean(0) - body_coordinates.mean(0)
                offsets_by_class[class_index].append(offset / _compute_rms_radius(body_coordinates))
    return tuple(
        class_index
        for class_index, offsets in enumerate(offsets_by_class)
        if len(offsets) >= MIN_CASES_FOR_LOCATION
        and _compute_rms_radius(np.array(offsets)) > _VARIABLE_LOCATION_THRESHOLD
    )


def apply_copy_paste(
    images: Tensor, label_maps: Tensor, class_indices: tuple[int, ...], probability: float
) -> tuple[Tensor, Tensor]:
    """Paste into each patch, with `probability`, the structures `class_indices` of a random patch of the batch.

    The structures are rotated by a multiple of 90 degrees and never mirrored. Of several random shifts, the one is
    used at which the destination best matches the tissue that surrounded them.
    Shapes: images (patches, channels, slices, rows, columns), label_maps (patches, slices, rows, columns).
    """
    donor_images, donor_labels = _sample_donors(images, label_maps, class_indices)
    donor_labels = donor_labels * (sample_uniform(donor_labels, 0, 1) < probability)
    blend_weights = apply_gaussian_blur((donor_labels > 0).float(), _BLEND_SIGMA_PIXELS)[:, None]
    donor_labels = donor_labels[:, None]
    shifts = _select_shifts(images, donor_images, blend_weights > 0, donor_labels)
    donor_images = _roll_patches(donor_images, *shifts)
    blend_weights = _roll_patches(blend_weights, *shifts)
    donor_labels = _roll_patches(donor_labels, *shifts)
    is_tissue = images.amax(1, keepdim=True) > 0
    pasted_images = images.lerp(donor_images, blend_weights * is_tissue)
    pasted_labels = donor_labels.where((donor_labels > 0) & is_tissue, label_maps[:, None])
    return pasted_images, pasted_labels[:, 0]


def _compute_rms_radius(points: np.ndarray) -> float:
    """Return the root-mean-square distance of `points` (count, axes) from their centroid."""
    return np.sqrt(points.var(axis=0).sum())


def _sample_donors(images: Tensor, label_maps: Tensor, class_indices: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return for each patch a rotated random patch, and its label map reduced to `class_indices`.

    Only patches that contain one of the classes are sampled, unless there is no such patch.
    """
    masks = torch.stack([label_maps == class_index for class_index in class_indices]).any(0)
    is_eligible = masks.flatten(1).any(1)
    donor_indices = (torch.rand(len(images), len(images), device=images.device) + is_eligible).argmax(1)
    quarter_rotations = range(0, 4, 1 if images.shape[-1] == images.shape[-2] else 2)
    rotation_indices = torch.randint(len(quarter_rotations), donor_indices.shape, device=images.device)

    def gather_donors(patches: Tensor) -> Tensor:
        rotated_patches = torch.stack([patches.rot90(count, (-2, -1)) for count in quarter_rotations])
        return rotated_patches[rotation_indices, donor_indices]

    return gather_donors(images), gather_donors(label_maps * masks)


def _select_shifts(
    images: Tensor, donor_images: Tensor, blend_mask: Tensor, donor_labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each patch's candidate (row, column) shift with the smallest L1 error around the pasted structures."""
    border_mask = blend_mask & (donor_labels == 0)
    row_shifts = _sample_candidate_shifts(blend_mask.any((1, 2, 4)))
    column_shifts = _sample_candidate_shifts(blend_mask.any((1, 2, 3)))
    errors = []
    for row_shift, column_shift in zip(row_shifts, column_shifts, strict=True):
        difference = _roll_patches(images, -row_shift, -column_shift) - donor_images
        errors.append((difference.abs() * border_mask).sum((1, 2, 3, 4)))
    best_indices = torch.stack(errors).argmin(0, keepdim=True)
    return row_shifts.gather(0, best_indices)[0], column_shifts.gather(0, best_indices)[0]


def _sample_candidate_shifts(axis_mask: Tensor) -> Tensor:
    """Return random shifts (candidates, patches) that keep the true range of `axis_mask` (patches, side) in bounds."""
    leading_margin = axis_mask.byte().argmax(1)
    trailing_margin = axis_mask.flip(1).byte().argmax(1)
    fractions = torch.rand(_CANDIDATE_SHIFT_COUNT, len(axis_mask), device=axis_mask.device)
    return (fractions * (leading_margin + trailing_margin + 1)).long() - leading_margin


def _roll_patches(patches: Tensor, row_shifts: Tensor, column_shifts: Tensor) -> Tensor:
    """Shift each patch circularly by a separate integer number of pixels."""
    row_count, column_count = patches.shape[-2:]
    source_rows = (torch.arange(row_count, device=patches.device) - row_shifts[:, None]) % row_count
    source_columns = (torch.arange(column_count, device=patches.device) - column_shifts[:, None]) % column_count
    source_indices = source_rows[:, :, None] * column_count + source_columns[:, None]
    flattened = patches.flatten(-2)
    return flattened.gather(-1, source_indices.flatten(1)[:, None, None].expand(flattened.shape)).view(patches.shape)
