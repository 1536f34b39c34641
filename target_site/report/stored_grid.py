"""A voxel grid as JSON."""

from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from shared.io.scan import Geometry
from shared.storage.schemas import StrictSchema

VolumeShape = Annotated[tuple[PositiveInt, ...], Field(min_length=3, max_length=3)]
_AffineRow = tuple[float, float, float, float]


class StoredGrid(StrictSchema):
    """The attributes of a `Geometry` that locate its voxels."""

    shape: VolumeShape
    affine: tuple[_AffineRow, _AffineRow, _AffineRow, _AffineRow]
    has_physical_spacing: bool

    @staticmethod
    def from_geometry(geometry: Geometry) -> "StoredGrid":
        """Return the grid of `geometry`, without its acquired slices or NIfTI fields."""
        return StoredGrid(
            shape=geometry.shape, affine=geometry.affine.tolist(), has_physical_spacing=geometry.has_physical_spacing
        )

    def to_geometry(self) -> Geometry:
        """Return the grid as a `Geometry`."""
        return Geometry(self.shape, np.array(self.affine), self.has_physical_spacing)
