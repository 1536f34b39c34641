"""Run-length encoding of label maps, in which masks and edits travel between the server and the viewer.

A run is a start index, a length and a class index. Indices count voxels in C order on the display axes.
"""

from collections.abc import Sequence

import numpy as np

from shared.errors import InputError


def convert_to_class_indices(voxels: np.ndarray, label_values: Sequence[int]) -> np.ndarray:
    """Return the position of each voxel's value in `label_values`, which starts with the background, as uint8."""
    lookup_table = np.zeros(max(label_values) + 1, np.uint8)
    lookup_table[list(label_values)] = range(len(label_values))
    return lookup_table[voxels]


def encode_runs(voxels: np.ndarray, label_values: Sequence[int]) -> np.ndarray:
    """Return the foreground of an array of label values as (run_count, 3)."""
    values = voxels.ravel()
    starts = np.r_[0, np.flatnonzero(values[1:] != values[:-1]) + 1]
    lengths = np.diff(starts, append=len(values))
    runs = np.stack([starts, lengths, convert_to_class_indices(values[starts], label_values)], axis=1)
    return runs[runs[:, 2] > 0]


def apply_runs(voxels: np.ndarray, flat_runs: Sequence[int], label_values: Sequence[int]) -> np.ndarray:
    """Return a copy of an array of label values, with the voxels of each run set to its class's label value.

    Raises:
        InputError: The runs are not ascending, disjoint and inside the array, or name an unknown class.
    """
    if len(flat_runs) % 3:
        raise InputError(f"runs has {len(flat_runs)} numbers, expected a multiple of 3.")
    output = np.array(voxels, np.min_scalar_type(max(label_values)), order="C")
    values = output.reshape(-1)
    previous_end = 0
    for start, length, class_index in zip(flat_runs[::3], flat_runs[1::3], flat_runs[2::3], strict=True):
        if not (previous_end <= start < start + length <= len(values) and 0 <= class_index < len(label_values)):
            raise InputError(
                f"runs contains {[start, length, class_index]}, expected voxels from {previous_end} to "
                f"{len(values) - 1} and a class index below {len(label_values)}."
            )
        previous_end = start + length
        values[start:previous_end] = label_values[class_index]
    return output


def locate_run_centers(runs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the (run_count, 3) position of the middle voxel of each run."""
    return np.stack(np.unravel_index(runs[:, 0] + runs[:, 1] // 2, shape), axis=1)
