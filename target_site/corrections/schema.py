"""The stored description of a reader's decision or edit."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AwareDatetime, Field, NonNegativeInt, model_validator

from shared.storage.schemas import StrictSchema
from target_site.quality.schema import CaseQuality

RevisionStatus = Literal["accepted", "rejected", "edited", "pending"]
"""Only an accepted mask is a reference label. An edited one is a draft, and a pending one awaits a reader."""
RevisionOrigin = Literal["viewer", "file", "pacs"]
SelectionMethod = Literal["suggested", "random", "reader"]
MaskDigest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Coverage(StrictSchema):
    """The part of a scan that a mask describes. The default is all of it.

    Attributes:
        structures: The names of the annotated structures. None means all.
        slice_axis: The voxel axis, of (i, j, k), that `slice_indices` refers to.
        slice_indices: The annotated slices. None means all.
    """

    structures: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    slice_axis: Annotated[int, Field(ge=0, le=2)] = 2
    slice_indices: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None

    def build_slice_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a read-only boolean array of `shape` that is true on the annotated slices."""
        is_annotated = np.full(shape[self.slice_axis], self.slice_indices is None)
        is_annotated[list(self.slice_indices or ())] = True
        other_axes = tuple(axis for axis in range(3) if axis != self.slice_axis)
        return np.broadcast_to(np.expand_dims(is_annotated, other_axes), shape)


class PredictionRecord(StrictSchema):
    """The model output that a revision corrects."""

    model_number: int
    mask_digest: MaskDigest
    quality: CaseQuality | None = None


class Revision(StrictSchema):
    """One immutable entry in the history of a scan.

    Attributes:
        scan_digest: `Case.compute_digest` of the unlabeled scan, which is also `Job.scan_digest`.
        number: The position in the scan's history, from 1.
        reader: The name of the person who decided. Empty only for a pending revision.
        selection_method: How the case came to be reviewed.
        label_values: The voxel value of each structure in the masks, by name.
        mask_digest: Identifies the mask. None for a rejection of a scan that has no mask.
        ignored_mask_digest: Identifies the voxels that a label file marked as not annotated, if there are any.
        volumes_ml: The volumes of the mask. Empty for a 2D raster image.
        dice: The prediction's Dice against the mask within `coverage`, for each structure that either contains.
    """

    format: Literal[1] = 1
    scan_digest: str
    number: int
    case_name: str
    created_at: AwareDatetime
    status: RevisionStatus
    reader: Annotated[str, Field(max_length=200)]
    origin: RevisionOrigin
    selection_method: SelectionMethod
    label_values: dict[str, int]
    mask_digest: MaskDigest | None
    ignored_mask_digest: MaskDigest | None = None
    coverage: Coverage
    volumes_ml: dict[str, float]
    prediction: PredictionRecord | None
    dice: dict[str, float]

    @model_validator(mode="after")
    def _check_reader(self) -> Self:
        if not self.reader.isprintable() or not (self.reader.strip() or self.status == "pending"):
            raise ValueError(f"reader is {self.reader!r}, expected a name of printable characters")
        return self

    @property
    def is_modified(self) -> bool:
        """Whether the mask differs from the prediction."""
        return self.mask_digest is not None and self.mask_digest != (self.prediction and self.prediction.mask_digest)

    @property
    def is_complete(self) -> bool:
        """Whether the mask describes every voxel and structure."""
        coverage = self.coverage
        return coverage.structures is None and coverage.slice_indices is None and self.ignored_mask_digest is None

    @property
    def mean_dice(self) -> float | None:
        """The mean of `dice` over structures, or None if it is empty."""
        return sum(self.dice.values()) / len(self.dice) if self.dice else None
