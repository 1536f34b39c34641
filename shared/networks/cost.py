"""The computational cost of a network's trainable layers."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from shared.networks.segmenter import Segmenter


@torch.no_grad()
def count_trainable_flops(network: Segmenter) -> int:
    """Return the FLOPs of the trainable layers in one patch's forward pass. A multiply-add counts as two.

    A prompt is not counted, because it applies its layers' weights without calling the layers.
    """
    network = network.copy().eval()
    images = network.classifier.weight.new_zeros(1, network.plan.input_channel_count, *network.plan.patch_size)
    with FlopCounterMode(display=False) as counter:
        network(images)
    flops_by_module = counter.get_flop_counts()
    modules = network.named_modules(prefix=type(network).__name__)
    return sum(sum(flops_by_module.get(name, {}).values()) for name, module in modules if _is_trainable_layer(module))


def _is_trainable_layer(module: nn.Module) -> bool:
    return not list(module.children()) and any(parameter.requires_grad for parameter in module.parameters())
