"""Scans and label maps in memory, with their geometry in world coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from shared.io.slice_stack import SliceStack

Shape = tuple[int, ...]

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Converts the LPS+ coordinates of DICOM and ITK to the RAS+ coordinates of segbridge and NIfTI, and back."""


@dataclass(frozen=True, eq=False)
class Geometry:
    """A voxel grid in world coordinates.

    Attributes:
        shape: The voxel count along (i, j, k).
        affine: The 4×4 matrix from voxel indices (i, j, k) to RAS+ mm.
        has_physical_spacing: False for a raster image, whose spacing and orientation are only nominal.
        slice_stack: The acquired slices of a DICOM series that was resampled to this grid; otherwise None.
        nifti_fields: The qform, sform and unit fields of the NIfTI header that this grid was read from, or None.
    """

    shape: Shape
    affine: np.ndarray
    has_physical_spacing: bool = True
    slice_stack: SliceStack | None = None
    nifti_fields: Mapping[str, np.ndarray] | None = None

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size along (i, j, k), in mm."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def directions(self) -> np.ndarray:
        """Row n is the unit world vector along voxel axis n."""
        return (self.affine[:3, :3] / self.spacing).T

    def matches(self, other: "Geometry") -> bool:
        """Return whether the grids differ by no more than rounding: a tenth of a voxel at every corner."""
        if self.shape != other.shape:
            return False
        corner_indices = product(*((0, size) for size in self.shape))
        corners = np.array([(*corner, 1) for corner in corner_indices]).T
        displacements = np.linalg.solve(self.affine, other.affine @ corners) - corners
        return bool(np.abs(displacements).max() <= 0.1)


@dataclass(frozen=True, eq=False)
class Scan:
    """An image whose `voxels` are float32, (channel_count, i, j, k)."""

    voxels: np.ndarray
    geometry: Geometry


@dataclass(frozen=True, eq=False)
class LabelMap:
    """A segmentation whose `voxels` are unsigned label values, (i, j, k)."""

    voxels: np.ndarray
    geometry: Geometry

    def list_values(self) -> list[int]:
        """Return the label values that occur, in ascending order and without the background."""
        values = self.voxels.ravel(order="K")
        return np.unique(values[values > 0]).tolist()


def format_shape(shape: Shape) -> str:
    """Return text such as 512×512×90."""
    return "×".join(map(str, shape))
