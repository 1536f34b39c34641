"""The forward passes of the papers' networks."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.config.plan import Plan
from shared.networks.backbone import Backbone
from shared.networks.layers import CONVOLUTION, ConvNormReLU
from shared.networks.papers.layer_specs import (
    RESNET_BLOCK_COUNTS,
    LayerSpecs,
    build_classic_unet_specs,
    build_deeplab_resnet50_specs,
    build_deeplab_vgg16_specs,
    get_output_channel_count,
)
from shared.networks.spec import LayerSpec


class PaperBackbone(Backbone):
    """A backbone whose layers are created from named specifications."""

    shallow_stage_count = 4

    def __init__(self, layer_specs: LayerSpecs, dimension_count: int) -> None:
        super().__init__(get_output_channel_count(layer_specs))
        self.layers = nn.ModuleDict({name: _create_layer(spec, dimension_count) for name, spec in layer_specs.items()})

    def get_stages(self) -> list[nn.Module]:
        """Return the layers grouped by the part of their name before the underscore, from the input to the output."""
        stages: dict[str, nn.ModuleList] = defaultdict(nn.ModuleList)
        for name, layer in self.layers.items():
            stages[name.partition("_")[0]].append(layer)
        return list(stages.values())

    def apply_layers(self, prefix: str, features: Tensor) -> Tensor:
        """Apply in order the layers whose names start with `prefix`. If there are none, return `features`."""
        for name, layer in self.layers.items():
            if name.startswith(prefix):
                features = layer(features)
        return features

    def apply_aspp(self, features: Tensor) -> Tensor:
        """Apply atrous spatial pyramid pooling."""
        branches = [layer(features) for name, layer in self.layers.items() if name.startswith("pyramid_branch")]
        pooled = features.mean(tuple(range(2, features.ndim)), keepdim=True)
        global_branch = self.apply_layers("pyramid_global", pooled).expand_as(branches[0])
        return self.apply_layers("pyramid_merge", torch.cat([*branches, global_branch], dim=1))


class ClassicUNet(PaperBackbone):
    """DDFP's 2D U-Net, with 31M parameters."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(build_classic_unet_specs(plan), dimension_count=2)

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, input channels, rows, columns) to (batch, 64, rows, columns)."""
        skip_features = [self.apply_layers("down0", images)]
        for stage in range(1, 5):
            skip_features.append(self.apply_layers(f"down{stage}", functional.max_pool2d(skip_features[-1], 2)))
        features = skip_features.pop()
        for stage in reversed(range(4)):
            upsampled = self.apply_layers(f"up{stage}_enlarge", features)
            features = self.apply_layers(f"up{stage}_merge", torch.cat([skip_features[stage], upsampled], dim=1))
        return features


class DeepLabResNet(PaperBackbone):
    """DDFP's 2D DeepLabV3+ with a ResNet-50 encoder. Its latent features have one channel for each class."""

    shallow_stage_count = 5

    def __init__(self, plan: Plan) -> None:
        super().__init__(build_deeplab_resnet50_specs(plan), dimension_count=2)

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, input channels, rows, columns) to (batch, classes, rows, columns)."""
        features = functional.max_pool2d(self.apply_layers("stem", images), 3, 2, 1)
        stage_outputs = []
        for stage, block_count in enumerate(RESNET_BLOCK_COUNTS):
            for block in range(block_count):
                residual = self.apply_layers(f"stage{stage}_{block}main", features)
                shortcut = self.apply_layers(f"stage{stage}_{block}shortcut", features)
                features = (residual + shortcut).relu()
            stage_outputs.append(features)
        context = functional.dropout(self.apply_aspp(features), 0.1, self.training)
        low_level_features = self.apply_layers("decoder_detail", stage_outputs[0])
        context = functional.interpolate(context, low_level_features.shape[2:], mode="bilinear")
        features = self.apply_layers("decoder_head", torch.cat([low_level_features, context], dim=1))
        return functional.interpolate(features, images.shape[2:], mode="bilinear")


class DeepLabVgg(PaperBackbone):
    """3D-SFUDA's DeepLabV3 with a VGG-16 encoder. Its latent features have one channel for each class."""

    def __init__(self, plan: Plan, layer_specs: LayerSpecs | None = None) -> None:
        super().__init__(layer_specs or build_deeplab_vgg16_specs(plan), dimension_count=3)

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, input channels, 32, 32, 32) to (batch, classes, 32, 32, 32)."""
        features = images
        for block in range(5):
            if 0 < block < 4:
                features = functional.max_pool3d(features, 2)
            features = self.apply_layers(f"block{block}", features)
        features = functional.dropout(self.apply_aspp(features), 0.5, self.training)
        features = functional.dropout(self.apply_layers("decoder_project", features), 0.5, self.training)
        return functional.interpolate(self.apply_layers("decoder_head", features), images.shape[2:], mode="trilinear")


def _create_layer(spec: LayerSpec, dimension_count: int) -> nn.Module:
    if spec.layer_type == "transposed-conv":
        return nn.ConvTranspose2d(spec.input_channel_count, spec.output_channel_count, spec.kernel_size, spec.stride)
    if spec.layer_type == "conv":
        return CONVOLUTION[dimension_count](spec.input_channel_count, spec.output_channel_count, spec.kernel_size)
    return ConvNormReLU(
        dimension_count,
        spec.input_channel_count,
        spec.output_channel_count,
        kernel_size=spec.kernel_size,
        stride=spec.stride,
        dilation=spec.dilation,
        has_relu=spec.layer_type == "conv-norm-relu",
    )
