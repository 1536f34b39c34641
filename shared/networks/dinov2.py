"""A shallow U-Net whose bottleneck also receives the features of a DINOv2-small encoder (Oquab et al. 2024)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.config.plan import Plan
from shared.networks.dinov2_spec import (
    BLOCK_COUNT,
    EMBEDDING_WIDTH,
    HEAD_COUNT,
    KERNEL_SIDE,
    OUTPUT_BLOCK_INDICES,
    TOKEN_STRIDE,
)
from shared.networks.unet import UNet

_NORM_EPSILON = 1e-6
_INTENSITY_MEAN = 0.449  # ImageNet's, averaged over the color channels.
_INTENSITY_STD = 0.226
_CHECKPOINT_LAYER_NAMES = {
    "attention_norm": "norm1",
    "attention_output": "attention.output.dense",
    "mlp_norm": "norm2",
    "mlp_input": "mlp.fc1",
    "mlp_output": "mlp.fc2",
}


class _TransformerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = EMBEDDING_WIDTH
        self.attention_norm = nn.LayerNorm(width, _NORM_EPSILON)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_output = nn.Linear(width, width)
        self.attention_scale = nn.Parameter(torch.ones(width))
        self.mlp_norm = nn.LayerNorm(width, _NORM_EPSILON)
        self.mlp_input = nn.Linear(width, 4 * width)
        self.mlp_output = nn.Linear(4 * width, width)
        self.mlp_scale = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        projections = self.query_key_value(self.attention_norm(tokens)).unflatten(2, (3, HEAD_COUNT, -1))
        attended = functional.scaled_dot_product_attention(*projections.permute(2, 0, 3, 1, 4))
        tokens = tokens + self.attention_scale * self.attention_output(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp_scale * self.mlp_output(functional.gelu(self.mlp_input(self.mlp_norm(tokens))))


class Dinov2Encoder(nn.Module):
    """The vision transformer, with position embeddings for the plan's patch size."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self.grid_shape = tuple(side // TOKEN_STRIDE for side in plan.patch_size)
        self.embedding = nn.Conv2d(plan.input_channel_count, EMBEDDING_WIDTH, KERNEL_SIDE, KERNEL_SIDE)
        self.class_token = nn.Parameter(torch.zeros(1, 1, EMBEDDING_WIDTH))
        self.position_embeddings = nn.Parameter(torch.zeros(1, math.prod(self.grid_shape), EMBEDDING_WIDTH))
        self.blocks = nn.ModuleList(_TransformerBlock() for _ in range(BLOCK_COUNT))
        self.norm = nn.LayerNorm(EMBEDDING_WIDTH, _NORM_EPSILON)

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, input channels, *patch_size) to the output blocks' concatenated (batch, tokens, features)."""
        enlarged = functional.interpolate(images, [side * KERNEL_SIDE for side in self.grid_shape], mode="bilinear")
        tokens = self.embedding((enlarged - _INTENSITY_MEAN) / _INTENSITY_STD).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens + self.position_embeddings], dim=1)
        outputs = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in OUTPUT_BLOCK_INDICES:
                outputs.append(self.norm(tokens[:, 1:]))
        return torch.cat(outputs, dim=2)

    def load_checkpoint(self, checkpoint: Mapping[str, Tensor]) -> None:
        """Load the tensors of a Hugging Face `Dinov2Model`. The encoder then sees the center slice as a gray image.

        Raises:
            KeyError: `checkpoint` lacks a tensor.
            RuntimeError: A tensor has the wrong shape.
        """
        class_position, grid_positions = checkpoint["embeddings.position_embeddings"].float().tensor_split([1], dim=1)
        position_grid = grid_positions.mT.unflatten(2, (math.isqrt(grid_positions.shape[1]), -1))
        gray_kernel = checkpoint["embeddings.patch_embeddings.projection.weight"].float().sum(1)
        channel_count = len(self._plan.channels)
        kernel = torch.zeros(self.embedding.weight.shape).unflatten(1, (channel_count, -1))
        kernel[:, :, self._plan.neighbor_slice_count] = gray_kernel[:, None] / channel_count
        state_dict = {
            "embedding.weight": kernel.flatten(1, 2),
            "embedding.bias": checkpoint["embeddings.patch_embeddings.projection.bias"],
            "class_token": checkpoint["embeddings.cls_token"] + class_position,
            "position_embeddings": functional.interpolate(position_grid, self.grid_shape, mode="bicubic").flatten(2).mT,
            "norm.weight": checkpoint["layernorm.weight"],
            "norm.bias": checkpoint["layernorm.bias"],
        }
        for index in range(BLOCK_COUNT):
            block = f"blocks.{index}"
            layer = f"encoder.layer.{index}"
            state_dict[f"{block}.attention_scale"] = checkpoint[f"{layer}.layer_scale1.lambda1"]
            state_dict[f"{block}.mlp_scale"] = checkpoint[f"{layer}.layer_scale2.lambda1"]
            for suffix in ("weight", "bias"):
                state_dict[f"{block}.query_key_value.{suffix}"] = torch.cat(
                    [checkpoint[f"{layer}.attention.attention.{name}.{suffix}"] for name in ("query", "key", "value")]
                )
                for name, checkpoint_name in _CHECKPOINT_LAYER_NAMES.items():
                    state_dict[f"{block}.{name}.{suffix}"] = checkpoint[f"{layer}.{checkpoint_name}.{suffix}"]
        self.load_state_dict(state_dict)


class Dinov2UNet(UNet):
    """The convolutional stages provide the detail that the encoder's tokens lack."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.encoder = Dinov2Encoder(plan)
        self.projection = nn.Linear(len(OUTPUT_BLOCK_INDICES) * EMBEDDING_WIDTH, plan.network.widths[-1])

    def encode(self, images: Tensor) -> list[Tensor]:
        """Return the features of each convolutional stage, with the encoder's added to the last."""
        *skip_features, bottleneck = super().encode(images)
        encoder_features = self.projection(self.encoder(images)).mT.unflatten(2, self.encoder.grid_shape)
        return [*skip_features, bottleneck + encoder_features]

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        """Return the encoder's parameters."""
        return list(self.encoder.parameters())
