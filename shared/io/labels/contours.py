"""Tracing a 2D mask into polygons that enclose exactly its pixels."""

import numpy as np
from scipy import ndimage

# The four directions of travel. An edge in direction d has its pixel on the side of direction d + 1.
_STEPS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
_EDGE_STARTS = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return a (vertex_count, 2) polygon in pixel indices for each 4-connected component of an (x, y) mask.

    The polygons follow the pixels' edges, so no pixel center is on one, and their area is the mask's. Each hole is
    joined to its polygon by a keyhole channel of zero width (PS3.3 C.8.8.6.3). The polygons therefore do not overlap,
    and a reader gets the same mask whether it combines them by union or by exclusive or.
    """
    if not mask.any():
        return []
    (region,) = ndimage.find_objects(mask.astype(np.uint8))
    offset = np.array([axis_range.start for axis_range in region]) - 1
    padded = np.pad(mask[region], 1)
    has_edge = np.stack([padded & ~np.roll(padded, _STEPS[(direction + 1) % 4], (0, 1)) for direction in range(4)])
    _add_keyhole_channels(has_edge, padded)

    directions, *pixel_indices = np.nonzero(has_edge)
    pixels = np.transpose(pixel_indices)
    successors = _find_successors(has_edge, directions, pixels)
    polygons = []
    for cycle in _list_cycles(successors.tolist()):
        cycle_directions = directions[cycle]
        is_corner = cycle_directions != np.roll(cycle_directions, 1)
        polygons.append((pixels[cycle] + _EDGE_STARTS[cycle_directions])[is_corner] + offset)
    return polygons


def _add_keyhole_channels(has_edge: np.ndarray, mask: np.ndarray) -> None:
    """Add two opposite edges from each hole's first pixel in row order, along -x to the next boundary.

    That boundary's background starts earlier in row order, so the channels form no cycle and split no component.
    """
    background, _ = ndimage.label(~mask, np.ones((3, 3)))
    for label, (_, row_range) in enumerate(ndimage.find_objects(background)[1:], start=2):
        row = row_range.start
        stop = np.argmax(background[:, row] == label)
        start = np.flatnonzero(~(mask[:stop, row] & mask[:stop, row - 1]))[-1] + 1
        has_edge[0, start:stop, row] = True
        has_edge[2, start:stop, row - 1] = True


def _find_successors(has_edge: np.ndarray, directions: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the index of each edge's next edge: a turn around its pixel, else straight on, else a turn away."""
    inward = (directions + 1) % 4
    outward = (directions - 1) % 4
    next_pixels = pixels + _STEPS[directions]
    candidates = [(inward, pixels), (directions, next_pixels), (outward, next_pixels + _STEPS[outward])]
    flat_indices = [np.ravel_multi_index((direction, *pixel.T), has_edge.shape) for direction, pixel in candidates]
    selected = np.select([has_edge.ravel()[indices] for indices in flat_indices], flat_indices)
    return np.searchsorted(np.flatnonzero(has_edge), selected)


def _list_cycles(successors: list[int]) -> list[list[int]]:
    is_visited = [False] * len(successors)
    cycles = []
    for index in range(len(successors)):
        cycle = []
        while not is_visited[index]:
            is_visited[index] = True
            cycle.append(index)
            index = successors[index]
        if cycle:
            cycles.append(cycle)
    return cycles
