"""The acquired slices of a series with gantry tilt or uneven gaps, and their mapping to a regular grid."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

_TOLERANCE_VOXELS = 1e-3
_MAX_UPSAMPLING_FACTOR = 4


@dataclass(frozen=True, eq=False)
class SliceStack:
    """Parallel slices of one size at arbitrary positions.

    The regular grid has the slices' row and column vectors, and their normal as its third axis. It runs from the
    first slice to the last, and contains every slice. All patient coordinates are RAS+ mm.

    Attributes:
        shape: (column_count, row_count, slice_count) of an array on the acquired slices.
        origins: (slice_count, 3) center of each slice's first pixel, in ascending order along `normal`.
        pixel_steps: (2, 3) vectors from one column to the next, and from one row to the next.
    """

    shape: tuple[int, ...]
    origins: np.ndarray
    pixel_steps: np.ndarray

    @cached_property
    def normal(self) -> np.ndarray:
        """The unit vector perpendicular to the slices."""
        normal = np.cross(*self.pixel_steps)
        return normal / np.linalg.norm(normal)

    @cached_property
    def positions_mm(self) -> np.ndarray:
        """The distance of each slice from the first, along `normal`."""
        return (self.origins - self.origins[0]) @ self.normal

    @property
    def thicknesses_mm(self) -> np.ndarray:
        """The thickness that each slice represents: half of the gap on either side of it."""
        return np.gradient(self.positions_mm)

    @cached_property
    def grid_shape(self) -> tuple[int, ...]:
        """The shape of the regular grid. Its slice spacing is the smallest gap, but at least a quarter of the mean."""
        gaps = np.diff(self.positions_mm)
        if np.abs(self.positions_mm / gaps.mean() - np.arange(self.shape[2])).max() <= 0.1:
            slice_count = self.shape[2]
        else:
            spacing = max(gaps.min(), gaps.mean() / _MAX_UPSAMPLING_FACTOR)
            slice_count = math.ceil(self.positions_mm[-1] / spacing - 0.1) + 1
        column_count, row_count = (self._grid_offsets.round().max(axis=0) + self.shape[:2]).astype(int).tolist()
        return column_count, row_count, slice_count

    @cached_property
    def grid_affine(self) -> np.ndarray:
        """The 4×4 matrix from the regular grid's voxel indices to patient coordinates."""
        affine = self.get_slice_affine(0)
        affine[:3, 2] = self.normal * self._grid_positions_mm[1]
        affine[:3, 3] -= self._grid_offsets[0] @ self.pixel_steps
        return affine

    def get_slice_affine(self, slice_index: int) -> np.ndarray:
        """Return the 4×4 matrix from (column, row, 0) in one acquired slice to patient coordinates."""
        affine = np.eye(4)
        affine[:3] = np.c_[
            self.pixel_steps.T, self.normal * self.thicknesses_mm[slice_index], self.origins[slice_index]
        ]
        return affine

    def locate_points(self, points: np.ndarray) -> np.ndarray:
        """Convert (point_count, 3) patient coordinates to continuous (column, row, slice) indices.

        Column and row refer to the nearest acquired slice. The slice index is an integer for a point in a slice's
        plane, and is extrapolated beyond the first and last slice.
        """
        positions = (points - self.origins[0]) @ self.normal
        slice_indices = self._compute_slice_indices(positions)
        origins = self.origins[slice_indices.round().clip(0, self.shape[2] - 1).astype(int)]
        return np.c_[(points - origins) @ np.linalg.pinv(self.pixel_steps), slice_indices]

    def resample_labels_to_grid(self, labels: np.ndarray) -> np.ndarray:
        """Resample an array of `shape` to `grid_shape` by nearest neighbor. Voxels outside the slices are 0.

        A grid slice midway between two acquired slices takes half from each. Always choosing the same side would
        shift the thick slices against the thin ones, and so change volumes.
        """

        def align_slice(slice_index: int) -> np.ndarray:
            aligned = np.zeros(self.grid_shape[:2], labels.dtype)
            aligned[self._get_grid_region(slice_index)] = labels[..., slice_index]
            return aligned

        resampled = np.empty(self.grid_shape, labels.dtype, order="F")
        slice_indices = self._compute_slice_indices(self._grid_positions_mm)
        neighbor_indices = np.c_[_round_indices(slice_indices), -_round_indices(-slice_indices)]
        for grid_index, (lower, upper) in enumerate(neighbor_indices):
            is_midway = self.positions_mm[upper] - self.positions_mm[lower] > 1.5 * self._grid_positions_mm[1]
            aligned = align_slice(lower)
            resampled[..., grid_index] = _blend_labels(aligned, align_slice(upper)) if is_midway else aligned
        return resampled

    def resample_labels_to_slices(self, labels: np.ndarray) -> np.ndarray:
        """Resample an array of `grid_shape` to `shape` by nearest neighbor."""
        resampled = np.empty(self.shape, labels.dtype, order="F")
        # Ties round up here and down in the other direction, so that a round trip returns each slice.
        grid_indices = -_round_indices(-self.positions_mm / self._grid_positions_mm[1])
        for slice_index, grid_index in enumerate(grid_indices):
            resampled[..., slice_index] = labels[*self._get_grid_region(slice_index), grid_index]
        return resampled

    def resample_image_to_grid(self, image: np.ndarray) -> np.ndarray:
        """Resample a float32 array of `shape` to `grid_shape` by linear interpolation.

        Voxels outside the slices are NaN, which intensity normalization excludes. NaN is not propagated.
        """

        @lru_cache(maxsize=2)
        def align_slice(slice_index: int) -> np.ndarray:
            pixels = image[..., slice_index]
            offset = self._grid_offsets[slice_index]
            for axis, shift in enumerate(offset - offset.round()):
                neighbor_indices = np.arange(pixels.shape[axis]) - int(np.sign(shift))
                pixels = _interpolate(pixels, pixels.take(neighbor_indices, axis, mode="clip"), abs(shift))
            aligned = np.full(self.grid_shape[:2], np.nan, np.float32)
            aligned[self._get_grid_region(slice_index)] = pixels
            return aligned

        resampled = np.empty(self.grid_shape, np.float32, order="F")
        slice_indices = self._compute_slice_indices(self._grid_positions_mm)
        for grid_index, nearest_index in enumerate(_round_indices(slice_indices)):
            distance = slice_indices[grid_index] - nearest_index
            neighbor_index = np.clip(nearest_index + int(np.sign(distance)), 0, self.shape[2] - 1)
            resampled[..., grid_index] = _interpolate(
                align_slice(nearest_index), align_slice(neighbor_index), abs(distance)
            )
        return resampled

    @cached_property
    def _grid_offsets(self) -> np.ndarray:
        """(slice_count, 2) continuous grid column and row of each slice's first pixel."""
        offsets = (self.origins - self.origins[0]) @ np.linalg.pinv(self.pixel_steps)
        return offsets - offsets.round().min(axis=0)

    @property
    def _grid_positions_mm(self) -> np.ndarray:
        return np.linspace(0, self.positions_mm[-1], self.grid_shape[2])

    def _get_grid_region(self, slice_index: int) -> tuple[slice, slice]:
        column, row = self._grid_offsets[slice_index].round().astype(int)
        return slice(column, column + self.shape[0]), slice(row, row + self.shape[1])

    def _compute_slice_indices(self, positions_mm: np.ndarray) -> np.ndarray:
        lower = (np.searchsorted(self.positions_mm, positions_mm) - 1).clip(0, self.shape[2] - 2)
        return lower + (positions_mm - self.positions_mm[lower]) / np.diff(self.positions_mm)[lower]


def _round_indices(indices: np.ndarray) -> np.ndarray:
    """Round to the nearest integer. A tie rounds down, regardless of rounding errors in the header's positions."""
    return np.floor(indices + 0.5 - _TOLERANCE_VOXELS).astype(int)


def _blend_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the 2D label array midway between two others, in which each label has the mean of its two areas."""
    blended = first.copy()
    differs = first != second
    if not differs.any():
        return blended
    # Where the labels differ, a pixel takes the label that it lies deeper within.
    preference = _compute_boundary_distance(first) - _compute_boundary_distance(second)
    for first_label, second_label in np.unique(np.c_[first[differs], second[differs]], axis=0):
        indices = np.flatnonzero((first == first_label) & (second == second_label))
        blended.flat[indices[np.argsort(preference.flat[indices])[: len(indices) // 2]]] = second_label
    return blended


def _compute_boundary_distance(labels: np.ndarray) -> np.ndarray:
    from scipy import ndimage  # Slow to import.

    is_interior = ndimage.minimum_filter(labels, 3) == ndimage.maximum_filter(labels, 3)
    return np.zeros(labels.shape) if is_interior.all() else ndimage.distance_transform_edt(is_interior)


def _interpolate(nearest: np.ndarray, neighbor: np.ndarray, neighbor_weight: float) -> np.ndarray:
    if neighbor_weight < _TOLERANCE_VOXELS:
        return nearest
    return np.where(np.isnan(neighbor), nearest, nearest + np.float32(neighbor_weight) * (neighbor - nearest))
