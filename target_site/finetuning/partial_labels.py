"""Training on labels that cover only some structures, with the marginal loss.

Outside the covered structures, a voxel is background or any other structure. A label map stores such a set of
classes as one value above the plan's class indices.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shared.preprocessing.preprocessed_case import IGNORED_CLASS, PreprocessedCase, save_array
from shared.training.loop import StagedLoss, optimise
from shared.training.losses import compute_log_probabilities
from shared.training.optimizers import create_optimizers
from shared.training.stages import Stage
from shared.training.supervised import Trainer


class ClassSets:
    """The classes that each value of a label map allows.

    Attributes:
        allowed_classes: Boolean (256, class_count). A class index allows itself, and IGNORED_CLASS allows all.
    """

    def __init__(self, class_count: int) -> None:
        self.allowed_classes = np.ones((IGNORED_CLASS + 1, class_count), bool)
        self.allowed_classes[:class_count] = np.eye(class_count)
        self._values: dict[tuple[int, ...], int] = {}

    @property
    def is_trivial(self) -> bool:
        """Whether no case with partial labels has been encoded."""
        return not self._values

    def encode_case(self, case: PreprocessedCase, covered_classes: tuple[int, ...], path: Path) -> PreprocessedCase:
        """Return `case` with its background replaced by the set of all classes but `covered_classes`."""
        class_count = self.allowed_classes.shape[1]
        if len(covered_classes) == class_count - 1:
            return case
        value = self._values.setdefault(covered_classes, min(class_count + len(self._values), IGNORED_CLASS))
        if value != IGNORED_CLASS:  # Otherwise no value is left, and those voxels are ignored.
            self.allowed_classes[value, list(covered_classes)] = False
        targets = case.load_targets()
        return replace(case, label_file=save_array(path, np.where(targets == 0, np.uint8(value), targets)))


def compute_marginal_loss(logits: Tensor, label_maps: Tensor, allowed_classes: Tensor) -> Tensor:
    """Return the cross-entropy of each voxel's set of classes, plus the soft Dice loss where a class is decided.

    It equals `compute_dice_cross_entropy_loss` if every voxel has one class or is ignored.
    Shapes: (batch, classes, *spatial), (batch, *spatial), (256, classes) -> scalar.
    """
    log_probabilities = compute_log_probabilities(logits)
    is_allowed = allowed_classes[label_maps.flatten(1)].movedim(-1, 1)
    allowed_counts = is_allowed.sum(1, keepdim=True)
    annotated_count = (allowed_counts < logits.shape[1]).sum().clamp(min=1)
    cross_entropy = -log_probabilities.masked_fill(~is_allowed, -torch.inf).logsumexp(1).sum() / annotated_count
    is_target = is_allowed & (allowed_counts == 1)
    probabilities = log_probabilities.exp() * (is_target | ~is_allowed)
    intersection = (probabilities * is_target).sum((0, 2))
    dice_by_class = (2 * intersection + 1) / (probabilities.sum((0, 2)) + is_target.sum((0, 2)) + 1)
    return cross_entropy + 1 - dice_by_class[1:].mean()


def train_with_class_sets(trainer: Trainer, class_sets: ClassSets, step_count: int, stage: Stage) -> None:
    """Run `Trainer.train`, with the marginal loss if any case has partial labels."""
    if class_sets.is_trivial:
        trainer.train(step_count, stage)
        return
    device_context = trainer.run.device_context
    allowed_classes = torch.from_numpy(class_sets.allowed_classes).to(device_context.device)

    def compute_loss(images: Tensor, label_maps: Tensor) -> Tensor:
        images, label_maps = trainer.sampler.augment_patches(images, label_maps)
        with device_context.autocast():
            logits = trainer.network(images)
        return compute_marginal_loss(logits, label_maps, allowed_classes)

    config = trainer.config
    optimizers = create_optimizers(
        trainer.network, device_context, learning_rate=config.learning_rate, weight_decay=config.weight_decay
    )
    loss = StagedLoss(trainer.sampler.extract_patches, compute_loss)
    optimise(trainer.network, optimizers, loss, steps=step_count, stage=stage, run=trainer.run)
