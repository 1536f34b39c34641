"""Weight averaging of networks that descend from the same weights."""

from collections.abc import Sequence

import torch

from shared.networks.segmenter import Segmenter


def average_networks(networks: Sequence[Segmenter]) -> Segmenter:
    """Return a network with the mean parameters and batch-norm statistics of `networks`, on the first one's device."""
    averaged_network = networks[0].copy()
    state_dicts = [network.state_dict() for network in networks]
    for name, tensor in averaged_network.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.stack([state_dict[name].to(tensor.device) for state_dict in state_dicts]).mean(0))
    return averaged_network
