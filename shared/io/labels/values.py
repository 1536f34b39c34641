"""Converting stored voxels to integer label values."""

import numpy as np

from shared.config.structure import MAX_LABEL_VALUE
from shared.errors import InputError

_ROUNDING_TOLERANCE = 0.1
_FOREGROUND_VALUE = 255
_THRESHOLD = 128
_MIN_EDGE_VALUE_COUNT = 3
_MIN_EDGE_VALUE_FRACTION = 0.75
_COMPRESSION_NOISE = 16


def round_label_values(volume: np.ndarray, title: str) -> np.ndarray:
    """Return the float array `volume`, which is overwritten, as the smallest unsigned type that holds it."""
    min_value = volume.min()
    max_value = volume.max()
    is_in_range = min_value > -_ROUNDING_TOLERANCE and max_value <= MAX_LABEL_VALUE
    if not is_in_range:
        raise InputError(
            f"{title} has values from {min_value:g} to {max_value:g}; expected whole numbers from 0 to "
            f"{MAX_LABEL_VALUE}. Export the labels again, with nearest-neighbor interpolation."
        )
    for plane in volume.T:
        rounding_errors = np.abs(plane - np.rint(plane))
        if rounding_errors.max() >= _ROUNDING_TOLERANCE:
            raise InputError(
                f"{title} has the value {plane.flat[rounding_errors.argmax()]:g}; expected whole numbers. "
                "Export the labels again, with nearest-neighbor interpolation."
            )
    return np.rint(volume, out=volume).astype(np.min_scalar_type(round(float(max_value))))


def threshold_soft_edges(values: np.ndarray, title: str) -> np.ndarray | None:
    """Return a 0/255 mask with interpolated edges as 0 and 255 only, or None if `values` is not such a mask.

    Interpolation leaves values on both sides of the threshold that form no uniform regions. The values of a
    label map such as 0/85/170/255 do form regions.

    Raises:
        InputError: Several structures have interpolated edges, so an edge value cannot be attributed to one.
    """
    if values.max() != _FOREGROUND_VALUE:
        return None
    is_intermediate = (values > 0) & (values < _FOREGROUND_VALUE)
    edge_values, voxel_counts = np.unique(values[is_intermediate], return_counts=True)
    if len(edge_values) < _MIN_EDGE_VALUE_COUNT or not edge_values[0] < _THRESHOLD <= edge_values[-1]:
        return None
    interior_counts = np.bincount(values[is_intermediate & _find_interior(values)], minlength=_FOREGROUND_VALUE)[
        edge_values
    ]
    is_region = interior_counts > 0.2 * voxel_counts
    if np.mean(interior_counts == 0) < _MIN_EDGE_VALUE_FRACTION:
        return None
    region_values = edge_values[
        is_region & (edge_values >= _COMPRESSION_NOISE) & (edge_values <= _FOREGROUND_VALUE - _COMPRESSION_NOISE)
    ]
    if len(region_values):
        raise InputError(
            f"{title} has regions of {region_values[0]} and {_FOREGROUND_VALUE} with interpolated edges, "
            f"{len(edge_values) + 1} values in all. "
            "Export the labels again, with nearest-neighbor interpolation."
        )
    return (values >= _THRESHOLD).view(np.uint8) * np.uint8(_FOREGROUND_VALUE)


def _find_interior(values: np.ndarray) -> np.ndarray:
    """Return where a voxel equals its neighbors along every axis."""
    is_interior = np.ones_like(values, bool)
    for axis in range(values.ndim):
        planes = np.moveaxis(values, axis, 0)
        is_equal = planes[1:] == planes[:-1]
        interior_planes = np.moveaxis(is_interior, axis, 0)
        interior_planes[1:] &= is_equal
        interior_planes[:-1] &= is_equal
    return is_interior
