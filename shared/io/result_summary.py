"""What an output file records about a segmentation, besides its voxels."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ResultSummary:
    """The model, quality estimate and measurements of one segmentation. Each mapping is keyed by structure name.

    Attributes:
        model_number: The model's number at this site.
        colors: The #RRGGBB display color of every structure.
        quality_score: The case's label-free score from 0 to 100, or None if it has none.
        review_reasons: Why the case needs review, in wording for clinicians. Empty if it is not flagged.
        volumes_ml: The volume of each structure.
        structure_scores: The quality score of each structure, or None if it has none.
    """

    model_number: int
    colors: Mapping[str, str]
    quality_score: float | None = None
    review_reasons: tuple[str, ...] = ()
    volumes_ml: Mapping[str, float] = field(default_factory=dict)
    structure_scores: Mapping[str, float | None] = field(default_factory=dict)

    @property
    def model_description(self) -> str:
        """The text that identifies the model in a file's header."""
        return f"segbridge model {self.model_number}"
