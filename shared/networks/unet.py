"""The default U-Net backbone, for 2D and 3D."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.config.plan import Plan
from shared.networks.backbone import Backbone
from shared.networks.layers import CONVOLUTION, ConvNormReLU

_MAX_SHALLOW_STAGES = 4


class UNet(Backbone):
    """A U-Net whose skip connections are added, not concatenated, which halves the decoder's full-resolution cost."""

    def __init__(self, plan: Plan) -> None:
        widths = plan.network.widths
        super().__init__(feature_count=widths[0])
        self.down = nn.ModuleList()
        input_widths = (plan.input_channel_count, *widths[:-1])
        for input_width, width, stride in zip(input_widths, widths, plan.network.strides, strict=True):
            downsampling_layer = ConvNormReLU(plan.dimension_count, input_width, width, stride=stride)
            self.down.append(nn.Sequential(downsampling_layer, ConvNormReLU(plan.dimension_count, width, width)))
        # Pointwise projections from each stage's channels to those of the stage above it.
        self.narrow = nn.ModuleList(
            CONVOLUTION[plan.dimension_count](deeper_width, width, 1, bias=False)
            for width, deeper_width in pairwise(widths)
        )
        self.up = nn.ModuleList(ConvNormReLU(plan.dimension_count, width, width) for width in widths[:-1])

    def encode(self, images: Tensor) -> list[Tensor]:
        """Return the features of each stage, from the highest resolution."""
        stage_features = []
        features = images
        for encoder_stage in self.down:
            features = encoder_stage(features)
            stage_features.append(features)
        return stage_features

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, input channels, *spatial) to (batch, widths[0], *spatial)."""
        *skip_features, features = self.encode(images)
        for depth in reversed(range(len(self.up))):
            projected = self.narrow[depth](features)
            with torch.autocast(images.device.type, enabled=False):  # CUDA's autocast would upsample in float32.
                upsampled = functional.interpolate(projected, skip_features[depth].shape[2:])
            features = self.up[depth](upsampled + skip_features[depth])
        return features

    def get_stages(self) -> list[nn.Module]:
        """Return the encoder's stages and then the decoder's, from the input to the output."""
        decoder_stages = [nn.ModuleList(layers) for layers in zip(self.narrow, self.up, strict=True)]
        return [*self.down, *reversed(decoder_stages)]

    @property
    def shallow_stage_count(self) -> int:
        """The stem and up to three downsampling stages, excluding the bottleneck."""
        return max(1, min(_MAX_SHALLOW_STAGES, len(self.down) - 1))
