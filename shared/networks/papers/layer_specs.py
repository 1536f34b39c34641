"""The layers and registry entries of the papers' networks. This module does not import torch.

Both the modules and their tensor shapes are derived from these specifications. The part of a layer's name before the
underscore identifies its stage, which is the unit in which DDFP selects layers to train.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from shared.config.network import PAPER_NETWORK_CONFIGS, SFUDA_CROP
from shared.config.plan import Plan
from shared.config.validation import check_condition
from shared.networks.spec import LayerSpec, NetworkSpec, Shapes, compute_segmenter_shapes, import_lazily

LayerSpecs = dict[str, LayerSpec]

RESNET_BLOCK_COUNTS = (3, 4, 6, 3)
_VGG_LAYER_COUNTS = (2, 2, 3, 3, 3)
_VGG_DILATIONS = (1, 1, 1, 2, 4)
_VGG_BOTTLENECK_SIDE = 4


def build_classic_unet_specs(plan: Plan) -> LayerSpecs:
    """Return the layers of DDFP's U-Net."""
    widths = PAPER_NETWORK_CONFIGS["classic-unet"].widths
    layers = {}
    for stage, (input_width, width) in enumerate(pairwise((plan.input_channel_count, *widths))):
        layers[f"down{stage}_0"] = LayerSpec(input_width, width)
        layers[f"down{stage}_1"] = LayerSpec(width, width)
    for stage, width in reversed(list(enumerate(widths[:-1]))):
        layers[f"up{stage}_enlarge"] = LayerSpec(2 * width, width, 2, stride=2, layer_type="transposed-conv")
        layers[f"up{stage}_merge0"] = LayerSpec(2 * width, width)
        layers[f"up{stage}_merge1"] = LayerSpec(width, width)
    return layers


def build_deeplab_resnet50_specs(plan: Plan) -> LayerSpecs:
    """Return the layers of DeepLabV3+ at output stride 16, where the last stage uses dilation instead of a stride."""
    input_width = 64
    layers = {"stem_0": LayerSpec(plan.input_channel_count, input_width, kernel_size=7, stride=2)}
    for stage, block_count in enumerate(RESNET_BLOCK_COUNTS):
        bottleneck_width = 64 << stage
        output_width = 4 * bottleneck_width
        for block in range(block_count):
            prefix = f"stage{stage}_{block}"
            stride = 2 if block == 0 and stage in (1, 2) else 1
            dilation = 2 if block > 0 and stage == 3 else 1
            layers[f"{prefix}main0"] = LayerSpec(input_width, bottleneck_width, kernel_size=1)
            layers[f"{prefix}main1"] = LayerSpec(bottleneck_width, bottleneck_width, stride=stride, dilation=dilation)
            layers[f"{prefix}main2"] = LayerSpec(bottleneck_width, output_width, kernel_size=1, layer_type="conv-norm")
            if block == 0:
                layers[f"{prefix}shortcut"] = LayerSpec(
                    input_width, output_width, kernel_size=1, stride=stride, layer_type="conv-norm"
                )
            input_width = output_width
    layers |= _build_aspp_specs(input_width, dilations=(6, 12, 18))
    layers["decoder_detail"] = LayerSpec(256, 48, kernel_size=1)
    layers["decoder_head0"] = LayerSpec(304, 256)
    layers["decoder_head1"] = LayerSpec(256, plan.class_count, kernel_size=1, layer_type="conv")
    return layers


def build_published_deeplab_vgg16_specs(plan: Plan) -> LayerSpecs:
    """Return the layers of 3D-SFUDA's DeepLabV3 as published, including the weights that only multiply padding."""
    widths = PAPER_NETWORK_CONFIGS["deeplab-vgg16"].widths
    layers = {}
    for block, (input_width, width) in enumerate(pairwise((plan.input_channel_count, *widths))):
        for index in range(_VGG_LAYER_COUNTS[block]):
            layer_input_width = input_width if index == 0 else width
            layers[f"block{block}_{index}"] = LayerSpec(layer_input_width, width, dilation=_VGG_DILATIONS[block])
    layers |= _build_aspp_specs(widths[-1], dilations=(12, 24, 36))
    layers["decoder_project"] = LayerSpec(256, 256, kernel_size=1)
    layers["decoder_head0"] = LayerSpec(256, 256)
    layers["decoder_head1"] = LayerSpec(256, plan.class_count, kernel_size=1, layer_type="conv")
    return layers


def build_deeplab_vgg16_specs(plan: Plan) -> LayerSpecs:
    """Return the published layers without the weights that only multiply padding.

    A 32³ crop is downsampled to 4³. At that size, only the center of a kernel with dilation 4 or more reaches a voxel.
    """
    layers = build_published_deeplab_vgg16_specs(plan)
    for name, layer in layers.items():
        if layer.dilation >= _VGG_BOTTLENECK_SIDE:
            layers[name] = LayerSpec(layer.input_channel_count, layer.output_channel_count, kernel_size=1)
    return layers


def get_output_channel_count(layers: LayerSpecs) -> int:
    """Return the number of output channels of the last layer, which produces the latent features."""
    return next(reversed(layers.values())).output_channel_count


def _build_aspp_specs(input_channel_count: int, *, dilations: tuple[int, ...]) -> LayerSpecs:
    """Return the layers of atrous spatial pyramid pooling."""
    layers = {"pyramid_branch0": LayerSpec(input_channel_count, 256, kernel_size=1)}
    for dilation in dilations:
        layers[f"pyramid_branch{dilation}"] = LayerSpec(input_channel_count, 256, dilation=dilation)
    layers["pyramid_global"] = LayerSpec(input_channel_count, 256, kernel_size=1)
    layers["pyramid_merge"] = LayerSpec(256 * (len(dilations) + 2), 256, kernel_size=1)
    return layers


def _compute_weight_shapes(build_layer_specs: Callable[[Plan], LayerSpecs], plan: Plan) -> Shapes:
    layers = {f"layers.{name}": layer for name, layer in build_layer_specs(plan).items()}
    return compute_segmenter_shapes(plan, layers, get_output_channel_count(layers))


def _validate_network_config(plan: Plan) -> None:
    expected = PAPER_NETWORK_CONFIGS[plan.network.kind]
    check_condition(plan.network == expected, f"network is {plan.network}, expected the paper's {expected}")


def _validate_deeplab_vgg16_plan(plan: Plan) -> None:
    _validate_network_config(plan)
    check_condition(plan.patch_size == SFUDA_CROP, f"patch_size is {plan.patch_size}, expected {SFUDA_CROP}")


CLASSIC_UNET = NetworkSpec(
    create_backbone=import_lazily("shared.networks.papers.backbones:ClassicUNet"),
    compute_weight_shapes=partial(_compute_weight_shapes, build_classic_unet_specs),
    validate_plan=_validate_network_config,
)
DEEPLAB_RESNET50 = NetworkSpec(
    create_backbone=import_lazily("shared.networks.papers.backbones:DeepLabResNet"),
    compute_weight_shapes=partial(_compute_weight_shapes, build_deeplab_resnet50_specs),
    validate_plan=_validate_network_config,
)
DEEPLAB_VGG16 = NetworkSpec(
    create_backbone=import_lazily("shared.networks.papers.backbones:DeepLabVgg"),
    compute_weight_shapes=partial(_compute_weight_shapes, build_deeplab_vgg16_specs),
    validate_plan=_validate_deeplab_vgg16_plan,
)
