"""The model card, derived from a bundle's signed members."""

from dataclasses import astuple, dataclass

from protocol.bundle.manifest import CrossValidatedDice, ReleaseMetadata
from shared.models.format import ModelMetadata

_HEADINGS = ("Task", "Cohort", "Held-out Dice", "Intended use", "Limits")


@dataclass(frozen=True)
class ModelCard:
    """A human-readable description of a released model. Each field is display text."""

    task: str
    cohort: str
    held_out_dice: str
    intended_use: str
    limits: str

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata, release_metadata: ReleaseMetadata) -> "ModelCard":
        """Compose the text from a model's metadata and the terms of its release."""
        structure_names = ", ".join(structure.name for structure in metadata.plan.structures)
        site_names = ", ".join(approval.site.name for approval in release_metadata.approvals)
        return cls(
            task=f"Segments {structure_names}. Trained on {', '.join(metadata.plan.channels)} scans.",
            cohort=f"{metadata.cohort.patient_count} patients. Approved by {site_names}.",
            held_out_dice=_format_held_out_dice(metadata, release_metadata.cross_validated_dice),
            intended_use=release_metadata.intended_use,
            limits=release_metadata.limits,
        )

    def to_rows(self) -> list[tuple[str, str]]:
        """Return (heading, text) pairs in display order."""
        return list(zip(_HEADINGS, astuple(self), strict=True))


def _format_held_out_dice(metadata: ModelMetadata, cross_validated_dice: CrossValidatedDice | None) -> str:
    structure_names = [structure.name for structure in metadata.plan.structures]
    if cross_validated_dice:
        structure_dice = tuple(map(cross_validated_dice.structure_dice.get, structure_names))
        basis = f"by {cross_validated_dice.fold_count}-fold cross-validation on {cross_validated_dice.patient_count}"
    elif metadata.held_out_dice:
        structure_dice = metadata.held_out_dice.structure_dice
        basis = f"on {metadata.held_out_dice.patient_count}"
    else:
        return "Not stated: too few patients were held out."
    scores = zip(structure_names, structure_dice, strict=True)
    score_list = ", ".join(f"{name} {'withheld' if dice is None else dice}" for name, dice in scores)
    return f"{score_list}; {basis} of the source's patients. Other scanners score lower."
