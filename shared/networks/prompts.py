"""DDFP's data-dependent frequency prompt (its equations 2 to 5), and the baseline prompts of its ablation."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from shared.networks.layers import CONVOLUTION, ConvNormReLU
from shared.networks.matmul import multiply_matrices


class FrequencyPrompt(nn.Module):
    """Changes a patch's style by scaling its amplitude spectrum. It is initialized to the identity.

    It uses the half spectrum, which fully describes a real image, and processes each channel independently.
    With α = 1 it is the domain-dependent prompt. Its options are buffers, so they are stored with the weights.
    """

    alpha: Tensor
    sees_phase: Tensor
    exponential: Tensor

    def __init__(
        self, patch_size: tuple[int, ...], *, alpha: float = 0.2, sees_phase: bool = True, exponential: bool = True
    ) -> None:
        super().__init__()
        dimension_count = len(patch_size)

        def create_pointwise_layers(*widths: int) -> list[nn.Module]:
            return [ConvNormReLU(dimension_count, *pair, kernel_size=1) for pair in pairwise(widths)]

        for name, value in (("alpha", alpha), ("sees_phase", sees_phase), ("exponential", exponential)):
            self.register_buffer(name, torch.tensor(value))
        self.domain = nn.Parameter(torch.zeros(1, 1, *patch_size[:-1], patch_size[-1] // 2 + 1))
        self.amplitude_branch = nn.Sequential(*create_pointwise_layers(1, 3, 1))
        self.phase_branch = nn.Sequential(*create_pointwise_layers(1, 3, 1))
        # The paper outputs three channels and uses the last. Only that one is computed, as a log-gain initialized to 0.
        output_layer = CONVOLUTION[dimension_count](4, 1, 1)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.fusion = nn.Sequential(*create_pointwise_layers(3, 4, 4), output_layer)

    def forward(self, images: Tensor) -> Tensor:
        """Apply equation 5 to (batch, channels, *patch_size), keeping the shape, dtype and memory format."""
        spatial_axes = tuple(range(2, images.ndim))
        with torch.autocast(images.device.type, enabled=False):
            spectrum = torch.fft.rfftn(images.float().flatten(0, 1)[:, None], dim=spatial_axes)
            prompted = torch.fft.irfftn(spectrum * self.compute_gain(spectrum), images.shape[2:], dim=spatial_axes)
        return torch.empty_like(images).copy_(prompted.reshape(images.shape))

    def compute_gain(self, spectrum: Tensor) -> Tensor:
        """Return the gain of equations 2 to 4: α·exp(P) + (1 − α)·G(amplitude, phase, exp P)."""
        domain_gain = self.domain.exp().where(self.exponential, self.domain).expand(spectrum.shape)
        # Amplitudes span six orders of magnitude, so the branch receives their logarithm.
        amplitude_features = _apply_pointwise_layers(self.amplitude_branch, spectrum.abs().log1p())
        phase_features = _apply_pointwise_layers(self.phase_branch, spectrum.angle() * self.sees_phase)
        fusion_input = torch.cat([amplitude_features, phase_features, domain_gain], dim=1)
        data_gain = _apply_pointwise_layers(self.fusion, fusion_input).exp()
        return self.alpha * domain_gain + (1 - self.alpha) * data_gain


def _apply_pointwise_layers(layers: nn.Sequential, features: Tensor) -> Tensor:
    """Apply `layers` as matrix products, because channels-last convolution kernels are slow with so few channels."""
    for layer in layers:
        convolution = cast(nn.Conv2d | nn.Conv3d, layer.conv if isinstance(layer, ConvNormReLU) else layer)
        matrices = convolution.weight.flatten(1).expand(len(features), -1, -1)
        features = multiply_matrices(matrices, features.flatten(2)).unflatten(2, features.shape[2:])
        if convolution.bias is not None:
            features = features + convolution.bias.view(-1, *[1] * (features.ndim - 2))
        if isinstance(layer, ConvNormReLU):
            features = layer.norm(features).relu_()
    return features


class SpatialPrompt(nn.Module):
    """One learned image that is added to every patch."""

    def __init__(self, patch_size: tuple[int, ...]) -> None:
        super().__init__()
        self.domain = nn.Parameter(torch.zeros(1, 1, *patch_size))

    def forward(self, images: Tensor) -> Tensor:
        """Add the prompt to each channel of (batch, channels, *patch_size)."""
        return images + self.domain
