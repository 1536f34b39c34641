"""The registry entry of the default U-Net. It does not import torch."""

from itertools import pairwise

from shared.config.plan import Plan
from shared.networks.spec import LayerSpec, NetworkSpec, Shapes, compute_segmenter_shapes, import_lazily


def _compute_weight_shapes(plan: Plan) -> Shapes:
    widths = plan.network.widths
    layers = {}
    projection_shapes = {}
    for stage, (input_width, width) in enumerate(pairwise((plan.input_channel_count, *widths))):
        layers[f"down.{stage}.0"] = LayerSpec(input_width, width)
        layers[f"down.{stage}.1"] = LayerSpec(width, width)
    for stage, (width, deeper_width) in enumerate(pairwise(widths)):
        projection_shapes[f"backbone.narrow.{stage}.weight"] = (width, deeper_width, *(1,) * plan.dimension_count)
        layers[f"up.{stage}"] = LayerSpec(width, width)
    return compute_segmenter_shapes(plan, layers, feature_count=widths[0]) | projection_shapes


UNET = NetworkSpec(
    create_backbone=import_lazily("shared.networks.unet:UNet"),
    compute_weight_shapes=_compute_weight_shapes,
    accepts_larger_windows=True,
)
