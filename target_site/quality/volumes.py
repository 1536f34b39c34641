"""Volumes of a result on the scan's native grid: what it contains, and what post-processing removed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shared.io.scan import Geometry
from shared.postprocessing.masks import count_voxels_by_class

_NEGLIGIBLE_FRACTION = 0.01
_MAX_NEGLIGIBLE_ML = 5.0


@dataclass(frozen=True, eq=False)
class StructureVolumes:
    """One value for each structure, in the plan's order."""

    kept_ml: np.ndarray
    removed_ml: np.ndarray
    has_physical_spacing: bool = True
    """False for a 2D raster image, whose volumes are nominal and must not be reported."""

    @classmethod
    def from_label_maps(
        cls, raw: np.ndarray, postprocessed: np.ndarray, geometry: Geometry, structure_count: int
    ) -> "StructureVolumes":
        """Measure the class indices before and after post-processing, both on the grid of `geometry`."""
        voxel_ml = abs(np.linalg.det(geometry.affine)) / 1000
        kept_counts = count_voxels_by_class(postprocessed, structure_count)
        removed_counts = count_voxels_by_class(raw, structure_count) - kept_counts
        return cls(kept_counts * voxel_ml, removed_counts * voxel_ml, geometry.has_physical_spacing)

    def tabulate(self, names: Sequence[str], volumes_ml: np.ndarray) -> dict[str, float]:
        """Return `volumes_ml` by structure name, or nothing if the image has no physical spacing."""
        return dict(zip(names, volumes_ml.round(3).tolist(), strict=True)) if self.has_physical_spacing else {}

    def describe_removals(self, names: Sequence[str]) -> list[str]:
        """Return a review reason for each structure that lost more than 1% of its kept volume, or more than 5 mL."""
        reasons = []
        for name, kept_ml, removed_ml in zip(names, self.kept_ml, self.removed_ml, strict=True):
            if removed_ml > _NEGLIGIBLE_FRACTION * kept_ml or (
                self.has_physical_spacing and removed_ml > _MAX_NEGLIGIBLE_ML
            ):
                amount = f"{_format_volume(removed_ml)} mL"
                if not self.has_physical_spacing:
                    amount = f"{removed_ml / (kept_ml + removed_ml):.0%} of its area"
                reasons.append(f"{name} had {amount} removed by post-processing")
        return reasons


def _format_volume(volume_ml: float) -> str:
    return f"{volume_ml:.0f}" if volume_ml >= 10 else f"{volume_ml:.2g}"
