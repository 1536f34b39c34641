"""`target corrections`: list the reviewed scans, and accept, reject or delete one."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from shared.config.structure import Structure
from shared.errors import InputError
from target_site.corrections.schema import Revision, RevisionOrigin, RevisionStatus, SelectionMethod
from target_site.corrections.store import CorrectionStore

_ID_LENGTH = 12


@dataclass(frozen=True)
class CorrectionSummary:
    """The latest revision of one scan. The attribute names are the `--json` keys.

    Attributes:
        id: The start of the scan's digest, which is unique where the case's name may not be.
        is_reference: Whether the scan has an accepted mask, which can precede the latest revision.
        structures: The annotated structures. None means all.
        dice: The Dice of the prediction against the mask, by structure name.
    """

    id: str
    case: str
    patient_id: str
    revision: int
    status: RevisionStatus
    is_reference: bool
    reader: str
    origin: RevisionOrigin
    created_at: datetime
    selection_method: SelectionMethod
    structures: tuple[str, ...] | None
    volumes_ml: dict[str, float]
    dice: dict[str, float]


def summarize_revision(store: CorrectionStore, revision: Revision) -> CorrectionSummary:
    """Return the public description of a scan whose latest revision is `revision`."""
    identity = store.read_identity(revision.scan_digest)
    return CorrectionSummary(
        id=revision.scan_digest[:_ID_LENGTH],
        case=revision.case_name,
        patient_id=identity.patient_id if identity else "",
        revision=revision.number,
        status=revision.status,
        is_reference=store.get_accepted_revision(revision.scan_digest) is not None,
        reader=revision.reader,
        origin=revision.origin,
        created_at=revision.created_at,
        selection_method=revision.selection_method,
        structures=revision.coverage.structures,
        volumes_ml=revision.volumes_ml,
        dice=revision.dice,
    )


def list_corrections(store: CorrectionStore) -> list[CorrectionSummary]:
    """Return every reviewed scan, oldest revision first."""
    revisions = sorted(store.list_latest_revisions().values(), key=lambda revision: revision.created_at)
    return [summarize_revision(store, revision) for revision in revisions]


def decide_correction(
    store: CorrectionStore,
    case: str,
    status: Literal["accepted", "rejected"],
    reader: str,
    expected_revision: int | None,
) -> CorrectionSummary:
    """Accept or reject the latest mask of the scan whose name or ID is `case`.

    Raises:
        InputError: `case` does not identify one scan, or `reader` is not a name.
        RevisionConflictError: `expected_revision` is given, and is not the latest.
    """
    latest_revision = _find_latest_revision(store, case)
    revision = store.add_revision(
        latest_revision.scan_digest,
        expected_revision=latest_revision.number if expected_revision is None else expected_revision,
        status=status,
        reader=reader,
        origin=latest_revision.origin,
        structures=[Structure(name, value) for name, value in latest_revision.label_values.items()],
    )
    return summarize_revision(store, revision)


def delete_correction(store: CorrectionStore, case: str) -> CorrectionSummary:
    """Delete the scan whose name or ID is `case`, with its whole history. Return its last state."""
    revision = _find_latest_revision(store, case)
    summary = summarize_revision(store, revision)
    store.delete_scan(revision.scan_digest)
    return summary


def _find_latest_revision(store: CorrectionStore, case: str) -> Revision:
    revisions = [
        revision
        for scan_digest, revision in store.list_latest_revisions().items()
        if case in (revision.case_name, scan_digest[:_ID_LENGTH])
    ]
    if not revisions:
        raise InputError(f"No correction has the name or ID {case!r}. See `segbridge target corrections list`.")
    if len(revisions) > 1:
        identifiers = ", ".join(revision.scan_digest[:_ID_LENGTH] for revision in revisions)
        raise InputError(f"{len(revisions)} corrections have the name {case!r}. Give one of their IDs: {identifiers}.")
    return revisions[0]
