"""Optimizers for a convolutional network."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from shared.networks.segmenter import Segmenter
from shared.runtime.device import DeviceContext

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024, as in torch.optim.Muon.
_NEWTON_SCHULZ_ITERATIONS = 5
_MIN_MUON_INPUT_CHANNELS = 8
_PRETRAINED_RATE_FACTOR = 1 / 80


class KernelMuon(Optimizer):
    """Muon for convolution kernels: orthogonalized momentum, which updates all directions of a layer equally.

    `torch.optim.Muon` accepts only matrices, and computes in bfloat16 even on a CPU that must emulate it.
    """

    def __init__(
        self, kernels: Iterable[Tensor], *, learning_rate: float, weight_decay: float, precision: torch.dtype
    ) -> None:
        super().__init__(kernels, {"lr": learning_rate, "weight_decay": weight_decay, "momentum": 0.9})
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the kernels that have a gradient. `closure` is ignored."""
        for group in self.param_groups:
            kernels_by_shape = defaultdict(list)
            for kernel in group["params"]:
                if kernel.grad is not None:
                    kernels_by_shape[kernel.shape].append(kernel)
            for kernels in kernels_by_shape.values():  # Kernels of equal shape are batched in each matrix product.
                self._update_kernels(kernels, group["lr"], group["weight_decay"], group["momentum"])

    def _update_kernels(
        self, kernels: list[Any], learning_rate: Tensor | float, weight_decay: float, momentum: float
    ) -> None:
        nesterov_gradients = []
        for kernel in kernels:
            state = self.state[kernel]
            if not state:
                state["momentum"] = torch.zeros_like(kernel)
            state["momentum"].lerp_(kernel.grad, 1 - momentum)
            nesterov_gradients.append(kernel.grad.lerp(state["momentum"], momentum).movedim(1, -1))
        directions = torch.stack(nesterov_gradients)
        orthogonalized = orthogonalize(directions.flatten(2).to(self.precision))
        # This scale matches the RMS of Adam's update, so that both optimizers use the same learning rate.
        scale = 0.2 * max(orthogonalized.shape[1:]) ** 0.5
        updates = orthogonalized.float().view(directions.shape) * (learning_rate * scale)
        weight_decay_factor = 1 - learning_rate * weight_decay
        for kernel, update in zip(kernels, updates, strict=True):
            kernel.mul_(weight_decay_factor).sub_(update.movedim(-1, 1))


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of (count, rows, columns) close to 1, by Newton-Schulz iteration."""
    linear_coefficient, cubic_coefficient, quintic_coefficient = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if matrices.is_cpu and matrices.dtype == torch.float32 and matrices.shape[2] >= 2 * matrices.shape[1]:
        return _compute_newton_schulz_transform(matrices @ matrices.mT) @ matrices
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic_coefficient, alpha=quintic_coefficient)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear_coefficient)
    return matrices


def _compute_newton_schulz_transform(gram: Tensor) -> Tensor:
    """Return the product of the square matrices by which the iterations multiply matrices with this Gram matrix.

    For a 3×3 kernel, this needs about a third of the operations. It squares the condition number, so bfloat16 is
    too imprecise for it.
    """
    linear_coefficient, cubic_coefficient, quintic_coefficient = _NEWTON_SCHULZ_COEFFICIENTS

    def evaluate_polynomial(gram: Tensor) -> Tensor:
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic_coefficient, alpha=quintic_coefficient)
        polynomial.diagonal(dim1=1, dim2=2).add_(linear_coefficient)
        return polynomial

    transform = polynomial = evaluate_polynomial(gram)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS - 1):
        gram = polynomial @ gram @ polynomial
        polynomial = evaluate_polynomial(gram)
        transform = polynomial @ transform
    return transform


def create_optimizers(
    network: Segmenter, device_context: DeviceContext, *, learning_rate: float, weight_decay: float
) -> list[Optimizer]:
    """Return Muon for the backbone's hidden kernels, if it has any, and Adam for the other parameters."""
    pretrained_parameters = network.backbone.get_pretrained_parameters()
    pretrained_set = set(pretrained_parameters)
    hidden_kernels: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for name, parameter in network.named_parameters():
        if parameter in pretrained_set:
            continue
        if name.startswith("backbone.") and parameter.ndim > 2 and parameter.shape[1] >= _MIN_MUON_INPUT_CHANNELS:
            hidden_kernels.append(parameter)
        else:
            other_parameters.append(parameter)
    adam = AdamW(other_parameters, lr=learning_rate, weight_decay=0.0, fused=True)
    if pretrained_parameters:
        adam.add_param_group({"params": pretrained_parameters, "lr": learning_rate * _PRETRAINED_RATE_FACTOR})
    if not hidden_kernels:
        return [adam]
    muon = KernelMuon(
        hidden_kernels, learning_rate=learning_rate, weight_decay=weight_decay, precision=device_context.precision
    )
    return [muon, adam]
