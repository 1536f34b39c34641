"""The provenance of a stored model. It is never sent to another site."""

from dataclasses import dataclass, field
from typing import Any

from shared.storage.keys import stored_as

MIN_PLAUSIBLE_SCORE = 50.0
"""A model whose score is below this value probably does not apply to the scans."""


@dataclass(frozen=True)
class Candidate:
    """A model that an adaptation evaluated."""

    name: str
    mean_quality_score: float = field(metadata=stored_as("evidence"))
    """From 0 to 100, measured without labels. Higher is better."""
    disagreement_penalty: float = field(metadata=stored_as("drift"))
    """Subtracted from the score. It is nonzero only in the records of format versions 1 and 2."""
    is_selected: bool = field(metadata=stored_as("kept"))
    p_value: float | None = None
    """Of the paired test that it scores higher than the best earlier candidate. None if there was no test."""

    @property
    def score(self) -> float:
        """The value by which candidates are compared."""
        return self.mean_quality_score - self.disagreement_penalty


@dataclass(frozen=True)
class Provenance:
    """The method, inputs and settings that produced a model."""

    method: str
    """At a source, "trained" or "federated". At a target, "fetched" or the name of the adaptation method."""
    job_id: str = field(metadata=stored_as("job"))
    """A digest of the inputs and settings, or of the fetched bundle."""
    case_count: int = field(default=0, metadata=stored_as("cases"))
    parent_model_number: int | None = field(default=None, metadata=stored_as("parent"))
    """The fetched model that an adaptation started from."""
    candidates: tuple[Candidate, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that the user overrode."""
    metrics: dict[str, float] = field(default_factory=dict, metadata=stored_as("figures"))
    weights_job_id: str = field(default="", metadata=stored_as("weights_job"))
    """A digest of the inputs that determine a trained model's weights, so that a new bank needs no retraining."""
    base_model_number: int | None = None
    """The model that a fine-tuning started from. `case_count` and `candidates` then describe that model."""
    corrections_key: str = ""
    """A digest of the corrections that were accepted at the time of the fine-tuning."""
    corrected_scan_digests: tuple[str, ...] = ()
    """The scans whose corrections the model learned from."""
    corrected_patient_count: int = 0
    """How many patients those scans show. A scan without a patient ID counts as one patient."""

    @property
    def is_plausible(self) -> bool:
        """False if candidates were compared and the selected one scores below `MIN_PLAUSIBLE_SCORE`."""
        return all(candidate.score >= MIN_PLAUSIBLE_SCORE for candidate in self.candidates if candidate.is_selected)
