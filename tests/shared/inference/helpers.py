"""A network whose result is known without training."""

import torch
from torch import nn

from shared.networks.segmenter import Segmenter
from tests.helpers import create_tiny_plan


@torch.no_grad()
def create_threshold_network():
    """Return a pointwise 2D network that finds class 1 above an intensity of 0.5, and class 2 above 1.5."""
    network = Segmenter(create_tiny_plan(neighbor_slice_count=0))
    network.backbone = nn.Identity()
    network.classifier = nn.Conv2d(1, 3, 1)
    network.classifier.weight.copy_(torch.tensor([0, 20, 40]).view(3, 1, 1, 1))
    network.classifier.bias.copy_(torch.tensor([0, -10, -40]))
    return network
