"""Training presets: the default, and each paper's network, preprocessing, augmentation and optimizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shared.augmentation.intensity import (
    DOMAIN_RANDOMIZATION,
    LESION_DOMAIN_RANDOMIZATION,
    NO_INTENSITY_AUGMENTATION,
    IntensityAugmentationConfig,
)
from shared.config.network import PAPER_NETWORK_CONFIGS, SFUDA_CROP
from shared.config.plan import Plan, Size
from shared.errors import InputError
from shared.io.scan import Geometry
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.device import DeviceContext
from shared.training.patch_sampler import SpatialAugmentationConfig
from shared.training.supervised import TrainingConfig, compute_step_count
from source_site.perturbation import round_to_two_significant_digits
from source_site.training.planning import compute_median_spacing_and_extent, derive_plan

_MIN_STEPS = 800
_MAX_STEPS = {("small", 2): 8000, ("small", 3): 4000, ("large", 2): 20000, ("large", 3): 20000}
# Longer training fits a small cohort more closely, and transfers no better to another scanner.
_SMALL_COHORT_STEPS = 3000
_STEPS_PER_CASE = 100
_DDFP_SLICE_SIDE = 256
_CPU_BATCH_SIZE = 2  # The papers' batch sizes need a GPU.
_MIN_SLICE_SPACING_MM = 1e-3  # No scan has thinner slices, so the slice axis is never resampled.


@dataclass(frozen=True)
class Preset:
    """A named combination of a plan, a training configuration and a training length."""

    training_config: TrainingConfig
    dimension_count: int | None = None
    """2 or 3, if the network supports only one of them."""
    adjust_plan: Callable[[Plan, np.ndarray], Plan] = lambda plan, extent_mm: plan
    """Receives the default U-Net's plan and the median scan's extent in mm."""
    epoch_count: float = 100
    max_steps: int | None = None
    """By default, a limit that depends on the plan's size, the device and the number of cases."""
    has_auxiliary_networks: bool = False
    gpu_size: Size = "large"
    """The default size on a GPU."""

    def create_plan(
        self,
        geometries: Sequence[Geometry],
        channels: tuple[str, ...],
        labels: dict[int, str],
        *,
        size: Size,
        dimension_count: int | None,
        body_size_mm: float,
    ) -> Plan:
        """Return the preset's plan for a cohort. `derive_plan` describes the arguments."""
        if self.dimension_count and dimension_count not in (None, self.dimension_count):
            raise InputError(
                f"dimensions is {dimension_count}, but the preset has a {self.dimension_count}D network. "
                "Leave out --dimensions."
            )
        dimensions = self.dimension_count or dimension_count
        plan = derive_plan(
            geometries, channels, labels, size=size, dimension_count=dimensions, body_size_mm=body_size_mm
        )
        _, extent_mm = compute_median_spacing_and_extent(geometries, plan.preprocessing.axis_directions)
        return self.adjust_plan(plan, extent_mm)

    def compute_step_count(self, cases: Sequence[PreprocessedCase], plan: Plan, device_context: DeviceContext) -> int:
        """Return the default number of training steps for `cases`."""
        device_limit = device_context.scale_step_limit(_MAX_STEPS[plan.size, plan.dimension_count])
        cohort_limit = max(_SMALL_COHORT_STEPS, _STEPS_PER_CASE * len(cases))
        max_steps = self.max_steps or min(device_limit, cohort_limit)
        return compute_step_count(cases, plan, epoch_count=self.epoch_count, min_steps=_MIN_STEPS, max_steps=max_steps)


def _adjust_plan_for_ddfp(kind: str, plan: Plan, extent_mm: np.ndarray) -> Plan:
    row_spacing, column_spacing = (round_to_two_significant_digits(side / _DDFP_SLICE_SIDE) for side in extent_mm[1:])
    slice_shape = (_DDFP_SLICE_SIDE, _DDFP_SLICE_SIDE)
    preprocessing = replace(
        plan.preprocessing,
        spacing=(_MIN_SLICE_SPACING_MM, row_spacing, column_spacing),
        intensity_normalization="window",
        slice_shape=slice_shape,
    )
    return replace(
        plan,
        preprocessing=preprocessing,
        patch_size=slice_shape,
        batch_size=16 if plan.size == "large" else _CPU_BATCH_SIZE,
        neighbor_slice_count=0,
        neighbor_gap_mm=0.0,
        network=PAPER_NETWORK_CONFIGS[kind],
    )


def _adjust_plan_for_sfuda(plan: Plan, extent_mm: np.ndarray) -> Plan:
    return replace(
        plan,
        preprocessing=replace(plan.preprocessing, intensity_normalization="standard-score"),
        patch_size=SFUDA_CROP,
        batch_size=72 if plan.size == "large" else _CPU_BATCH_SIZE,
        network=PAPER_NETWORK_CONFIGS["deeplab-vgg16"],
    )


# DDFP drops slices without labels. 3D-SFUDA crops to the labels, and also mirrors, which segbridge never does.
_DDFP_TRAINING_CONFIG = TrainingConfig(
    IntensityAugmentationConfig(gamma_probability=0.25, jitter_probability=0.25, noise_probability=0.25),
    SpatialAugmentationConfig(max_rotation_degrees=15.0, max_zoom_factor=1.1, elastic_magnitude=0.005),
    learning_rate=1e-3,
    weight_decay=5e-4,
    foreground_probability=1.0,
    use_plain_adam=True,
)
_SFUDA_TRAINING_CONFIG = TrainingConfig(
    IntensityAugmentationConfig(jitter_probability=0.5),
    learning_rate=1e-4,
    weight_decay=1e-6,
    foreground_probability=1.0,
    use_plain_adam=True,
    dice_weight=0.0,
)

PRESETS = {
    "default": Preset(
        TrainingConfig(DOMAIN_RANDOMIZATION, lesion_intensity_augmentation=LESION_DOMAIN_RANDOMIZATION),
        has_auxiliary_networks=True,
        gpu_size="small",
    ),
    "plain": Preset(TrainingConfig(NO_INTENSITY_AUGMENTATION), gpu_size="small"),
    "ddfp-unet": Preset(
        _DDFP_TRAINING_CONFIG, 2, partial(_adjust_plan_for_ddfp, "classic-unet"), epoch_count=150, max_steps=70_000
    ),
    "ddfp-deeplab": Preset(
        _DDFP_TRAINING_CONFIG, 2, partial(_adjust_plan_for_ddfp, "deeplab-resnet50"), epoch_count=150, max_steps=70_000
    ),
    "sfuda-3d": Preset(_SFUDA_TRAINING_CONFIG, 3, _adjust_plan_for_sfuda, epoch_count=10_000, max_steps=70_000),
}
