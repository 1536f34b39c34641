"""What a case's history of revisions means for the result that is now listed."""

from dataclasses import dataclass

from target_site.corrections.schema import Revision
from target_site.corrections.store import CorrectionStore
from target_site.review.catalog import ReviewEntry

_STATUS_PHRASES = {"accepted": "Accepted", "rejected": "Rejected", "edited": "Draft"}


@dataclass(frozen=True)
class ReviewState:
    """The review of one case.

    Attributes:
        revision_number: That of the latest revision, or 0. The next save must name it.
        revision: The revision whose mask is shown. None if the model's output is shown and has no decision.
        description: The status as a sentence.
    """

    revision_number: int
    revision: Revision | None
    description: str

    @property
    def status(self) -> str:
        """That of `revision`, or "unreviewed"."""
        return self.revision.status if self.revision else "unreviewed"


def get_review_state(
    entry: ReviewEntry, latest_revision: Revision | None, label_values: dict[str, int], corrections: CorrectionStore
) -> ReviewState:
    """Return the state of `entry`, whose model has the structures in `label_values`."""
    if latest_revision is None:
        return ReviewState(0, None, "Not reviewed")
    revision: Revision | None = latest_revision
    description = ""
    if latest_revision.status == "rejected" and entry.result_path:
        # The rejection of an import is no decision on the case, which returns to its state before that import.
        history = corrections.list_revisions(entry.scan_digest)[: latest_revision.number]
        while [earlier.status for earlier in history[-2:]] == ["pending", "rejected"]:
            del history[-2:]
            description = f"An import was rejected by {latest_revision.reader}"
        revision = history[-1] if history else None
    if revision and revision.label_values != label_values:
        revision, description = None, "An earlier review has other structures"
    if revision:
        description = _describe_revision(revision)
        earlier_model_number = revision.prediction.model_number if revision.prediction else entry.model_number
        if earlier_model_number != entry.model_number:
            description += f", for model {earlier_model_number}"
            if revision.status == "rejected" and not revision.is_modified:
                revision = None
    return ReviewState(latest_revision.number, revision, description)


def _describe_revision(revision: Revision) -> str:
    if revision.status == "pending":
        source = "the PACS" if revision.origin == "pacs" else "a file"
        return f"Imported from {source}: these contours are not learned from until a reader accepts them"
    phrase = _STATUS_PHRASES[revision.status]
    if revision.status == "accepted" and revision.is_modified:
        phrase += " with corrections"
    return f"{phrase} by {revision.reader}, {revision.created_at.astimezone():%Y-%m-%d %H:%M}"
