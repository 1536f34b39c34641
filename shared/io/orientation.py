"""Permuting and flipping a volume's axes to align them with reference directions, without interpolation."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
from numpy.typing import ArrayLike

from shared.errors import InputError
from shared.io.scan import Geometry, format_shape


@dataclass(frozen=True)
class Orientation:
    """One of the 48 combinations of an axis permutation and axis flips.

    Attributes:
        order: The input axis that becomes each output axis.
        flipped_axes: The output axes that are reversed.
    """

    axis_order: tuple[int, ...]
    flipped_axes: tuple[int, ...]

    @classmethod
    def from_geometry(cls, geometry: Geometry, reference_directions: ArrayLike) -> "Orientation":
        """Return the orientation that best aligns the axes of `geometry` with the rows of `reference_directions`."""
        cosines = np.asarray(reference_directions) @ geometry.directions.T
        order = max(permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum())
        return cls(order, tuple(axis for axis in range(3) if cosines[axis, order[axis]] < 0))

    def apply(self, volume: np.ndarray) -> np.ndarray:
        """Return a reoriented view of the 3D array `volume`."""
        return np.flip(volume.transpose(self.axis_order), self.flipped_axes)

    def apply_inverse(self, volume: np.ndarray) -> np.ndarray:
        """Return a view of a reoriented `volume` in its original orientation."""
        return np.flip(volume, self.flipped_axes).transpose(np.argsort(self.axis_order))

    def transform_geometry(self, geometry: Geometry) -> Geometry:
        """Return the geometry that a volume has after `apply`."""
        shape = tuple(geometry.shape[axis] for axis in self.axis_order)
        affine = geometry.affine[:, [*self.axis_order, 3]]
        for axis in self.flipped_axes:
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return Geometry(shape, affine, geometry.has_physical_spacing)


def reorient_to_reference(
    volume: np.ndarray, geometry: Geometry, reference_geometry: Geometry, *, names: tuple[str, str]
) -> np.ndarray:
    """Return `volume`, which lies on `geometry`, in the axis order of `reference_geometry`.

    Args:
        volume: A 3D array.
        geometry: Its grid.
        reference_geometry: The same grid, in any of the 48 orientations.
        names: How an error message names the volume and the reference.

    Raises:
        InputError: The two grids have different voxels in world coordinates.
    """
    orientation = Orientation.from_geometry(geometry, reference_geometry.directions)
    reoriented = orientation.transform_geometry(geometry)
    if reoriented.matches(reference_geometry):
        return orientation.apply(volume)
    name, reference_name = names
    if reoriented.shape != reference_geometry.shape:
        cause = (
            f"{name} is {format_shape(reoriented.shape)} "
            f"but {reference_name} is {format_shape(reference_geometry.shape)}"
        )
    else:
        cause = (
            f"{name} and {reference_name} differ in spacing, origin or direction: "
            f"got the affine {_format_affine(reoriented)}, expected {_format_affine(reference_geometry)}"
        )
    raise InputError(
        f"{cause}. Export {name} again on the grid of {reference_name}, or remove the case from the directory."
    )


def _format_affine(geometry: Geometry) -> str:
    rows = (" ".join(f"{value:zg}" for value in row) for row in geometry.affine[:3].round(3))
    return f"[{'; '.join(rows)}]"
