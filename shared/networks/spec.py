"""The types that describe a network without importing torch."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shared.config.plan import Plan

Shapes = dict[str, tuple[int, ...]]
BackboneFactory = Callable[[Plan], Any]
"""Returns a `Backbone`. That type is not named here, because its module imports torch."""


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """An entry of the network registry: all that other code knows about one kind of network."""

    create_backbone: BackboneFactory
    compute_weight_shapes: Callable[[Plan], Shapes]
    """Returns the shape of each tensor in the `Segmenter`'s state dict, against which a bundle is verified."""
    validate_plan: Callable[[Plan], None] = lambda plan: None
    """Raises ValueError if the network does not support the plan."""
    accepts_larger_windows: bool = False
    """Whether inference can use windows larger than the patch, in multiples of the plan's total stride."""


def import_lazily(qualified_name: str) -> BackboneFactory:
    """Return a factory that imports the constant "module:attribute", and so torch, only when it is called."""
    return lambda plan: pkgutil.resolve_name(qualified_name)(plan)


@dataclass(frozen=True)
class LayerSpec:
    """A convolution, with the normalization and activation that follow it."""

    input_channel_count: int
    output_channel_count: int
    kernel_size: int = 3
    stride: int = 1
    dilation: int = 1
    layer_type: Literal["conv-norm-relu", "conv-norm", "conv", "transposed-conv"] = "conv-norm-relu"

    def compute_tensor_shapes(self, dimension_count: int) -> Shapes:
        """Return the shape of each tensor in the layer's state dict."""
        kernel_shape = (self.kernel_size,) * dimension_count
        weight_shape = (self.output_channel_count, self.input_channel_count, *kernel_shape)
        vector_shape = (self.output_channel_count,)
        if self.layer_type == "transposed-conv":
            return {"weight": (weight_shape[1], weight_shape[0], *kernel_shape), "bias": vector_shape}
        if self.layer_type == "conv":
            return {"weight": weight_shape, "bias": vector_shape}
        norm_shapes = {f"norm.{name}": vector_shape for name in ("weight", "bias", "running_mean", "running_var")}
        return {"conv.weight": weight_shape, **norm_shapes, "norm.num_batches_tracked": ()}


def compute_segmenter_shapes(plan: Plan, backbone_layers: Mapping[str, LayerSpec], feature_count: int) -> Shapes:
    """Return the tensor shapes of a `Segmenter` whose backbone has these layers and `feature_count` outputs."""
    layers = {f"backbone.{name}": layer for name, layer in backbone_layers.items()}
    layers["classifier"] = LayerSpec(feature_count, plan.class_count, kernel_size=1, layer_type="conv")
    shapes = {}
    for layer_name, layer in layers.items():
        for tensor_name, shape in layer.compute_tensor_shapes(plan.dimension_count).items():
            shapes[f"{layer_name}.{tensor_name}"] = shape
    return shapes
