"""The latent features of each crop of a labeled case, for the mixture bank and the membership inference audit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from shared.inference.sliding_window import Tiling, iterate_window_batches
from shared.mixtures.bank import SufficientStatistics
from shared.mixtures.latents import (
    compute_class_statistics,
    compute_foreground_bounding_box,
    compute_relative_position,
    flatten_feature_map,
)
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, PreprocessedCase
from shared.runtime.device import DeviceContext

if TYPE_CHECKING:
    from source_site.mixtures.class_conditional import ClassConditionalMixtures

DEFAULT_CONFIDENCE_THRESHOLD = 0.97
_MIN_VOXELS_PER_CLASS = 32
_MIN_SLICES_PER_CLASS = 8
# Neighboring voxels have highly correlated features, so every second row and column is sufficient.
_SUBSAMPLING_SLICES = (slice(None), slice(None, None, 2), slice(None, None, 2))


@dataclass(frozen=True, eq=False)
class CropStatistics:
    """The per-class statistics of one crop."""

    position: np.ndarray
    """The crop's center, relative to the foreground bounding box."""
    moments: SufficientStatistics
    """The sufficient statistics of each class's confident voxels."""
    voxel_counts: np.ndarray
    """The voxel count of each class."""
    confidence_sums: np.ndarray
    """For each class, the sum of its predicted probability over its voxels."""


@dataclass(frozen=True, eq=False)
class CropFeatures:
    """The latent features and reference labels of one crop's annotated voxels."""

    position: np.ndarray
    """The crop's center, relative to the foreground bounding box."""
    features: Tensor
    """Shape: (voxel_count, feature_count)."""
    labels: Tensor
    confidence: Tensor
    """The predicted probability of each voxel's reference class."""

    def get_confident_labels(self, threshold: float) -> Tensor:
        """Return the labels, with -1 for each voxel that `select_confident_voxels` excludes."""
        return self.labels.where(select_confident_voxels(self.confidence, self.labels, threshold), -1)

    def compute_statistics(
        self,
        class_count: int,
        threshold: float = DEFAULT_CONFIDENCE_THRESHOLD,
        mixtures: ClassConditionalMixtures | None = None,
    ) -> CropStatistics:
        """Return the statistics of each class or, with `mixtures`, of each component of each class."""
        labels = self.labels
        label_count = class_count
        if mixtures is not None:
            labels = mixtures.assign_components(self.features, labels)
            label_count *= mixtures.component_count
        confident_labels = labels.where(select_confident_voxels(self.confidence, labels, threshold), -1)
        return CropStatistics(
            self.position,
            compute_class_statistics(self.features, confident_labels, label_count),
            torch.bincount(labels, minlength=label_count).numpy(),
            torch.bincount(labels, self.confidence, minlength=label_count).numpy(),
        )


def select_confident_voxels(
    confidence: Tensor, labels: Tensor, threshold: float = DEFAULT_CONFIDENCE_THRESHOLD
) -> Tensor:
    """Return a mask of the voxels whose `confidence` exceeds `threshold`.

    A class with fewer than 32 such voxels contributes its 32 most confident ones. All shapes are (voxel_count,).
    """
    is_selected = confidence > threshold
    min_counts = torch.bincount(labels).clamp(max=_MIN_VOXELS_PER_CLASS)
    selected_counts = torch.bincount(labels, is_selected.float())
    for class_index in torch.nonzero(selected_counts < min_counts).flatten().tolist():
        most_confident = confidence.where(labels == class_index, -1).topk(int(min_counts[class_index]))
        is_selected[most_confident.indices] = True
    return is_selected


def select_slice_sample(target_map: np.ndarray) -> range:
    """Return evenly spaced slice indices, as few as include 8 slices of each class, or all of a thinner class."""
    is_present = np.array([np.bincount(labels.ravel(), minlength=IGNORED_CLASS + 1) > 0 for labels in target_map])
    is_present = is_present[:, is_present.any(axis=0)]
    min_counts = is_present.sum(axis=0).clip(max=_MIN_SLICES_PER_CLASS)
    strides = range(max(1, len(target_map) // _MIN_SLICES_PER_CLASS), 0, -1)
    stride = next(stride for stride in strides if (is_present[::stride].sum(axis=0) >= min_counts).all())
    return range(0, len(target_map), stride)


@torch.no_grad()
def extract_crop_features(
    network: Segmenter,
    case: PreprocessedCase,
    device_context: DeviceContext,
    overlap: float = 0.0,
    *,
    skip_slices: bool = False,
) -> Iterator[CropFeatures]:
    """Yield the features of each crop that has annotated voxels. `network` must be fused for inference.

    With `skip_slices`, a 2D network runs only on `select_slice_sample`.
    """
    target_map = case.load_targets()
    tiling = Tiling.for_network(target_map.shape, network, overlap)
    foreground_box = compute_foreground_bounding_box(case.load_label_map())
    slices = select_slice_sample(target_map) if skip_slices and network.plan.dimension_count == 2 else None
    batches = iterate_window_batches(case.load_image(), case.spacing[0], tiling, network.plan, device_context, slices)
    for boxes, images in batches:
        with device_context.autocast():
            latent_maps = network.latent(images)
            logit_maps = network.classifier(latent_maps)
        batch_features = _subsample_voxels(latent_maps, boxes, tiling)
        batch_logits = _subsample_voxels(logit_maps, boxes, tiling)
        for box, features, logits in zip(boxes, batch_features, batch_logits, strict=True):
            image_slices, _ = tiling.clip_window(box)
            labels = torch.from_numpy(target_map[image_slices][_SUBSAMPLING_SLICES].flatten()).long()
            is_annotated = labels != IGNORED_CLASS
            if not is_annotated.any():
                continue
            if not is_annotated.all():
                features = features[is_annotated]
                logits = logits[is_annotated]
                labels = labels[is_annotated]
            probabilities = logits.T.float().contiguous().softmax(0)
            confidence = probabilities.gather(0, labels[None])[0]
            center = np.array([(axis_slice.start + axis_slice.stop - 1) / 2 for axis_slice in box])
            yield CropFeatures(compute_relative_position(center, foreground_box), features, labels, confidence)


def _subsample_voxels(feature_maps: Tensor, boxes: Sequence[tuple[slice, ...]], tiling: Tiling) -> Tensor:
    """Remove padding and subsample a batch of feature maps, giving (crop_count, voxel_count, channel_count)."""
    _, window_slices = tiling.clip_window(boxes[0])  # Every box has the same padding.
    windows = feature_maps.view(len(boxes), -1, *tiling.window)[:, :, *window_slices]
    return flatten_feature_map(windows[:, :, *_SUBSAMPLING_SLICES]).cpu()
