"""The measurements of a crop that both sites take: the statistics of its latent features, and its position."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from shared.mixtures.bank import SufficientStatistics


def flatten_feature_map(features: Tensor) -> Tensor:
    """Reshape (batch, features, *spatial) to (batch, voxels, features)."""
    return features.movedim(1, -1).flatten(1, -2)


def compute_class_statistics(features: Tensor, labels: Tensor, class_count: int) -> SufficientStatistics:
    """Return the statistics, with shape (class_count,), of `features` (voxels, features) grouped by `labels`."""
    label_array = labels.cpu().numpy()  # On a CPU, NumPy finds the indices several times faster than a mask selects.
    class_indices = [torch.from_numpy(np.flatnonzero(label_array == index)) for index in range(class_count)]
    class_features = [features.index_select(0, indices.to(features.device)).double() for indices in class_indices]
    return SufficientStatistics(
        np.array([len(samples) for samples in class_features], float),
        torch.stack([samples.sum(0) for samples in class_features]).cpu().numpy(),
        torch.stack([samples.T @ samples for samples in class_features]).cpu().numpy(),
    )


def compute_foreground_bounding_box(label_map: np.ndarray) -> np.ndarray:
    """Return the (start, stop) corners of the box around all structures, or of the image if there are none."""
    boxes = ndimage.find_objects((label_map > 0).view(np.uint8))
    axis_ranges = boxes[0] if boxes else [slice(0, side) for side in label_map.shape]
    return np.array([(axis_range.start, axis_range.stop) for axis_range in axis_ranges]).T


def compute_relative_position(center: np.ndarray, bounding_box: np.ndarray) -> np.ndarray:
    """Return the position of a crop's `center`, from 0 to 1 within `bounding_box`.

    The paper crops each scan to its ground-truth labels and rescales it. A box around the predicted structures
    needs no labels and, unlike the scan's extent, does not depend on the field of view.
    """
    start, stop = bounding_box
    return (center + 0.5 - start) / (stop - start)
