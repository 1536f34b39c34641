"""Inference-only replacements for `ConvNormReLU` that call oneDNN's prepacked kernels on an x86 CPU.

The operators are those to which `torch.compile` lowers a frozen network. Calling them directly needs no compiler.
"""

import math

import torch
from torch import Tensor, nn

from shared.networks.layers import ConvNormReLU
from shared.networks.segmenter import Segmenter
from shared.runtime.device import DeviceContext

_MIN_QUANTIZED_CHANNELS = 16
"""With fewer input channels int8 is no faster. This also keeps the image itself in float32."""
_MAX_QUANTIZED_WEIGHT = 63
"""Without VNNI, the sum of two uint8 × int8 products saturates at 16 bits, unless the weights have only 7."""
_MAX_QUANTIZED_INPUT = 255
_MIN_SCALE = 1e-12
_ROUNDING_OFFSET = 2.0**23
"""Adding it to a float32 from 0 to 255 leaves the nearest integer in the lowest byte."""


def prepare_network(network: Segmenter, device_context: DeviceContext, *, quantize: bool) -> Segmenter:
    """Return a frozen copy of `network` on the device, with the fastest kernels for its backbone's `ConvNormReLU`s.

    Other layers, and all layers on a GPU, in bfloat16 or without AVX2, run unchanged. There `quantize` has no effect.
    """
    network = device_context.move_module_to_device(network.fuse_for_inference())
    if not supports_prepacked_kernels(device_context):
        return network
    for parent in list(network.backbone.modules()):
        for name, layer in parent.named_children():
            if type(layer) is ConvNormReLU and type(layer.conv) in (nn.Conv2d, nn.Conv3d):  # Not an adapter.
                is_quantized = quantize and layer.conv.in_channels >= _MIN_QUANTIZED_CHANNELS
                setattr(parent, name, QuantizedConvolution(layer) if is_quantized else PrepackedConvolution(layer))
    return network


def supports_prepacked_kernels(device_context: DeviceContext) -> bool:
    """Return whether `device_context` computes in float32 on a CPU for which oneDNN has optimized kernels."""
    return (
        not device_context.is_gpu
        and device_context.precision == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


class PrepackedConvolution(nn.Module):
    """A float32 convolution, bias and ReLU in one kernel. `layer` has its batch norm folded in."""

    def __init__(self, layer: ConvNormReLU) -> None:
        super().__init__()
        self._convolution = convolution = layer.conv
        self._geometry = (convolution.padding, convolution.stride, convolution.dilation, convolution.groups)
        self._activation = "relu" if layer.has_relu else "none"
        self._packed_weight: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, input channels, *spatial) to (batch, output channels, *(spatial / stride))."""
        if self._packed_weight is None:  # The best layout depends on the input's shape. Any layout is correct.
            weight = self._convolution.weight
            self._packed_weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *self._geometry, features.shape)
        return torch.ops.mkldnn._convolution_pointwise(
            features, self._packed_weight, self._convolution.bias, *self._geometry, self._activation, [], ""
        )


class QuantizedConvolution(PrepackedConvolution):
    """The same in int8, from float32 to float32.

    Each batch is quantized over its own range, so no activation is clipped and no calibration data is needed.
    """

    def __init__(self, layer: ConvNormReLU) -> None:
        super().__init__(layer)
        weight = layer.conv.weight
        max_weights = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
        scales = (max_weights / _MAX_QUANTIZED_WEIGHT).clamp(min=_MIN_SCALE)
        self._quantized_weight = (weight / scales).round().to(torch.int8).contiguous()
        self._weight_parameters = (scales.flatten(), torch.zeros(len(weight), dtype=torch.long), layer.conv.bias)
        self._packed_quantized_weight: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, input channels, *spatial) to (batch, output channels, *(spatial / stride))."""
        values = features.movedim(1, -1).contiguous()
        minimum, maximum = map(float, values.aminmax())
        if not math.isfinite(maximum - minimum):
            return super().forward(features)
        # One level is spare, because the zero point and the values are rounded separately.
        scale = max((max(maximum, 0) - min(minimum, 0)) / (_MAX_QUANTIZED_INPUT - 1), _MIN_SCALE)
        zero_point = math.ceil(-min(minimum, 0) / scale)
        rounded = torch.add(values.new_full((), _ROUNDING_OFFSET + zero_point), values, alpha=1 / scale)
        inputs = (rounded.view(torch.int32).to(torch.uint8).movedim(-1, 1), scale, zero_point)

        padding, stride, dilation, groups = self._geometry
        geometry = (stride, padding, dilation, groups)
        if self._packed_quantized_weight is None:
            self._packed_quantized_weight = torch.ops.onednn.qconv_prepack(
                self._quantized_weight, self._weight_parameters[0], scale, zero_point, *geometry, features.shape
            )
        weight = (self._packed_quantized_weight, *self._weight_parameters)
        fused_activation = self._activation if features.ndim == 4 else "none"  # torch fuses none in 3D.
        outputs = torch.ops.onednn.qconv_pointwise(
            *inputs, *weight, *geometry, 1.0, 0, torch.float32, fused_activation, [], ""
        )
        return outputs if fused_activation == self._activation else outputs.relu_()
