"""The configuration of reorientation, resampling and intensity normalization."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from shared.config.validation import check_condition, check_range
from shared.storage.digests import digest_schema
from shared.storage.keys import stored_as

Triple = tuple[float, float, float]
Intensity = Literal["percentiles", "window", "standard-score"]


@digest_schema("Grid", "frame spacing keep_thick_slices intensity slice_shape")
@dataclass(frozen=True)
class PreprocessingConfig:
    """How a scan is converted to a preprocessed image with axes (slice, row, column)."""

    axis_directions: tuple[Triple, Triple, Triple] = field(metadata=stored_as("frame"))
    """The world direction of each axis. The scan's nearest axes are used."""
    spacing: Triple
    """The target spacing, in mm."""
    keep_thick_slices: bool
    """Do not resample slices that are thicker than `spacing`. A 2D network gains nothing from interpolated slices."""
    intensity_normalization: Intensity = field(default="percentiles", metadata=stored_as("intensity"))
    slice_shape: tuple[int, int] | None = None
    """Resize every slice to this shape regardless of its spacing, as DDFP does."""

    def __post_init__(self) -> None:
        directions = np.array(self.axis_directions)
        check_condition(
            np.allclose(directions @ directions.T, np.eye(3), atol=0.05),
            f"axis_directions is {self.axis_directions}, expected orthonormal vectors",
        )
        for axis, spacing in enumerate(self.spacing):
            check_range(f"spacing[{axis}]", spacing, 0.001, 1000, "mm")
        for axis, side in enumerate(self.slice_shape or ()):
            check_range(f"slice_shape[{axis}]", side, 1, 4096, "pixels")
