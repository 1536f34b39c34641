"""Layers that are parameterized by the number of spatial dimensions."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

CONVOLUTION: dict[int, Any] = {2: nn.Conv2d, 3: nn.Conv3d}
BATCH_NORM: dict[int, Any] = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


class ConvNormReLU(nn.Module):
    """A 2D or 3D convolution with "same" padding, batch normalization and an optional ReLU."""

    def __init__(
        self,
        dimension_count: int,
        input_channel_count: int,
        output_channel_count: int,
        *,
        kernel_size: int = 3,
        stride: int | tuple[int, ...] = 1,
        dilation: int = 1,
        has_relu: bool = True,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2 * dilation
        self.conv = CONVOLUTION[dimension_count](
            input_channel_count, output_channel_count, kernel_size, stride, padding, dilation, bias=False
        )
        self.norm = BATCH_NORM[dimension_count](output_channel_count)
        self.has_relu = has_relu

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, input channels, *spatial) to (batch, output channels, *(spatial / stride))."""
        features = self.norm(self.conv(features))
        return features.relu_() if self.has_relu else features

    def fuse_batch_norm(self) -> None:
        """Fold the running statistics into the convolution. The layer then supports only inference."""
        self.conv = fuse_conv_bn_eval(self.conv, self.norm)
        self.norm = nn.Identity()
