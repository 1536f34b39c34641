"""Training checkpoints, stored as safetensors and never as a pickle."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shared.errors import TrainingError
from shared.storage.atomic import write_atomically


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    """Return `tensors` as safetensors. Raises TrainingError for a non-finite value, so no diverged model is stored."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    for name, tensor in cpu_tensors.items():
        if not tensor.isfinite().all():
            raise TrainingError(
                f"Training diverged: tensor {name!r} is no longer finite, so the weights were not saved. "
                "Try another --seed."
            )
    return safetensors.torch.save(cpu_tensors)


def save_checkpoint(path: Path, losses: Tensor, network: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Write atomically the loss of each completed step and the states of the network and the optimizers."""
    tensors = {"losses": losses} | {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for optimizer_index, optimizer in enumerate(optimizers):
        for parameter_index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{optimizer_index}/{parameter_index}/{name}": tensor for name, tensor in state.items()}
    write_atomically(path, serialize_tensors(tensors), private=True)


def load_checkpoint(data: bytes, network: nn.Module, optimizers: Sequence[Optimizer]) -> Tensor:
    """Restore the network and the optimizers, and return the loss of each completed step."""
    tensors = safetensors.torch.load(data)
    network.load_state_dict(_select_by_prefix("network/", tensors))
    for optimizer_index, optimizer in enumerate(optimizers):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        states: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in _select_by_prefix(f"{optimizer_index}/", tensors).items():
            parameter_index, name = key.split("/")
            parameter = parameters[int(parameter_index)]
            if tensor.shape == parameter.shape:
                # Fused optimizers iterate over raw memory, so a state must have its parameter's memory format.
                tensor = torch.empty_like(parameter).copy_(tensor)
            states[int(parameter_index)][name] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
    return tensors["losses"]


def _select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
