"""The configuration with which a target continues training, on pseudo-labels or on corrections."""

from dataclasses import replace

from shared.augmentation.intensity import IntensityAugmentationConfig
from shared.training.patch_sampler import SpatialAugmentationConfig
from shared.training.supervised import TrainingConfig

# No augmentation here depends on the label map, since that would write a model's errors into the image.
_INTENSITY_AUGMENTATION = IntensityAugmentationConfig(
    intensity_curve_probability=0.1,
    gin_probability=0.1,
    gamma_probability=0.8,
    bias_field_probability=0.7,
    blur_probability=0.25,
    noise_probability=0.4,
)
_LESION_AUGMENTATION = replace(_INTENSITY_AUGMENTATION, intensity_curve_probability=0.0, gin_probability=0.0)

TARGET_TRAINING_CONFIG = TrainingConfig(
    _INTENSITY_AUGMENTATION,
    SpatialAugmentationConfig(max_rotation_degrees=15.0, max_zoom_factor=1.2),
    learning_rate=1e-3,
    lesion_intensity_augmentation=_LESION_AUGMENTATION,
)
