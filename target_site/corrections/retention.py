"""Which corrections `target purge` and the retention period delete."""

from collections.abc import Collection

from target_site.corrections.store import CorrectionStore


def purge_corrections(
    store: CorrectionStore, patient_id: str | None, cutoff_time: float, patient_scan_digests: Collection[str]
) -> int:
    """Delete the scans that belong to `patient_id` and were last revised before `cutoff_time`. Return their count.

    Args:
        store: The site's corrections.
        patient_id: None selects every patient.
        cutoff_time: Seconds since the epoch.
        patient_scan_digests: Further scans that the job store attributes to the patient.
    """
    deleted_count = 0
    for scan_digest, revision in store.list_latest_revisions().items():
        identity = store.read_identity(scan_digest)
        is_patient = patient_id in (None, identity and identity.patient_id) or scan_digest in patient_scan_digests
        if is_patient and revision.created_at.timestamp() < cutoff_time:
            store.delete_scan(scan_digest)
            deleted_count += 1
    return deleted_count


def delete_expired_corrections(store: CorrectionStore, cutoff_time: float) -> int:
    """Delete the scans that no reader has ever accepted or edited, and that were last revised before `cutoff_time`.

    Return their count.
    """
    deleted_count = 0
    for scan_digest, latest_revision in store.list_latest_revisions().items():
        if latest_revision.created_at.timestamp() < cutoff_time and all(
            revision.status in ("pending", "rejected") for revision in store.list_revisions(scan_digest)
        ):
            store.delete_scan(scan_digest)
            deleted_count += 1
    return deleted_count
