"""A model's true Dice at this site, measured on the corrections that it had not learned from."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from shared.metrics.confidence_interval import compute_dice_interval
from shared.metrics.segmentation import SegmentationMetrics
from shared.models.store import ModelStore
from target_site.corrections.schema import Revision, SelectionMethod
from target_site.corrections.store import CorrectionStore

_SELECTION_PHRASES: dict[SelectionMethod, str] = {
    "random": "chosen at random",
    "suggested": "suggested as uncertain",
    "reader": "chosen by a reader",
}


@dataclass(frozen=True)
class VerifiedAccuracy:
    """The agreement of one model's outputs with readers' accepted masks. The attribute names are the `--json` keys.

    Attributes:
        model_number: The model that was measured. It can be earlier than the one that was asked for.
        case_count: The accepted cases that the model had not learned from.
        mean_dice: The mean over cases and structures, from 0 to 100.
        interval: The 95% confidence interval of `mean_dice`. None for one case.
        structure_dice: The mean over cases, by structure name.
        selection_counts: How many of the cases were "suggested", "random" or chosen by the "reader".
        unmodified_count: How many were accepted without an edit, and so count as 100.
        partial_count: How many were annotated on only some slices or structures, and are scored on those.
        rejected_count: The further outputs of the model that were rejected without a correction, and have no Dice.
    """

    model_number: int
    case_count: int
    mean_dice: float
    interval: tuple[float, float] | None
    structure_dice: dict[str, float]
    selection_counts: dict[str, int]
    unmodified_count: int
    partial_count: int
    rejected_count: int

    def describe_result(self) -> str:
        """Return one sentence with the Dice, its interval, the model and the case count."""
        interval = "95% interval {:.1f} to {:.1f}".format(*self.interval) if self.interval else "no interval"
        cases = "1 reviewed case" if self.case_count == 1 else f"{self.case_count} reviewed cases"
        return (
            f"Model {self.model_number} has a Dice of {self.mean_dice:.1f} ({interval}) "
            f"on {cases} that it had not learned from."
        )

    def describe_selection(self) -> str:
        """Return sentences that say how the cases were chosen, and how that biases the result."""
        counts = self.selection_counts
        phrases = (f"{counts[method]} {phrase}" for method, phrase in _SELECTION_PHRASES.items() if method in counts)
        sentences = [f"Cases: {', '.join(phrases)}."]
        if counts.keys() != {"random"}:
            sentences.append("Only cases chosen at random represent all of the site's scans.")
        if self.unmodified_count:
            sentences.append(f"Accepted without an edit, and counted as 100: {self.unmodified_count}.")
        if self.partial_count:
            sentences.append(f"Scored on only the annotated slices or structures: {self.partial_count}.")
        if self.rejected_count:
            sentences.append(f"Rejected without a correction, and not counted: {self.rejected_count}.")
        return " ".join(sentences)


def list_verifying_revisions(store: CorrectionStore, models: ModelStore) -> dict[int, list[Revision]]:
    """Return, by model number, the latest accepted revision of each scan that the model had not learned from."""
    learned_digests = {model.number: model.provenance.corrected_scan_digests for model in models.list_models()}
    revisions_by_model: dict[int, dict[str, Revision]] = defaultdict(dict)
    for accepted_revision in store.list_accepted_revisions():
        scan_digest = accepted_revision.scan_digest
        for revision in store.list_revisions(scan_digest):
            if revision.status == "accepted" and revision.prediction and revision.dice:
                model_number = revision.prediction.model_number
                if scan_digest not in learned_digests.get(model_number, ()):
                    revisions_by_model[model_number][scan_digest] = revision
    return {model_number: list(revisions.values()) for model_number, revisions in revisions_by_model.items()}


def compute_verified_accuracy(store: CorrectionStore, models: ModelStore, model_number: int) -> VerifiedAccuracy | None:
    """Measure model `model_number`, or else the latest earlier model that has reviewed outputs. None if none has."""
    revisions_by_model = list_verifying_revisions(store, models)
    measured_number = max((number for number in revisions_by_model if number <= model_number), default=None)
    if measured_number is None:
        return None
    revisions = revisions_by_model[measured_number]
    dice_by_structure = defaultdict(list)
    for revision in revisions:
        for name, dice in revision.dice.items():
            dice_by_structure[name].append(dice)
    case_metrics = [[SegmentationMetrics(dice, None, None) for dice in case.dice.values()] for case in revisions]
    scored_digests = {revision.scan_digest for revision in revisions}
    return VerifiedAccuracy(
        model_number=measured_number,
        case_count=len(revisions),
        mean_dice=fmean(metrics.dice for case in case_metrics for metrics in case),
        interval=compute_dice_interval(case_metrics),
        structure_dice={name: fmean(scores) for name, scores in dice_by_structure.items()},
        selection_counts=dict(Counter(revision.selection_method for revision in revisions)),
        unmodified_count=sum(not revision.is_modified for revision in revisions),
        partial_count=sum(not revision.is_complete for revision in revisions),
        rejected_count=sum(
            revision.status == "rejected" and revision.prediction.model_number == measured_number
            for scan_digest, revision in store.list_latest_revisions().items()
            if revision.prediction and scan_digest not in scored_digests
        ),
    )
