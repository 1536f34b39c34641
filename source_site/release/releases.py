"""`source release`: creation, withdrawal and listing of signed releases."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from protocol.bundle.builder import build_bundle
from protocol.bundle.manifest import Encryption, ReleaseMetadata, SiteReference
from protocol.bundle.signature import compute_sha256
from protocol.bundle.verdict import PrivacyVerdict
from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from protocol.site.trust import get_trusted_card
from shared.errors import InputError, PolicyError, SiteError
from shared.storage.atomic import write_atomically
from shared.storage.schemas import StrictSchema, format_validation_error, read_json
from shared.storage.versioned_store import VersionedDirectoryStore
from source_site.privacy.audit import PATIENTS_FILENAME
from source_site.release.approvals import create_local_approval, select_weakest_audit, verify_member_approvals
from source_site.validation.record import find_releasable_dice

_RECORD_FILENAME = "release.json"
_BUNDLE_FILENAME = "release.bundle"
_WITHDRAWN_FILENAME = "withdrawn"

ReleaseState = Literal["current", "expired", "withdrawn"]


class _ReleaseRecord(StrictSchema):
    format: Literal[1] = 1
    model_number: Annotated[int, Field(alias="model")]
    sha256: str
    release_metadata: Annotated[ReleaseMetadata, Field(alias="terms")]


@dataclass(frozen=True)
class Release:
    """A stored release: its model number, the digest, metadata and path of its bundle, and its privacy verdict."""

    model: int
    sha256: str
    terms: ReleaseMetadata
    path: Path
    state: ReleaseState
    verdict: PrivacyVerdict


def release_model(
    site: Site,
    *,
    recipient_name: str,
    approved_by: str,
    model_number: int | None,
    output_path: Path | None,
    intended_use: str,
    limits: str,
    approval_paths: Sequence[Path] = (),
    encrypt: bool = True,
) -> Release:
    """Enforce the policy, verify the other contributors' `approvals`, and sign a bundle for the target `to`.

    The bundle is stored on the site, and copied to `output_path` if that is given. With `encrypt`, only the
    recipient can read its weights and bank.
    """
    recipient = get_trusted_card(site, recipient_name, "target")
    stored_model = site.models.get_model(model_number, empty_hint="Train one with `segbridge source train`.")
    if output_path is not None and output_path.exists():
        raise InputError(f"{output_path} already exists. Choose another name, or remove it.")
    model_files = stored_model.read_files()
    approval_files = {path: path.read_bytes() for path in approval_paths}
    local_approval = create_local_approval(site, stored_model, model_files, recipient, approved_by)
    release_approvals = (local_approval, *verify_member_approvals(stored_model, local_approval, approval_files))
    if not encrypt and len(release_approvals) > 1:
        raise PolicyError(
            f"Model {stored_model.number} is federated, and its members' approvals do not cover an unencrypted "
            "bundle. Release it without --no-encrypt."
        )
    audit, verdict = select_weakest_audit(release_approvals, site.read_settings().policy.max_audit_auc)
    try:
        draft_metadata = ReleaseMetadata(
            issuer=local_approval.approval.site,
            recipient=local_approval.recipient,
            sequence_number=1,
            expires_at=min(release_approval.expires_at for release_approval in release_approvals),
            approvals=tuple(release_approval.approval for release_approval in release_approvals),
            audit=audit,
            max_audit_auc=verdict.max_audit_auc,
            cross_validated_dice=find_releasable_dice(site, stored_model.provenance.job_id),
            intended_use=" ".join(intended_use.split()),
            limits=" ".join(limits.split()),
            encryption=Encryption(key_number=recipient.encryption_key_number) if encrypt else None,
        )
    except ValidationError as error:
        raise InputError(f"The model card is not valid: {format_validation_error(error)}.") from error
    local_files = {f"approval-{number}.json": data for number, data in enumerate(approval_files.values(), start=1)}
    local_files[PATIENTS_FILENAME] = (stored_model.folder / PATIENTS_FILENAME).read_bytes()

    def build_release_files(sequence_number: int) -> dict[str, bytes]:
        release_metadata = draft_metadata.model_copy(update={"sequence_number": sequence_number})
        bundle = build_bundle(
            model_files,
            release_metadata,
            issuer=site.card,
            recipient=recipient,
            signing_key=site.read_private_key("signing"),
        )
        record = _ReleaseRecord(
            model_number=stored_model.number, sha256=compute_sha256(bundle), release_metadata=release_metadata
        )
        append_audit_event(
            site,
            "released",
            release=sequence_number,
            model=record.model_number,
            site_name=recipient_name,
            approved_by=local_approval.approval.approver_name,
            expires=release_metadata.expires_at.isoformat(),
            verdict=verdict.outcome,
            encrypted="yes" if encrypt else "no",
            sha256=record.sha256,
        )
        return {_BUNDLE_FILENAME: bundle, _RECORD_FILENAME: record.to_bytes(), **local_files}

    release = _read_release(site, _get_release_store(site).append(build_release_files))
    if output_path is not None:
        write_atomically(output_path, release.path.read_bytes())
    return release


def withdraw_release(site: Site, sequence_number: int) -> Release:
    """Stop serving a release. Copies that were already fetched cannot be recalled."""
    if sequence_number not in _get_release_store(site).list_versions():
        raise SiteError(f"This site has no release {sequence_number}. `segbridge source releases` lists them.")
    # Withdraw before logging, so that a logging failure cannot leave the release available.
    (_get_release_store(site).get_path(sequence_number) / _WITHDRAWN_FILENAME).touch()
    append_audit_event(site, "withdrawn", release=sequence_number)
    return _read_release(site, sequence_number)


def list_releases(site: Site) -> list[Release]:
    """Return all releases in any state, oldest first."""
    return [_read_release(site, sequence_number) for sequence_number in _get_release_store(site).list_versions()]


def list_current_releases(site: Site, recipient: SiteIdentity) -> list[Release]:
    """Return the releases for `recipient` that are neither expired nor withdrawn, oldest first."""
    recipient_reference = SiteReference.from_card(recipient)
    return [
        release
        for release in list_releases(site)
        if release.terms.recipient == recipient_reference and release.state == "current"
    ]


def _get_release_store(site: Site) -> VersionedDirectoryStore:
    return VersionedDirectoryStore(site.root / "releases")


def _read_release(site: Site, sequence_number: int) -> Release:
    directory = _get_release_store(site).get_path(sequence_number)
    record = read_json(directory / _RECORD_FILENAME, _ReleaseRecord, SiteError)
    state: ReleaseState = "current"
    if (directory / _WITHDRAWN_FILENAME).exists():
        state = "withdrawn"
    elif record.release_metadata.expires_at <= datetime.now(UTC):
        state = "expired"
    verdict = PrivacyVerdict.from_release(record.release_metadata)
    return Release(
        record.model_number, record.sha256, record.release_metadata, directory / _BUNDLE_FILENAME, state, verdict
    )
