"""The supervised segmentation loss."""

import torch
from torch import Tensor

from shared.preprocessing.preprocessed_case import IGNORED_CLASS


def compute_log_probabilities(logits: Tensor) -> Tensor:
    """Return float32 (batch, classes, voxels), in the contiguous memory format in which softmax vectorizes."""
    return logits.to(torch.float32, memory_format=torch.contiguous_format).flatten(2).log_softmax(1)


def compute_dice_cross_entropy_loss(logits: Tensor, label_maps: Tensor, dice_weight: float = 1.0) -> Tensor:
    """Return the cross-entropy plus `dice_weight` times the batch soft Dice loss of the foreground classes.

    Voxels of IGNORED_CLASS are excluded. Shapes: (batch, classes, *spatial), (batch, *spatial) -> scalar.
    """
    log_probabilities = compute_log_probabilities(logits)
    targets = label_maps.flatten(1)[:, None]
    is_annotated = targets != IGNORED_CLASS
    voxel_weights = is_annotated.to(log_probabilities)
    one_hot_targets = torch.zeros_like(log_probabilities).scatter_(1, targets * is_annotated, voxel_weights)
    cross_entropy = -(log_probabilities * one_hot_targets).sum() / is_annotated.sum().clamp(min=1)
    probabilities = log_probabilities.exp() * voxel_weights
    intersection = (probabilities * one_hot_targets).sum((0, 2))
    cardinality = probabilities.sum((0, 2)) + one_hot_targets.sum((0, 2))
    dice_by_class = (2 * intersection + 1) / (cardinality + 1)
    return cross_entropy + dice_weight * (1 - dice_by_class[1:].mean())
