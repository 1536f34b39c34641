"""The contents of a report. The page embeds them as JSON, so `evaluate` can add scores later without the site."""

from statistics import fmean
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from protocol.bundle.manifest import ReleaseMetadata
from shared.datasets.scan_identity import ScanIdentity
from shared.metrics.evaluation import Evaluation
from shared.models.provenance import Provenance
from shared.storage.schemas import StrictSchema
from target_site.corrections.verified_accuracy import VerifiedAccuracy
from target_site.quality.schema import CaseQuality
from target_site.report.baseline import BaselineLabelMap
from target_site.report.views import PlaneView

ReviewStatus = Literal["accepted", "corrected", "rejected", "draft", "pending", "edited"]
"""A draft and a pending import await a reader's decision. "edited" means that another program changed the file."""


class StructureLegend(StrictSchema):
    """How the report displays one structure."""

    name: str
    value: int
    color: Annotated[str, Field(alias="colour")]
    reference_volumes_ml: Annotated[tuple[float, float, float] | None, Field(alias="usual_ml")]
    """The source cohort's volumes at −2, 0 and +2 standard deviations from the mean log volume.

    The source rounds both statistics, so the page shows only `compute_reference_range`.
    """


class CaseReview(StrictSchema):
    """A reader's decision on a case, or an edit that has none yet."""

    status: ReviewStatus
    reader: str
    """Empty if unknown."""
    created_at: AwareDatetime
    volumes_ml: dict[str, float] = Field(default_factory=dict)
    """The volumes of the correction or of the edited file, for the structures that it annotates completely."""
    is_partial: bool = False
    """Whether the correction annotates only some slices or structures."""


class CaseEntry(StrictSchema):
    """One segmentation file of the output directory."""

    name: str
    file_name: Annotated[str, Field(alias="file")]
    model_number: Annotated[int, Field(alias="model")]
    quality: CaseQuality
    planes: tuple[PlaneView, ...] = ()
    identity: ScanIdentity | None = None
    """None for a scan that is not DICOM."""
    baseline: BaselineLabelMap | None = None
    """The unadapted model's result. None if the model is not adapted, or if retention or the size limit excludes it."""
    baseline_dice: dict[str, float] = Field(default_factory=dict)
    """That result's Dice by structure, against the references of `Report.scores`."""
    review: CaseReview | None = None

    @property
    def needs_review(self) -> bool:
        """Whether the result is rejected, or is flagged or has a pending import and is not yet accepted as a whole."""
        if self.review is None:
            return bool(self.quality.reasons)
        if self.review.status in ("accepted", "corrected") and not self.review.is_partial:
            return False
        return self.review.status in ("rejected", "pending") or bool(self.quality.reasons)


class Report(StrictSchema):
    """The model of the latest run, and every case of the output directory."""

    format: Literal[1] = 1
    created_at: Annotated[AwareDatetime, Field(alias="made")]
    model_number: Annotated[int, Field(alias="model")]
    provenance: Annotated[Provenance, Field(alias="origin")]
    bundle_sha256: str
    release_metadata: Annotated[ReleaseMetadata | None, Field(alias="terms")]
    """None for a source's own model. `bundle_sha256` is then its job ID, and `model_card` is empty."""
    model_card: tuple[tuple[str, str], ...]
    structures: tuple[StructureLegend, ...]
    cases: tuple[CaseEntry, ...]
    """Cases that need review first, then by ascending quality score."""
    problems: tuple[str, ...]
    scores: Evaluation | None = None
    """The comparison with reference labels, if `evaluate --report` has added one."""
    notices: tuple[str, ...] = ()
    """Warnings about the site, such as drift, which the page shows above the cases."""
    verified_accuracy: VerifiedAccuracy | None = None
    """The Dice against readers' accepted masks, over the whole site."""

    @property
    def selected_method(self) -> str:
        """The name of the selected candidate or of the only method, or "none" for a model that is not adapted."""
        if not self.provenance.parent_model_number:
            return "none"
        selected_names = (candidate.name for candidate in self.provenance.candidates if candidate.is_selected)
        return next(selected_names, self.provenance.method)

    def get_true_dice(self, case: CaseEntry) -> dict[str, float]:
        """Return the Dice of each structure against the reference labels. It is empty for a case without labels."""
        structure_scores = self.scores.cases.get(case.name, {}) if self.scores else {}
        return {name: score.dice for name, score in structure_scores.items()}

    def compute_mean_true_dice(self, case: CaseEntry) -> float | None:
        """Return the mean over structures, or None for a case without labels."""
        return _compute_mean(self.get_true_dice(case))

    def get_baseline_dice(self, case: CaseEntry) -> dict[str, float]:
        """Return the Dice of each structure before adaptation. It is empty if that was not scored."""
        return case.baseline_dice if self.scores else {}

    def compute_mean_baseline_dice(self, case: CaseEntry) -> float | None:
        """Return the mean over structures before adaptation, or None if that was not scored."""
        return _compute_mean(self.get_baseline_dice(case))


def _compute_mean(dice_by_structure: dict[str, float]) -> float | None:
    return fmean(dice_by_structure.values()) if dice_by_structure else None
