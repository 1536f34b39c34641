"""Sorting along the last axis. On a CPU it uses NumPy, whose sorts use vector instructions while torch's do not."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

_MAX_SINGLE_THREAD_ROW_LENGTH = 10_000


def sort_ascending(values: Tensor) -> Tensor:
    """Return a sorted copy of `values`, which must not require a gradient."""
    return values.sort().values if values.is_cuda else torch.from_numpy(np.sort(values.numpy()))


def match_by_rank(values: Tensor, reference_values: Tensor) -> Tensor:
    """Reorder each row of `reference_values` in place to have the ranks of that row of `values`, and return it."""
    if values.is_cuda:
        return reference_values.scatter_(1, values.argsort(), sort_ascending(reference_values))
    column_indices = np.arange(values.shape[1])

    def reorder_row(value_bits: np.ndarray, reference_row: np.ndarray) -> None:
        # Sorting keys with the value in the high bits and its index in the low bits is several times faster than
        # argsort. The XOR maps the bits of a float32 to an int32 that has the same order.
        keys = np.left_shift(value_bits ^ ((value_bits >> 31) & 0x7FFFFFFF), 32, dtype=np.int64)
        keys |= column_indices
        keys.sort()
        keys &= 0xFFFFFFFF
        reference_row[keys] = np.sort(reference_row)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        map_rows = pool.map if len(column_indices) > _MAX_SINGLE_THREAD_ROW_LENGTH else map
        list(map_rows(reorder_row, values.float().numpy().view(np.int32), reference_values.numpy()))
    return reference_values
