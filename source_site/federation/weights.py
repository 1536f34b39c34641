"""The network state that is exchanged: parameters in each round, and batch-norm statistics once at the end."""

import reprlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from shared.config.validation import check_condition
from shared.models.format import validate_tensor
from source_site.federation.serialization import Arrays


def get_parameter_arrays(network: nn.Module) -> dict[str, np.ndarray]:
    """Return CPU copies of the network's parameters by name."""
    return _copy_to_numpy(network.named_parameters())


def get_batch_norm_arrays(network: nn.Module) -> dict[str, np.ndarray]:
    """Return CPU copies of the floating-point buffers, which are the running means and variances."""
    return _copy_to_numpy((name, buffer) for name, buffer in network.named_buffers() if buffer.is_floating_point())


def validate_arrays(arrays: Arrays, expected_arrays: Arrays) -> None:
    """Raise ValueError unless `arrays` has the names and shapes of `expected_arrays`, and valid values."""
    missing_names = sorted(expected_arrays.keys() - arrays.keys())
    check_condition(not missing_names, f"missing tensors: {reprlib.repr(missing_names)}")
    unexpected_names = sorted(arrays.keys() - expected_arrays.keys())
    check_condition(not unexpected_names, f"unexpected tensors: {reprlib.repr(unexpected_names)}")
    for name, array in arrays.items():
        expected_shape = expected_arrays[name].shape
        check_condition(
            array.shape == expected_shape, f"tensor {name!r} has shape {array.shape}, expected {expected_shape}"
        )
        validate_tensor(name, array)


def load_arrays(network: nn.Module, arrays: Arrays) -> None:
    """Copy `arrays` into the network. Tensors that `arrays` omits keep their values."""
    network.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()}, strict=False)


def _copy_to_numpy(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, np.ndarray]:
    return {name: np.array(tensor.detach().cpu().numpy(), order="C") for name, tensor in tensors}
