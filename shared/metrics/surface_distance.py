"""Exact distances between the surfaces of two masks.

Masks are boolean, in C order, and have an empty margin of `MASK_PADDING` voxels.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from shared.runtime.threads import get_thread_count

MASK_PADDING = 4

_NEIGHBOR_OFFSETS = np.argwhere(np.ones((2 * MASK_PADDING + 1,) * 3)) - MASK_PADDING
_COMPACTION_INTERVAL = 12
"""The number of neighbors after which the resolved query voxels are removed."""
_MAX_BATCHED_QUERY_COUNT = 64
"""Up to this many query voxels, all remaining neighbors are read in one call."""
_MAX_BRUTE_FORCE_QUERY_COUNT = 8
"""Up to this many query voxels, comparing them with the whole surface costs less than building a k-d tree."""


def extract_surface(mask: np.ndarray, axes: list[int]) -> np.ndarray:
    """Return the voxels of `mask` that have a background face neighbor along one of `axes`."""
    flat_mask = mask.ravel()
    interior = flat_mask.copy()
    for axis in axes:
        stride = mask.strides[axis]
        interior[stride:] &= flat_mask[:-stride]
        interior[:-stride] &= flat_mask[stride:]
    return (flat_mask ^ interior).reshape(mask.shape) if axes else mask


def compute_surface_distances(
    first: np.ndarray, second: np.ndarray, axis_vectors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances in mm from each voxel of `first` to the surface `second`, and the reverse, ascending.

    Column i of the (3, 3) `axis_vectors` is the displacement in mm of one voxel along axis i.
    """
    neighbor_distances = np.linalg.norm(_NEIGHBOR_OFFSETS @ axis_vectors.T, axis=1)
    # Within this radius, no voxel outside the cube of neighbors can be nearer than one inside.
    radius = (MASK_PADDING + 1) / np.linalg.norm(np.linalg.inv(axis_vectors), axis=1).max()
    neighbor_order = np.argsort(neighbor_distances)[: np.count_nonzero(neighbor_distances < radius)]
    flat_offsets = _NEIGHBOR_OFFSETS[neighbor_order] @ first.strides
    sorted_distances = neighbor_distances[neighbor_order]

    def compute_directed_distances(
        query_indices: np.ndarray, surface: np.ndarray, surface_indices: np.ndarray
    ) -> np.ndarray:
        """Search each query voxel's neighbors first, which resolves most of them, and the surface for the rest."""
        counts, remaining_indices = _count_nearest_neighbors(query_indices, surface.ravel(), flat_offsets)
        distances = sorted_distances.repeat(counts)
        if not len(remaining_indices):
            return distances
        points = (_convert_to_mm(indices, surface, axis_vectors) for indices in (remaining_indices, surface_indices))
        return np.concatenate([distances, np.sort(_compute_nearest_distances(*points))])

    first_indices = np.flatnonzero(first)
    second_indices = np.flatnonzero(second)
    return (
        compute_directed_distances(first_indices, second, second_indices),
        compute_directed_distances(second_indices, first, first_indices),
    )


def _count_nearest_neighbors(
    query_indices: np.ndarray, surface: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return for how many query voxels each offset is the first to reach the flat `surface`, and the other voxels."""
    remaining_counts = [len(query_indices)]  # Before the first offset, and after each one.
    # With these, a shifted view of `surface` replaces an addition to every index.
    origin = offsets.min()
    view_starts = offsets - origin
    indices = query_indices + origin
    start = 0
    while start < len(offsets) and len(indices) > _MAX_BATCHED_QUERY_COUNT:
        is_resolved = np.zeros(len(indices), bool)
        for view_start in view_starts[start : start + _COMPACTION_INTERVAL].tolist():
            is_resolved |= surface[view_start:].take(indices)
            remaining_counts.append(len(indices) - int(np.count_nonzero(is_resolved)))
        indices = indices.take((~is_resolved).nonzero()[0])
        start += _COMPACTION_INTERVAL
    counts = np.zeros(len(offsets), int)
    counts[:start] = -np.diff(remaining_counts)
    if start < len(offsets) and len(indices):
        is_surface = surface.take(indices[:, None] + view_starts[start:])
        is_resolved = is_surface.any(axis=1)
        counts[start:] = np.bincount(is_surface.argmax(axis=1)[is_resolved], minlength=len(offsets) - start)
        indices = indices[~is_resolved]
    return counts, indices - origin


def _convert_to_mm(flat_indices: np.ndarray, mask: np.ndarray, axis_vectors: np.ndarray) -> np.ndarray:
    """Return (voxels, 3) positions. Division by a scalar is several times faster than `np.unravel_index`."""
    coordinates = np.empty((3, len(flat_indices)))
    for axis, stride in enumerate(mask.strides):
        coordinates[axis] = quotients = flat_indices // stride
        flat_indices = flat_indices - quotients * stride
    return coordinates.T @ axis_vectors.T


def _compute_nearest_distances(query_points: np.ndarray, surface_points: np.ndarray) -> np.ndarray:
    if len(query_points) <= _MAX_BRUTE_FORCE_QUERY_COUNT:
        return np.sqrt(cdist(query_points, surface_points, "sqeuclidean").min(axis=1))
    # For few queries, large leaves save more time in building the tree than they cost in searching it.
    leaf_size = max(16, len(surface_points) // len(query_points))
    tree = KDTree(surface_points, leaf_size, balanced_tree=False, compact_nodes=False)
    return tree.query(query_points, workers=get_thread_count() if len(query_points) > 1000 else 1)[0]
