"""The weights file: the tensors of the primary network, followed by those of each auxiliary network."""

from collections.abc import Sequence

import safetensors.torch

from shared.config.plan import Plan
from shared.models.format import get_auxiliary_prefix, split_weights
from shared.networks.segmenter import Segmenter
from shared.training.checkpoint import serialize_tensors


def serialize_weights(network: Segmenter, auxiliary_networks: Sequence[Segmenter] = ()) -> bytes:
    """Return the contents of the weights file. Raises TrainingError if a value is not finite."""
    tensors = dict(network.state_dict())
    for index, auxiliary_network in enumerate(auxiliary_networks):
        tensors |= auxiliary_network.state_dict(prefix=get_auxiliary_prefix(index))
    return serialize_tensors(tensors)


def deserialize_weights(data: bytes, plan: Plan, auxiliary_plans: Sequence[Plan]) -> list[Segmenter]:
    """Return the primary network and then each auxiliary network, on the CPU."""
    state_dicts = split_weights(safetensors.torch.load(data), len(auxiliary_plans))
    plans = (plan, *auxiliary_plans)
    return [Segmenter.from_weights(*arguments) for arguments in zip(plans, state_dicts, strict=True)]
