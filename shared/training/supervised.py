"""Supervised training on manual labels or pseudo-labels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor
from torch.optim import Adam, Optimizer

from shared.augmentation.intensity import IntensityAugmentationConfig
from shared.config.plan import Plan
from shared.networks.batch_norm import update_running_statistics
from shared.networks.segmenter import Segmenter
from shared.preprocessing.auxiliary_grid import resample_case
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.progress import track_progress
from shared.storage.digests import compute_cache_key, digest_schema
from shared.storage.keys import stored_as
from shared.training.loop import RunContext, StagedLoss, optimise
from shared.training.losses import compute_dice_cross_entropy_loss
from shared.training.optimizers import create_optimizers
from shared.training.patch_sampler import PatchSampler, SpatialAugmentationConfig
from shared.training.stages import Stage

_MIN_CALIBRATION_BATCHES = 12
_MAX_CALIBRATION_BATCHES = 60


@digest_schema("Recipe", "appearance pose rate decay on_structures dice_weight plain_adam for_lesions")
@dataclass(frozen=True)
class TrainingConfig:
    """The augmentation, loss and optimizer settings of supervised training."""

    intensity_augmentation: IntensityAugmentationConfig = field(metadata=stored_as("appearance"))
    spatial_augmentation: SpatialAugmentationConfig = field(
        default=SpatialAugmentationConfig(), metadata=stored_as("pose")
    )
    learning_rate: float = field(default=4e-3, metadata=stored_as("rate"))
    weight_decay: float = field(default=0.05, metadata=stored_as("decay"))
    foreground_probability: float = field(default=0.6, metadata=stored_as("on_structures"))
    dice_weight: float = 1.0
    use_plain_adam: bool = field(default=False, metadata=stored_as("plain_adam"))
    """Use the papers' optimizer: Adam for all parameters, at a constant learning rate."""
    lesion_intensity_augmentation: IntensityAugmentationConfig | None = field(
        default=None, metadata=stored_as("for_lesions")
    )
    """If a class has a variable location, replaces `intensity_augmentation` and enables copy-paste of that class."""

    def get_intensity_augmentation(self, variable_location_classes: tuple[int, ...]) -> IntensityAugmentationConfig:
        """Return the intensity augmentation for a cohort that has `variable_location_classes`."""
        if self.lesion_intensity_augmentation and variable_location_classes:
            return self.lesion_intensity_augmentation
        return self.intensity_augmentation


def compute_step_count(
    cases: Sequence[PreprocessedCase], plan: Plan, *, epoch_count: float, min_steps: int, max_steps: int
) -> int:
    """Return the number of steps that samples each voxel `epoch_count` times on average, within the limits."""
    dataset_voxel_count = sum(math.prod(case.shape) for case in cases)
    batch_voxel_count = plan.batch_size * math.prod(plan.patch_size)
    return min(max_steps, max(min_steps, round(epoch_count * dataset_voxel_count / batch_voxel_count)))


class Trainer:
    """Trains one network in place. The optimizers keep their state between calls of `train`."""

    def __init__(
        self,
        network: Segmenter,
        cases: Sequence[PreprocessedCase],
        config: TrainingConfig,
        variable_location_classes: tuple[int, ...],
        run: RunContext,
    ) -> None:
        self.network = network
        self.config = config
        self.run = run
        self.sampler = PatchSampler(
            cases,
            network.plan,
            run.device_context,
            spatial_augmentation=config.spatial_augmentation,
            intensity_augmentation=config.get_intensity_augmentation(variable_location_classes),
            foreground_probability=config.foreground_probability,
            copy_paste_classes=variable_location_classes if config.lesion_intensity_augmentation else (),
        )
        self._optimizers = self._create_optimizers()

    def train(
        self,
        step_count: int,
        stage: Stage | str,
        *,
        step_range: range | None = None,
        penalty: Callable[[], Tensor] | None = None,
    ) -> None:
        """Minimize the Dice and cross-entropy loss plus `penalty()`. `optimise` describes the other arguments."""

        def compute_loss(images: Tensor, label_maps: Tensor) -> Tensor:
            images, label_maps = self.sampler.augment_patches(images, label_maps)
            with self.run.device_context.autocast():
                logits = self.network(images)
            loss = compute_dice_cross_entropy_loss(logits, label_maps, self.config.dice_weight)
            return loss + penalty() if penalty else loss

        optimise(
            self.network,
            self._optimizers,
            StagedLoss(self.sampler.extract_patches, compute_loss),
            steps=step_count,
            stage=stage,
            run=self.run,
            constant_learning_rate=self.config.use_plain_adam,
            step_range=step_range,
        )

    def calibrate_batch_norm(self, step_count: int, stage: Stage | str) -> None:
        """Re-estimate the batch-norm statistics with equal weight on each case, after `step_count` training steps.

        The running averages from training are biased toward the cases of the last batches.
        """
        rng = self.run.create_rng(Stage.from_value(stage).key, step_count)
        batch_size = self.network.plan.batch_size
        case_count = len(self.sampler.cases)
        patches_per_case = math.ceil(min(step_count, _MAX_CALIBRATION_BATCHES) * batch_size / case_count)
        case_order = rng.permutation(patches_per_case * case_count) % case_count
        batch_case_indices = np.array_split(case_order, len(case_order) // batch_size)
        batches = (
            self.sampler.sample_from_cases(case_indices.tolist(), rng).images
            for case_indices in track_progress(batch_case_indices, "Calibrating", self.run.progress)
        )
        update_running_statistics(self.network, batches, self.run.device_context, momentum=None)

    def _create_optimizers(self) -> list[Optimizer]:
        config = self.config
        if config.use_plain_adam:
            return [Adam(self.network.parameters(), config.learning_rate, weight_decay=config.weight_decay, fused=True)]
        return create_optimizers(
            self.network, self.run.device_context, learning_rate=config.learning_rate, weight_decay=config.weight_decay
        )


def fit_network(
    network: Segmenter,
    cases: Sequence[PreprocessedCase],
    config: TrainingConfig,
    *,
    variable_location_classes: tuple[int, ...] = (),
    step_count: int,
    stage: Stage | str,
    run: RunContext,
    primary_plan: Plan | None = None,
) -> None:
    """Train `network` in place, and then re-estimate its batch-norm statistics with equal weight on each case.

    `cases` are on the grid of `primary_plan`, which by default is the network's own plan.
    """
    if primary_plan and primary_plan.preprocessing != network.plan.preprocessing:
        directory = run.get_path(f"grid {compute_cache_key(network.plan.preprocessing)}")
        cases = [resample_case(case, network.plan, primary_plan, directory) for case in cases]
    trainer = Trainer(network, cases, config, variable_location_classes, run)
    trainer.train(step_count, stage)
    # A forward pass costs a third of a step, so a short stage gets few batches.
    trainer.calibrate_batch_norm(min(step_count, max(_MIN_CALIBRATION_BATCHES, step_count // 8)), stage)
