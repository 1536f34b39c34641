"""Rasterizing closed polygons. Vertices are (vertex_count, 2) continuous pixel indices."""

from collections.abc import Sequence

import numpy as np

_ON_EDGE_PIXELS = 5e-3
_MIN_NESTED_FRACTION = 0.9


def rasterize_polygons(polygons: Sequence[np.ndarray], shape: tuple[int, int], *, use_xor: bool) -> np.ndarray:
    """Return the mask of the pixel centers inside or on `polygons`.

    A polygon inside another is a hole, and one inside a hole is an island. Polygons that only intersect are united,
    unless `use_xor` is set. A center on an edge is inside: contours traced from a mask pass through the centers of
    its border pixels, and the channel of a keyhole contour has no width.
    """
    mask = np.zeros(shape, bool)
    unique_polygons = {polygon.tobytes(): polygon for polygon in polygons}.values()
    for polygon in sorted(unique_polygons, key=_compute_area, reverse=True):
        interior = _fill_polygon(polygon, shape)
        is_hole = np.count_nonzero(mask & interior) >= _MIN_NESTED_FRACTION * np.count_nonzero(interior)
        if use_xor:
            mask ^= interior
        else:
            mask[interior] = not is_hole
    for polygon in unique_polygons:
        _mark_edge_pixels(mask, polygon)
        _mark_edge_pixels(mask.T, polygon[:, ::-1])
    return mask


def _compute_area(polygon: np.ndarray) -> float:
    x, y = polygon.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def _fill_polygon(polygon: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Apply the even-odd rule along each line of pixel centers."""
    line_indices, crossings = _intersect_lines(polygon, shape[0], margin=0.0)
    crossing_counts = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.add.at(crossing_counts, (line_indices, np.ceil(crossings).clip(0, shape[1]).astype(int)), 1)
    return (crossing_counts.cumsum(axis=1, dtype=np.uint8)[:, :-1] & 1).view(bool)


def _mark_edge_pixels(mask: np.ndarray, polygon: np.ndarray) -> None:
    line_indices, crossings = _intersect_lines(polygon, len(mask), margin=_ON_EDGE_PIXELS)
    nearest = crossings.round().astype(int)
    is_on_edge = (np.abs(crossings - nearest) < _ON_EDGE_PIXELS) & (nearest >= 0) & (nearest < mask.shape[1])
    mask[line_indices[is_on_edge], nearest[is_on_edge]] = True


def _intersect_lines(polygon: np.ndarray, line_count: int, *, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Return where edges cross the lines x = 0, 1, ...: the x and the y of each crossing.

    An edge includes its lower end and excludes its upper end, after both are extended by `margin`.
    """
    x, y = polygon.T
    next_x, next_y = np.roll(polygon, -1, axis=0).T
    first_lines = np.ceil(np.minimum(x, next_x) - margin).clip(0, line_count).astype(int)
    line_counts = np.ceil(np.maximum(x, next_x) + margin).clip(0, line_count).astype(int) - first_lines
    edges = np.repeat(np.arange(len(polygon)), line_counts)
    line_indices = first_lines[edges] + np.arange(len(edges)) - (line_counts.cumsum() - line_counts)[edges]
    widths = np.where(next_x == x, np.inf, next_x - x)
    fractions = ((line_indices - x[edges]) / widths[edges]).clip(0, 1)
    return line_indices, y[edges] + fractions * (next_y - y)[edges]
