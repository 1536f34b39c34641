"""Registry entries for networks that are defined outside segbridge.

A process that defines such a network has already imported torch, so its tensor shapes are read from the network
itself and need not be restated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from shared.config.plan import Plan
from shared.errors import InputError
from shared.networks.backbone import Backbone
from shared.networks.layers import ConvNormReLU
from shared.networks.segmenter import Segmenter
from shared.networks.spec import NetworkSpec, Shapes

AdapterFunction = Callable[[Backbone, Plan], Backbone]
"""Returns a backbone with added layers. It may modify its argument and return it."""


@dataclass(frozen=True, kw_only=True)
class AdapterSpec(NetworkSpec):
    """The registry entry of a network that is another registered network with added layers."""

    base_kind: str
    add_layers: AdapterFunction


class _UnfusedConvNormReLU(ConvNormReLU):
    """A layer that an adapter may have changed. Folding would scale the convolution's weight, but not an added path."""

    def fuse_batch_norm(self) -> None:
        """Keep the batch normalization as a separate layer."""


def build_adapter_spec(
    add_layers: AdapterFunction, base_kind: str, base_spec: NetworkSpec, *, accepts_larger_windows: bool
) -> AdapterSpec:
    """Return the registry entry of the network `base_kind` after `add_layers`."""

    def add_validated_layers(backbone: Backbone, plan: Plan) -> Backbone:
        backbone = _create_validated_backbone(partial(add_layers, backbone), plan)
        for layer in backbone.modules():
            if type(layer) is ConvNormReLU:
                layer.__class__ = _UnfusedConvNormReLU
        return backbone

    def create_backbone(plan: Plan) -> Backbone:
        return add_validated_layers(base_spec.create_backbone(replace_network_kind(plan, base_kind)), plan)

    return AdapterSpec(
        create_backbone=create_backbone,
        compute_weight_shapes=_read_weight_shapes,
        validate_plan=lambda plan: base_spec.validate_plan(replace_network_kind(plan, base_kind)),
        accepts_larger_windows=accepts_larger_windows and base_spec.accepts_larger_windows,
        base_kind=base_kind,
        add_layers=add_validated_layers,
    )


def replace_network_kind(plan: Plan, kind: str) -> Plan:
    """Return a copy of `plan` that selects the registered network `kind`."""
    return replace(plan, network=replace(plan.network, kind=kind))


def build_custom_spec(create_backbone: Callable[[Plan], Backbone], *, accepts_larger_windows: bool) -> NetworkSpec:
    """Return the registry entry of a network that has only a torch implementation."""
    return NetworkSpec(
        create_backbone=partial(_create_validated_backbone, create_backbone),
        compute_weight_shapes=_read_weight_shapes,
        accepts_larger_windows=accepts_larger_windows,
    )


def _create_validated_backbone(create_backbone: Callable[[Plan], Backbone], plan: Plan) -> Backbone:
    """Reject, before any training, a backbone that could not be released."""
    backbone = create_backbone(plan)
    if not isinstance(backbone, Backbone):
        raise InputError(
            f"Network {plan.network.kind!r} is a {type(backbone).__name__}, "
            "expected a subclass of segbridge.networks.Backbone."
        )
    for name, tensor in backbone.state_dict().items():
        if tensor.dtype != (torch.float32 if tensor.ndim else torch.int64):
            raise InputError(
                f"Tensor {name!r} of network {plan.network.kind!r} is {tensor.dtype} with shape {tuple(tensor.shape)}, "
                "expected float32 with at least one axis, or an int64 scalar. A bundle stores no other tensors: "
                "change it, or register it as a buffer with persistent=False."
            )
    return backbone


def _read_weight_shapes(plan: Plan) -> Shapes:
    with torch.device("meta"):  # Allocates no memory, whatever sizes a received plan specifies.
        network = Segmenter(plan)
    return {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
