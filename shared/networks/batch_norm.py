"""Measurement and re-estimation of batch-norm statistics."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from shared.runtime.device import DeviceContext


def norm_layers(network: nn.Module) -> list[_BatchNorm]:
    """Return the batch-norm layers of `network`, in the order of `network.modules()`."""
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]


def compute_mean_and_variance(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the differentiable float32 mean and biased variance of each channel of (batch, channels, *spatial)."""
    return _MeanAndVariance.apply(features)


class _MeanAndVariance(torch.autograd.Function):
    """Uses one batch-norm kernel in each direction. Composed autograd operations would make several float32 copies."""

    @staticmethod
    def forward(context: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        # These running statistics are discarded. They only set the dtype of the result.
        running_statistics = torch.zeros(2, features.shape[1], device=features.device)
        mean, variance = torch.batch_norm_update_stats(features, running_statistics[0], running_statistics[1], 0.0)
        context.save_for_backward(features, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> Tensor:
        features, mean = context.saved_tensors
        mean_gradient, variance_gradient = output_gradients
        values_per_channel = features.numel() // len(mean)
        offset = mean_gradient / values_per_channel
        slope = variance_gradient * (2 / values_per_channel)
        # (features − mean) · slope + offset. Broadcasting over a few channels would not vectorize.
        return functional.batch_norm(features, mean, torch.ones_like(mean), slope, offset, eps=1e-12)


@torch.no_grad()
def update_running_statistics(
    network: nn.Module, batches: Iterable[Tensor], device_context: DeviceContext, *, momentum: float | None
) -> None:
    """Update the running statistics with forward passes over `batches`, and leave `network` in evaluation mode.

    If `momentum` is None, the statistics are reset and become the unweighted mean over the batches.
    """
    layers = norm_layers(network)
    original_momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.momentum = momentum
        if momentum is None:
            layer.reset_running_stats()
    network.train()
    for images in batches:
        with device_context.autocast():
            network(images)
    network.eval()
    for layer, original_momentum in zip(layers, original_momenta, strict=True):
        layer.momentum = original_momentum
