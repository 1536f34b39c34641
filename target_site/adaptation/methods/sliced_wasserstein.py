"""The squared sliced Wasserstein distance between two point sets of equal size."""

from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from shared.runtime.sorting import match_by_rank

_MAX_CHUNK_VALUES = 1 << 21
"""Of projected values. A larger chunk would not fit in the CPU cache, and would be newly allocated each time."""


def sample_directions(direction_count: int, feature_count: int, rng: Generator) -> Tensor:
    """Sample unit vectors uniformly, with shape (direction_count, feature_count)."""
    directions = torch.from_numpy(rng.standard_normal((direction_count, feature_count), np.float32))
    return directions / directions.norm(dim=1, keepdim=True)


def compute_sliced_wasserstein(points: Tensor, reference: Tensor, directions: Tensor) -> Tensor:
    """Return the mean, over directions, of the squared 2-Wasserstein distance between the projections.

    Only `points` gets a gradient. Shapes: (points, features), (points, features), (directions, features) -> scalar.
    """
    return _SlicedWasserstein.apply(points, reference, directions)


class _SlicedWasserstein(torch.autograd.Function):
    """The gradient has a closed form, so autograd does not record or differentiate a sort."""

    @staticmethod
    def forward(context: Any, points: Tensor, reference: Tensor, directions: Tensor) -> Tensor:
        point_columns = points.T.contiguous()
        reference_columns = reference.T.contiguous()
        squared_sum = point_columns.new_zeros(())
        gradient = torch.zeros_like(point_columns)
        chunk_size = max(torch.get_num_threads(), _MAX_CHUNK_VALUES // len(points))
        for direction_chunk in directions.split(chunk_size):
            differences = direction_chunk @ point_columns
            differences -= match_by_rank(differences, direction_chunk @ reference_columns)
            gradient.addmm_(direction_chunk.T, differences)
            squared_sum += differences.square_().sum()
        value_count = len(points) * len(directions)
        context.save_for_backward(gradient.T * (2 / value_count))
        return squared_sum / value_count

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.saved_tensors[0] * output_gradients[0], None, None
