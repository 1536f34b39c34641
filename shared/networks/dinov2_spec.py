"""The registry entry of the U-Net with a DINOv2-small encoder. It does not import torch."""

import math

from shared.config.network import NetworkConfig
from shared.config.plan import Plan
from shared.config.validation import check_condition
from shared.networks.spec import NetworkSpec, Shapes, import_lazily
from shared.networks.unet_spec import UNET

EMBEDDING_WIDTH = 384
BLOCK_COUNT = 12
HEAD_COUNT = 6
KERNEL_SIDE = 14
TOKEN_STRIDE = 8
"""The side of a token in input pixels. The input is enlarged by `KERNEL_SIDE / TOKEN_STRIDE`."""
OUTPUT_BLOCK_INDICES = (3, 7, 11)
NETWORK_CONFIG = NetworkConfig((16, 32, 64, 128), ((1, 1), *[(2, 2)] * 3), "dinov2-small")


def _validate_plan(plan: Plan) -> None:
    check_condition(plan.network == NETWORK_CONFIG, f"network is {plan.network}, expected {NETWORK_CONFIG}")


def _compute_weight_shapes(plan: Plan) -> Shapes:
    width = EMBEDDING_WIDTH
    block_layers = {
        "attention_norm": (width,),
        "query_key_value": (3 * width, width),
        "attention_output": (width, width),
        "mlp_norm": (width,),
        "mlp_input": (4 * width, width),
        "mlp_output": (width, 4 * width),
    }
    layers = {
        "encoder.embedding": (width, plan.input_channel_count, KERNEL_SIDE, KERNEL_SIDE),
        "encoder.norm": (width,),
        "projection": (plan.network.widths[-1], len(OUTPUT_BLOCK_INDICES) * width),
    }
    shapes: Shapes = {
        "encoder.class_token": (1, 1, width),
        "encoder.position_embeddings": (1, math.prod(plan.patch_size) // TOKEN_STRIDE**2, width),
    }
    for index in range(BLOCK_COUNT):
        layers |= {f"encoder.blocks.{index}.{name}": shape for name, shape in block_layers.items()}
        shapes |= {f"encoder.blocks.{index}.{name}_scale": (width,) for name in ("attention", "mlp")}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return UNET.compute_weight_shapes(plan) | {f"backbone.{name}": shape for name, shape in shapes.items()}


DINOV2_SMALL = NetworkSpec(
    create_backbone=import_lazily("shared.networks.dinov2:Dinov2UNet"),
    compute_weight_shapes=_compute_weight_shapes,
    validate_plan=_validate_plan,
)
