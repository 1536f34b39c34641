"""The complete segmentation network."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shared.config.plan import Plan
from shared.networks.backbone import Backbone
from shared.networks.layers import CONVOLUTION, ConvNormReLU
from shared.networks.prompts import FrequencyPrompt, SpatialPrompt
from shared.networks.registry import get_network_spec


@contextmanager
def fork_rng_with_seed(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, which initializes new layers, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Segmenter(nn.Module):
    """An optional prompt, the plan's registered backbone, and a pointwise classifier of its latent features."""

    def __init__(self, plan: Plan, *, seed: int = 0) -> None:
        super().__init__()
        self.plan = plan
        self.prompt: FrequencyPrompt | SpatialPrompt | None = None
        with fork_rng_with_seed(seed):
            self.backbone: Backbone = get_network_spec(plan).create_backbone(plan)
            self.classifier = CONVOLUTION[plan.dimension_count](self.backbone.feature_count, plan.class_count, 1)

    @classmethod
    def from_weights(cls, plan: Plan, weights: Mapping[str, Tensor]) -> "Segmenter":
        """Return a network in evaluation mode, with the type of prompt that `weights` contains."""
        network = cls(plan)
        if "prompt.domain" in weights:
            prompt_type = FrequencyPrompt if "prompt.alpha" in weights else SpatialPrompt
            with fork_rng_with_seed(0):
                network.prompt = prompt_type(plan.patch_size)
        network.load_state_dict(weights)
        return network.eval()

    @property
    def accepts_larger_windows(self) -> bool:
        """Whether inputs can be larger than the patch. A prompt's parameters have a fixed size."""
        return self.prompt is None and get_network_spec(self.plan).accepts_larger_windows

    def latent(self, images: Tensor) -> Tensor:
        """Map (batch, input channels, *spatial) to latent features (batch, features, *spatial)."""
        return self.backbone(images if self.prompt is None else self.prompt(images))

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, input channels, *spatial) to logits (batch, classes, *spatial)."""
        return self.classifier(self.latent(images))

    def copy(self) -> "Segmenter":
        """Return a deep copy."""
        return copy.deepcopy(self)

    def fuse_for_inference(self) -> "Segmenter":
        """Return a frozen copy in which each `ConvNormReLU` has its batch norm folded into its convolution."""
        network = self.copy().eval()
        for layer in list(network.modules()):
            if isinstance(layer, ConvNormReLU):
                layer.fuse_batch_norm()
        return network.requires_grad_(False)
