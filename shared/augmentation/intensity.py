"""Intensity augmentation for domain randomization, which simulates other scanners and sequences.

Each transform takes and returns (patches, slices, rows, columns) with values from about 0 to 1, and samples separate
parameters for each patch from torch's generator. On a GPU no shape depends on a random value and no value is copied
to the host, so a CUDA graph can capture the transforms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from shared.preprocessing.preprocessed_case import IGNORED_CLASS
from shared.storage.digests import digest_schema
from shared.storage.keys import stored_as

AIR_INTENSITY = 0.03
_MAX_CURVE_KNOTS = 7
_CURVE_TABLE_SIZE = 1024
_MAX_CLASSES = 256


@digest_schema(
    "Appearance", "flipped_tissue curve network per_label texture gamma jitter bias_field blur noise thick_slices"
)
@dataclass(frozen=True)
class IntensityAugmentationConfig:
    """The probability of each transform."""

    tissue_inversion_probability: float = field(default=0.0, metadata=stored_as("flipped_tissue"))
    intensity_curve_probability: float = field(default=0.0, metadata=stored_as("curve"))
    gin_probability: float = field(default=0.0, metadata=stored_as("network"))
    label_shift_probability: float = field(default=0.0, metadata=stored_as("per_label"))
    texture_probability: float = field(default=0.0, metadata=stored_as("texture"))
    gamma_probability: float = field(default=0.0, metadata=stored_as("gamma"))
    jitter_probability: float = field(default=0.0, metadata=stored_as("jitter"))
    bias_field_probability: float = field(default=0.0, metadata=stored_as("bias_field"))
    blur_probability: float = field(default=0.0, metadata=stored_as("blur"))
    noise_probability: float = field(default=0.0, metadata=stored_as("noise"))
    thick_slice_probability: float = field(default=0.0, metadata=stored_as("thick_slices"))

    def sample_slice_thickness(self, spacing: tuple[float, ...], rng: Generator) -> float:
        """Return the number of slices to average, which simulates an acquisition with thicker slices."""
        if rng.random() >= self.thick_slice_probability:
            return 1.0
        return max(1.0, rng.uniform(1, 5) * spacing[1] / spacing[0])


NO_INTENSITY_AUGMENTATION = IntensityAugmentationConfig()
DOMAIN_RANDOMIZATION = IntensityAugmentationConfig(
    intensity_curve_probability=0.5,
    gin_probability=0.4,
    label_shift_probability=0.6,
    texture_probability=0.6,
    gamma_probability=0.6,
    bias_field_probability=0.6,
    blur_probability=0.25,
    noise_probability=0.4,
    thick_slice_probability=0.4,
)
# An organ is identified by shape and position at any intensity. A lesion has only its contrast, which must be kept.
LESION_DOMAIN_RANDOMIZATION = replace(
    DOMAIN_RANDOMIZATION,
    tissue_inversion_probability=0.7,
    intensity_curve_probability=0.15,
    gin_probability=0.15,
    label_shift_probability=0.2,
)


def augment_intensity(images: Tensor, label_maps: Tensor, config: IntensityAugmentationConfig) -> Tensor:
    """Apply each transform with its probability in `config`, and clamp the result to [0, 1]."""
    body_mask = (images / AIR_INTENSITY).clamp(max=1)
    images = apply_with_probability(config.tissue_inversion_probability, invert_extreme_tissue, images, label_maps)
    images = apply_with_probability(config.label_shift_probability, shift_label_intensities, images, label_maps)
    images = apply_with_probability(config.texture_probability, add_texture, images, body_mask)
    images = apply_with_probability(config.intensity_curve_probability, apply_random_curve, images)
    images = apply_with_probability(config.gin_probability, apply_gin_augmentation, images)
    if config.intensity_curve_probability or config.gin_probability:  # Air is dark in nearly every modality.
        images = apply_with_probability(0.7, torch.mul, images, body_mask)
    images = apply_with_probability(config.bias_field_probability, add_bias_field, images)
    images = apply_with_probability(config.gamma_probability, apply_random_gamma, images)
    images = apply_with_probability(config.jitter_probability, _apply_random_jitter, images)
    images = apply_with_probability(config.blur_probability, _apply_random_blur, images)
    images = apply_with_probability(config.noise_probability, _add_gaussian_noise, images)
    return images.clamp(0, 1)


def apply_with_probability(
    probability: float, transform: Callable[..., Tensor], images: Tensor, *patch_arguments: Tensor
) -> Tensor:
    """Apply `transform(images, *patch_arguments)` to each patch with `probability`.

    A GPU transforms all patches and then selects among the results, which avoids synchronizing with the host.
    """
    if not probability:
        return images
    is_selected = sample_uniform(images, 0, 1) < probability
    if images.is_cuda:
        return transform(images, *patch_arguments).where(is_selected, images)
    indices = is_selected.flatten().nonzero()[:, 0]
    if not len(indices):
        return images
    selected_arguments = [tensor.index_select(0, indices) for tensor in (images, *patch_arguments)]
    return images.index_copy(0, indices, transform(*selected_arguments))


def invert_extreme_tissue(images: Tensor, label_maps: Tensor) -> Tensor:
    """Make the darkest unlabeled tissue the brightest, or the reverse, as MR sequences do with fluid and fat."""
    # The weights decay near air and near labels, so that no edge artifact reveals the boundary of either.
    is_unlabeled_tissue = (images > AIR_INTENSITY / 3) & (label_maps == 0)
    tissue_weights = apply_gaussian_blur(is_unlabeled_tissue.to(images), 1.2).square().square().square()
    weight_sum = _sum_by_patch(tissue_weights).clamp(min=1)
    mean = _sum_by_patch(images * tissue_weights) / weight_sum
    variance = _sum_by_patch((images - mean).square() * tissue_weights) / weight_sum
    standard_deviation = variance.sqrt().clamp(min=0.02)
    inverts_darkest = sample_uniform(images, 0, 1) < 0.5
    z_scores = (images - mean) / (-standard_deviation).where(inverts_darkest, standard_deviation)
    ramp_start = sample_uniform(images, 0, 1)
    ramp_width = sample_uniform(images, 1, 2.5)
    blend_weights = ((z_scores - ramp_start) / ramp_width).clamp(0, 1) * tissue_weights
    # A scan is normalized by its brightest tissue, so the other tissues become darker or brighter accordingly.
    gain = sample_uniform(images, 0.5, 1.0).where(inverts_darkest, sample_uniform(images, 1.0, 1.4))
    inverted_intensity = sample_uniform(images, 0.9, 1.2).where(inverts_darkest, sample_uniform(images, 0.0, 0.2))
    blend_weights = apply_gaussian_blur(blend_weights, sample_uniform(images, 0.3, 0.8))
    return torch.lerp(images * gain, inverted_intensity, blend_weights)


def apply_random_curve(images: Tensor) -> Tensor:
    """Apply a random piecewise-linear intensity mapping, which can reverse the contrast between tissues."""
    segment_counts = torch.randint(1, _MAX_CURVE_KNOTS, (len(images), 1), device=images.device)
    positions = torch.linspace(0, 1, _CURVE_TABLE_SIZE, device=images.device) * segment_counts
    knot_values = torch.rand(len(images), _MAX_CURVE_KNOTS + 1, device=images.device)
    knot_indices = positions.long()
    tables = torch.lerp(knot_values.gather(1, knot_indices), knot_values.gather(1, knot_indices + 1), positions.frac())
    table_indices = (images.clamp(0, 1) * (_CURVE_TABLE_SIZE - 1)).long()
    return _apply_lookup_tables(_normalize_min_max(tables, min_range=1e-6), table_indices)


def apply_gin_augmentation(images: Tensor) -> Tensor:
    """Blend with the output of a shallow network with random weights (GIN), which also changes texture."""
    patch_count = len(images)
    device = images.device
    features = ((images - 0.5) * 4).transpose(0, 1)  # Each patch is one group of a grouped convolution.
    center_mask = functional.pad(torch.ones(1, 1, device=device), (1, 1, 1, 1))
    for input_width, output_width in ((1, 2), (2, 2), (2, 1)):
        kernel_scales = center_mask.where(sample_uniform(images, 0, 1) < 0.5, 1 / 3)  # A 1×1 or a 3×3 kernel.
        kernels = torch.randn(patch_count, output_width * input_width, 3, 3, device=device) * kernel_scales
        bias = torch.randn(patch_count * output_width, device=device)
        padded = functional.pad(features, (1, 1, 1, 1), "replicate")
        features = functional.conv2d(padded, kernels.view(-1, input_width, 3, 3), bias, groups=patch_count)
        if output_width > 1:
            features = functional.leaky_relu_(features, 0.1)
    outputs = _normalize_min_max(features.transpose(0, 1))
    return _normalize_min_max(torch.lerp(images, outputs, sample_uniform(images, 0, 1)))


def shift_label_intensities(images: Tensor, label_maps: Tensor) -> Tensor:
    """Give each structure, with probability 0.6, a random mean intensity and contrast, with blurred edges."""
    label_maps = label_maps.long()
    sampled_labels = label_maps[..., ::3, ::3].flatten(1)
    sampled_intensities = images[..., ::3, ::3].flatten(1)
    zeros = images.new_zeros(len(images), _MAX_CLASSES)
    counts = zeros.scatter_add(1, sampled_labels, torch.ones_like(sampled_intensities))
    means = zeros.scatter_add(1, sampled_labels, sampled_intensities) / counts.clamp(min=1)
    class_indices = torch.arange(_MAX_CLASSES, device=images.device)
    is_shifted = (torch.rand_like(means) < 0.6) & (class_indices > 0) & (class_indices != IGNORED_CLASS)
    gains = torch.rand_like(means) * 2 - 0.5
    offsets = torch.rand_like(means) - gains * means
    gain_changes = _apply_lookup_tables((gains - 1) * is_shifted, label_maps)
    difference = images * gain_changes + _apply_lookup_tables(offsets * is_shifted, label_maps)
    return images + _apply_random_blur(difference)


def add_texture(images: Tensor, body_mask: Tensor) -> Tensor:
    """Add sparse spots and smooth noise inside the body, so that organs are less uniform than in the source scans."""
    spots = (_generate_smooth_noise(images, 1.5, 5) - sample_uniform(images, 0.8, 1.6)).clamp_(0, 1)
    spots = spots * sample_uniform(images, -0.3, 0.7)
    noise = _generate_smooth_noise(images, 2, 16) * sample_uniform(images, 0, 0.08)
    return images + body_mask * (spots + noise)


def add_bias_field(images: Tensor) -> Tensor:
    """Multiply by a smooth random in-plane field, which simulates MR coil inhomogeneity."""
    log_field_knots = torch.randn(len(images), 1, 4, 4, device=images.device) * sample_uniform(images, 0, 0.4)
    images = images * functional.interpolate(log_field_knots, images.shape[2:], mode="bicubic").exp()
    return images / (images.amax((1, 2, 3), keepdim=True) / 1.15).clamp(min=1)  # Normalized scans rarely saturate.


def apply_random_gamma(images: Tensor) -> Tensor:
    """Apply a gamma from 0.5 to 2, and then a gain from 0.7 to 1.15."""
    gamma = sample_uniform(images, -1, 1).exp2()
    gain = sample_uniform(images, 0.7, 1.15)
    return (images.clamp(1e-4, 1).log() * gamma).exp() * gain


def apply_gaussian_blur(images: Tensor, sigma: Tensor | float) -> Tensor:
    """Blur each slice with a 5×5 Gaussian kernel. `sigma` is in pixels, and is a scalar or one value per patch."""
    kernel_offsets = torch.arange(-2, 3, device=images.device).view(5, 1, 1, 1, 1)
    kernel = (-0.5 * (kernel_offsets / sigma).square()).softmax(0)
    blurred = functional.pad(images, (2, 2, 2, 2), "replicate")
    for axis in (2, 3):
        padded = blurred
        blurred = padded.narrow(axis, 0, images.shape[axis]) * kernel[0]
        for shift in range(1, len(kernel)):
            blurred.addcmul_(padded.narrow(axis, shift, images.shape[axis]), kernel[shift])
    return blurred


def sample_uniform(patches: Tensor, low: float, high: float) -> Tensor:
    """Return one uniform random value per patch, with a shape that broadcasts against `patches`."""
    return torch.empty(len(patches), *[1] * (patches.ndim - 1), device=patches.device).uniform_(low, high)


def _apply_random_jitter(images: Tensor) -> Tensor:
    return images * sample_uniform(images, 0.8, 1.2) + sample_uniform(images, -0.2, 0.2)


def _apply_random_blur(images: Tensor) -> Tensor:
    return apply_gaussian_blur(images, sample_uniform(images, 0.4, 1.2))


def _add_gaussian_noise(images: Tensor) -> Tensor:
    return images + torch.randn_like(images) * sample_uniform(images, 0, 0.07)


def _generate_smooth_noise(images: Tensor, min_scale: float, max_scale: float) -> Tensor:
    """Return Gaussian noise in the shape of `images`, upsampled by a log-uniform factor between the two scales."""
    scales = sample_uniform(images, math.log(min_scale), math.log(max_scale)).exp()
    row_matrices, column_matrices = (
        _build_interpolation_matrices(side, int(side / min_scale) + 2, scales) for side in images.shape[2:]
    )
    noise = torch.randn(*images.shape[:2], row_matrices.shape[-1], column_matrices.shape[-1], device=images.device)
    return row_matrices @ noise @ column_matrices.mT


def _build_interpolation_matrices(output_size: int, input_size: int, scales: Tensor) -> Tensor:
    """Return for each patch the (output_size, input_size) matrix of linear upsampling by its scale."""
    positions = torch.arange(output_size, device=scales.device)[:, None] / scales
    return (1 - (positions - torch.arange(input_size, device=scales.device)).abs()).clamp(min=0)


def _apply_lookup_tables(tables: Tensor, indices: Tensor) -> Tensor:
    return tables.gather(1, indices.flatten(1)).view(indices.shape)


def _sum_by_patch(images: Tensor) -> Tensor:
    return images.sum((1, 2, 3), keepdim=True)


def _normalize_min_max(values: Tensor, min_range: float = 0.05) -> Tensor:
    axes = tuple(range(1, values.ndim))
    minimum = values.amin(axes, keepdim=True)
    maximum = values.amax(axes, keepdim=True)
    return (values - minimum) / (maximum - minimum).clamp(min=min_range)
