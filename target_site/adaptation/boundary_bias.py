"""Removal of the systematic dilation or erosion that self-training adds to a structure.

No label-free signal shows on which side of a boundary the truth lies, so such a shift is as likely to harm as to help.
"""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from torch import Tensor

from shared.networks.segmenter import Segmenter
from shared.runtime.progress import track_progress
from shared.training.stages import Stage
from target_site.adaptation.task import Task

_STAGE = Stage(key="Matching boundaries", label="Matching boundaries")
_MAX_BOUNDARY_SHIFT_PIXELS = 2
"""About one voxel of an auxiliary network."""
_BATCH_COUNT = 24
_ITERATION_COUNT = 30
_MAX_OFFSET = 3.3
_STEP_SIZE_DECAY = 0.85


@torch.no_grad()
def remove_boundary_bias(network: Segmenter, reference_network: Segmenter, task: Task) -> None:
    """Offset the classifier's bias, so that on average the boundaries of `network` lie where the reference's do.

    Only shifts that `restore_boundaries` undoes count. Regions that `network` gained or lost do not.
    """
    device_context = task.run.device_context
    sampler = task.sampler()
    class_count = network.plan.class_count
    count_changes = np.zeros(class_count, int)
    uncertain_logits = []
    for index in track_progress(range(_BATCH_COUNT), _STAGE.label, task.run.progress):
        images = sampler.draw(task.run.create_rng(_STAGE.key, index), network.plan.batch_size).images
        with device_context.autocast():
            logits, reference_logits = (item.eval()(images).movedim(1, -1) for item in (network, reference_network))
        label_map, reference = (item.argmax(-1).flatten(0, -3).numpy(force=True) for item in (logits, reference_logits))
        count_changes += np.bincount(restore_boundaries(label_map, reference).ravel(), minlength=class_count)
        count_changes -= np.bincount(label_map.ravel(), minlength=class_count)
        best_logits, second_logits = logits.topk(2).values.unbind(-1)
        uncertain_logits.append(logits[best_logits - second_logits < 2 * _MAX_OFFSET].float())  # No other can change.
    offsets = fit_logit_offsets(torch.cat(uncertain_logits), torch.from_numpy(count_changes).to(device_context.device))
    network.classifier.get_parameter("bias").add_(offsets)


def restore_boundaries(label_map: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `label_map` with the labels of `reference` wherever they differ only by a small in-plane boundary shift.

    Thicker differences remain, and so do components that only one of the two has.
    """
    radius = _MAX_BOUNDARY_SHIFT_PIXELS
    differs = label_map != reference
    indices = np.nonzero(differs & ~ndimage.binary_opening(differs, np.ones((1, radius + 1, radius + 1))))

    def is_label_nearby(labels: np.ndarray, searched_map: np.ndarray) -> np.ndarray:
        padded = np.pad(searched_map, ((0, 0), (radius, radius), (radius, radius)), "edge")
        windows = sliding_window_view(padded, (2 * radius + 1, 2 * radius + 1), axis=(1, 2))[indices]
        return (windows == labels[:, None, None]).any(axis=(1, 2))

    is_shift = is_label_nearby(reference[indices], label_map) & is_label_nearby(label_map[indices], reference)
    result = label_map.copy()
    result[indices] = np.where(is_shift, reference[indices], label_map[indices])
    return result


def fit_logit_offsets(logits: Tensor, count_changes: Tensor) -> Tensor:
    """Return the offsets of `logits` (voxels, classes) that change the classes' voxel counts by about `count_changes`.

    The background's offset is 0.
    """

    def count_voxels(offsets: Tensor) -> Tensor:
        return (logits + offsets).argmax(1).bincount(minlength=len(offsets))

    offsets = logits.new_zeros(len(count_changes))
    expected_counts = count_voxels(offsets) + count_changes
    for iteration in range(_ITERATION_COUNT):
        step_size = _MAX_OFFSET * (1 - _STEP_SIZE_DECAY) * _STEP_SIZE_DECAY**iteration
        offsets[1:] += step_size * (expected_counts - count_voxels(offsets)).sign()[1:]
    return offsets
