"""The stored quality estimate of one case."""

from pydantic import Field

from shared.storage.schemas import StrictSchema

CASE_REVIEW_DICE = 77.5
"""A case whose expected Dice is lower is flagged. It is midway between a poor result, 70, and a good one, 85."""


class DiceEstimate(StrictSchema):
    """An expected Dice and its 80% prediction interval, from 0 to 100."""

    value: float
    lower: float
    upper: float


class CaseQuality(StrictSchema):
    """Label-free quality scores from 0 to 100. They estimate Dice only if `expected_dice` is set."""

    score: float | None
    structures: dict[str, float | None]
    """None for a structure that was not found and that patients may lack."""
    volumes_ml: dict[str, float]
    """Empty for a 2D raster image, which has no physical spacing."""
    reasons: tuple[str, ...]
    """Why the case needs review, if it does."""
    removed_ml: dict[str, float] = Field(default_factory=dict)
    """The volume that post-processing removed from each structure. Empty if it was not measured."""
    expected_dice: DiceEstimate | None = None
    """The estimate of the mean over structures. None if the model has no calibration."""
    structure_expected_dice: dict[str, DiceEstimate] = Field(default_factory=dict)
    """Empty if the model has no calibration. It omits a structure that was not found and that patients may lack."""
    source_expected_dice: DiceEstimate | None = None
    """`expected_dice` before this site's corrections recalibrated it. None if they did not."""
    source_structure_expected_dice: dict[str, DiceEstimate] = Field(default_factory=dict)
    """Likewise for `structure_expected_dice`."""
