"""Signed approvals. Releasing a federated model requires one from each contributing site. No torch is imported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field, ValidationError

from protocol.bundle.manifest import Approval, AucLimit, AuditResult, SiteReference
from protocol.bundle.signature import DsseEnvelope, compute_sha256
from protocol.bundle.verdict import OUTCOMES_BY_SEVERITY, PrivacyVerdict
from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from shared.errors import BundleError, InputError, PolicyError, SiteError
from shared.models.store import StoredModel
from shared.storage.atomic import write_atomically
from shared.storage.schemas import StrictSchema, format_validation_error, parse_json, read_json
from source_site.privacy.policy import enforce_release_policy

CONTRIBUTORS_FILENAME = "contributors.json"
_SIGNED_MEMBER_NAME = "approval.json"


class Contributors(StrictSchema):
    """The sites whose patients a federated model was trained on."""

    format: Literal[1] = 1
    sites: tuple[SiteReference, ...] = Field(min_length=2)


class ReleaseApproval(StrictSchema):
    """One site's approval to release specific model files to one recipient."""

    approval: Approval
    file_digests: Annotated[dict[str, str], Field(alias="files")]
    """The SHA-256 of each model file, by name."""
    recipient: SiteReference
    expires_at: Annotated[AwareDatetime, Field(alias="expires")]
    audit: tuple[AuditResult, ...]
    max_audit_auc: AucLimit | None = None
    """The limit in the approving site's policy. None in an approval that predates bundle format 3."""

    def compute_verdict(self, default_max_audit_auc: float) -> PrivacyVerdict:
        """Compare `audit` with the approving site's limit, or with `default_max_audit_auc` if it states none."""
        return PrivacyVerdict.from_audit(self.audit, self.max_audit_auc or default_max_audit_auc)


class _ApprovalFile(StrictSchema):
    format: Literal[1] = 1
    site_identity: Annotated[SiteIdentity, Field(alias="card")]
    approval_json: Annotated[str, Field(alias="consent")]
    signature: str


@dataclass(frozen=True)
class ApprovalResult:
    """The number of the approved model, the approval, the path of its signed file, and the privacy verdict."""

    model: int
    consent: ReleaseApproval
    path: Path
    verdict: PrivacyVerdict


def create_local_approval(
    site: Site, stored_model: StoredModel, files: Mapping[str, bytes], recipient: SiteIdentity, approver_name: str
) -> ReleaseApproval:
    """Return this site's unsigned approval. Raises PolicyError unless its policy permits releasing `files`."""
    now = datetime.now(UTC).replace(microsecond=0)
    try:
        approval = Approval(
            site=SiteReference.from_card(site.card), approver_name=approver_name.strip(), approved_at=now
        )
    except ValidationError as error:
        raise InputError(
            f"A release needs the name of the person who approved it: {format_validation_error(error)}."
        ) from error
    policy = site.read_settings().policy
    return ReleaseApproval(
        approval=approval,
        file_digests={name: compute_sha256(data) for name, data in files.items()},
        recipient=SiteReference.from_card(recipient),
        expires_at=now + timedelta(days=policy.release_days),
        audit=enforce_release_policy(site, stored_model, files),
        max_audit_auc=policy.max_audit_auc,
    )


def approve_release(
    site: Site, recipient: SiteIdentity, *, approved_by: str, model_number: int | None, output_path: Path
) -> ApprovalResult:
    """Sign and log an approval of the federated model number `model`, and write it to `output_path`."""
    stored_model = site.models.get_model(model_number, empty_hint="Take part with `segbridge federation join`.")
    if not _read_contributors(stored_model):
        raise SiteError(f"Model {stored_model.number} was not made by a federation. Choose another with --model.")
    if output_path.exists():
        raise InputError(f"{output_path} already exists. Choose another name, or remove it.")
    release_approval = create_local_approval(site, stored_model, stored_model.read_files(), recipient, approved_by)
    approval_json = release_approval.model_dump_json()
    envelope = DsseEnvelope.sign({_SIGNED_MEMBER_NAME: approval_json.encode()}, site.read_private_key("signing"))
    signature = envelope.to_bytes().decode()
    data = _ApprovalFile(site_identity=site.card, approval_json=approval_json, signature=signature).to_bytes()
    append_audit_event(
        site,
        "approved",
        model=stored_model.number,
        expires=release_approval.expires_at.isoformat(),
        site_name=recipient.name,
        approved_by=release_approval.approval.approver_name,
        sha256=compute_sha256(data),
    )
    write_atomically(output_path, data)
    verdict = release_approval.compute_verdict(site.read_settings().policy.max_audit_auc)
    return ApprovalResult(stored_model.number, release_approval, output_path, verdict)


def verify_member_approvals(
    stored_model: StoredModel, local_approval: ReleaseApproval, approval_files: Mapping[Path, bytes]
) -> Sequence[ReleaseApproval]:
    """Return a verified approval from each other contributor, for the same files and recipient as `local_approval`.

    Raises:
        InputError: If a file in `approval_files` is invalid, expired or for another release.
        PolicyError: If a contributor's approval is missing.
    """
    required_sites = [site for site in _read_contributors(stored_model) if site != local_approval.approval.site]
    approvals_by_site = {}
    for path, data in approval_files.items():
        member_approval = _verify_approval_file(path, data)
        approving_site = member_approval.approval.site
        if approving_site not in required_sites:
            raise InputError(f"{path} is from {approving_site.name!r}, whose approval this model does not need.")
        if member_approval.file_digests != local_approval.file_digests:
            raise InputError(f"{path} approves another model than model {stored_model.number}.")
        if member_approval.recipient != local_approval.recipient:
            raise InputError(
                f"{path} approves a release to another site, {member_approval.recipient.name!r}; "
                f"expected {local_approval.recipient.name!r}."
            )
        if member_approval.expires_at <= local_approval.approval.approved_at:
            raise InputError(f"{path} expired on {member_approval.expires_at:%Y-%m-%d}. Ask for a new one.")
        approvals_by_site[approving_site] = member_approval
    if missing_names := [site.name for site in required_sites if site not in approvals_by_site]:
        raise PolicyError(
            f"Model {stored_model.number} also needs the approval of {', '.join(missing_names)}. Each runs "
            "`segbridge federation approve`; give their files with --approval."
        )
    return [approvals_by_site[site] for site in required_sites]


def select_weakest_audit(
    release_approvals: Sequence[ReleaseApproval], default_max_audit_auc: float
) -> tuple[tuple[AuditResult, ...], PrivacyVerdict]:
    """Return the audit with the most severe verdict, and that verdict. The highest AUC breaks ties.

    Raises:
        PolicyError: If that verdict is "failed". An approval that states no limit can have been signed despite it.
    """

    def compute_severity(release_approval: ReleaseApproval) -> tuple[int, float]:
        outcome = release_approval.compute_verdict(default_max_audit_auc).outcome
        return OUTCOMES_BY_SEVERITY.index(outcome), max((result.auc for result in release_approval.audit), default=0)

    weakest_approval = max(release_approvals, key=compute_severity)
    verdict = weakest_approval.compute_verdict(default_max_audit_auc)
    if verdict.outcome == "failed":
        raise PolicyError(
            f"Privacy verdict: failed. The model reveals the training patients of "
            f"{weakest_approval.approval.site.name!r}. {verdict.reason} {verdict.advice}"
        )
    return weakest_approval.audit, verdict


def _read_contributors(stored_model: StoredModel) -> tuple[SiteReference, ...]:
    if stored_model.provenance.method != "federated":
        return ()
    return read_json(stored_model.folder / CONTRIBUTORS_FILENAME, Contributors, SiteError).sites


def _verify_approval_file(path: Path, data: bytes) -> ReleaseApproval:
    approval_file = parse_json(data, _ApprovalFile, InputError, path)
    signer = approval_file.site_identity
    try:
        digests = DsseEnvelope.parse(approval_file.signature.encode()).verify_digests(signer.load_public_key())
    except BundleError:
        digests = {}
    approval_json = approval_file.approval_json.encode()
    release_approval = parse_json(approval_json, ReleaseApproval, InputError, path)
    expected_digests = {_SIGNED_MEMBER_NAME: compute_sha256(approval_json)}
    if digests != expected_digests or release_approval.approval.site != SiteReference.from_card(signer):
        raise InputError(f"{path} was changed after it was signed. Ask for a fresh copy.")
    return release_approval
