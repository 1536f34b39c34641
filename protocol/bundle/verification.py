"""Verification of a bundle, whether it arrived over gRPC or as a file. It does no I/O and reads no clock."""

import hashlib
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from pydantic import BaseModel

from protocol.bundle.archive import MAX_BUNDLE_BYTES, Blob, BundleArchiveReader
from protocol.bundle.encryption import ENCRYPTED_MEMBER_NAMES, decrypt_file, list_model_member_names
from protocol.bundle.manifest import (
    BUNDLE_FORMAT_VERSION,
    CARD_FILENAME,
    MANIFEST_FILENAME,
    SIGNATURE_FILENAME,
    Manifest,
    ModelSummary,
    ReleaseMetadata,
    SiteReference,
)
from protocol.bundle.signature import DsseEnvelope, compute_key_hint, compute_sha256
from protocol.site.identity import SiteIdentity
from protocol.site.keys import PrivateKey
from shared.errors import BundleError
from shared.models.format import METADATA_FILENAME, ModelMetadata, ValidatedModel
from shared.networks.registry import get_network_spec
from shared.storage.schemas import parse_json

_MAX_DOCUMENT_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class IntegrityCheckedBundle:
    """A well-formed bundle that is unchanged since `signer` signed it. The signer is not necessarily trusted."""

    sha256: str
    signer: SiteIdentity
    release_metadata: ReleaseMetadata
    members: dict[str, bytes]
    model_metadata: ModelMetadata
    model_summary: ModelSummary


@dataclass(frozen=True, eq=False)
class VerifiedBundle(IntegrityCheckedBundle):
    """An integrity-checked bundle that is also from a trusted source, addressed to this site, and unexpired."""


@dataclass(frozen=True)
class VerificationContext:
    """The state of the receiving site against which a bundle is verified."""

    recipient: SiteIdentity
    trusted_cards: Sequence[SiteIdentity]
    now: datetime
    installed_sequence_numbers: Mapping[str, int]
    """The highest sequence number installed from each source, by its fingerprint."""


class _ManifestVersion(BaseModel):
    format: int


def verify_bundle(blob: Blob, context: VerificationContext) -> VerifiedBundle:
    """Verify a bundle's integrity, signer, recipient, expiry, sequence number and network name. Raises BundleError."""
    bundle = check_integrity(blob, context.trusted_cards)
    metadata = bundle.release_metadata
    local_site = SiteReference.from_card(context.recipient)
    if metadata.recipient != local_site:
        raise BundleError(
            f"The bundle is addressed to {metadata.recipient.name!r} ({metadata.recipient.fingerprint[:16]}…), not to "
            f"this site, {local_site.name!r} ({local_site.fingerprint[:16]}…). Ask the source for your own."
        )
    if metadata.expires_at <= context.now:
        raise BundleError(
            f"The bundle expired on {metadata.expires_at:%Y-%m-%d}. "
            "Check this machine's clock, or ask for a new release."
        )
    installed_number = context.installed_sequence_numbers.get(metadata.issuer.fingerprint, 0)
    if metadata.sequence_number < installed_number:
        raise BundleError(
            f"The bundle is release {metadata.sequence_number}, older than release {installed_number} that this site "
            "has. To go back on purpose, add --allow-older."
        )
    try:
        get_network_spec(bundle.model_metadata.plan)
    except ValueError as error:
        raise _create_model_error(error) from error
    return VerifiedBundle(**vars(bundle))


def decrypt_model_files(bundle: VerifiedBundle, key: PrivateKey) -> None:
    """Replace the encrypted members in `bundle.members` by the model's files, and validate those. Raises BundleError.

    Each ciphertext is freed before validation copies the tensors, so memory peaks at two copies of the model.
    """
    members = bundle.members
    for filename, member_name in ENCRYPTED_MEMBER_NAMES.items():
        members[filename] = decrypt_file(filename, members.pop(member_name), bundle.release_metadata, key)
    _validate_model(members, bundle.model_summary)


def check_integrity(blob: Blob, signers: Sequence[SiteIdentity] | None) -> IntegrityCheckedBundle:
    """Verify a bundle's signature, digests and structure. Raises BundleError.

    It needs no private key, so it validates the weights and the bank only if they are not encrypted.

    Args:
        blob: The bundle's bytes.
        signers: The accepted signers. None accepts the card inside the bundle, which does not authenticate the issuer.
    """
    if len(blob) > MAX_BUNDLE_BYTES:
        raise BundleError(f"The file has {len(blob):,} bytes; a bundle has at most {MAX_BUNDLE_BYTES:,}.")
    reader = BundleArchiveReader(blob)
    if not reader.has_next_member(SIGNATURE_FILENAME):
        raise BundleError(
            "This is not a signed segbridge bundle: it does not start with a signature. If it was zipped, unzip it."
        )
    members = {
        name: reader.read_member(name, max_bytes=_MAX_DOCUMENT_BYTES)
        for name in (SIGNATURE_FILENAME, CARD_FILENAME, MANIFEST_FILENAME)
    }
    envelope = DsseEnvelope.parse(members[SIGNATURE_FILENAME])
    signer = _parse_card(members) if signers is None else _find_signer(signers, envelope)
    digests = envelope.verify_digests(signer.load_public_key())

    _verify_member_digests(members, digests, (CARD_FILENAME, MANIFEST_FILENAME))
    manifest = _parse_manifest(members[MANIFEST_FILENAME])
    model_member_names = list_model_member_names(manifest.release_metadata)
    _verify_member_names(digests, manifest, model_member_names)
    _verify_issuer(manifest.release_metadata, _parse_card(members), signer)

    size_limits = dict(manifest.file_sizes)
    size_limits[METADATA_FILENAME] = min(size_limits[METADATA_FILENAME], _MAX_DOCUMENT_BYTES)
    members |= {name: reader.read_member(name, max_bytes=size_limits[name]) for name in model_member_names}
    reader.verify_end()
    _verify_member_digests(members, digests, model_member_names)
    model_metadata = parse_json(members[METADATA_FILENAME], ModelMetadata, BundleError, "The bundle's model.json")
    summary = manifest.model_summary
    if manifest.release_metadata.encryption is None:
        summary = _validate_model(members, summary)
    elif summary is None:
        raise BundleError("The bundle is encrypted, but its manifest has no summary of the model.")
    sha256 = hashlib.sha256(blob).hexdigest()
    return IntegrityCheckedBundle(sha256, signer, manifest.release_metadata, members, model_metadata, summary)


def _validate_model(model_files: Mapping[str, bytes], signed_summary: ModelSummary | None) -> ModelSummary:
    try:
        summary = ModelSummary.from_model(ValidatedModel.from_files(model_files))
    except ValueError as error:
        raise _create_model_error(error) from error
    if signed_summary not in (None, summary):
        raise BundleError(f"The bundle's manifest misstates its model: it has {signed_summary}, expected {summary}.")
    return summary


def _create_model_error(error: ValueError) -> BundleError:
    return BundleError(f"The bundle is signed, but its model is not usable: {error}.")


def _verify_member_names(digests: Mapping[str, str], manifest: Manifest, model_member_names: Sequence[str]) -> None:
    signed_names = sorted(digests.keys() - {CARD_FILENAME, MANIFEST_FILENAME})
    expected_names = sorted(model_member_names)
    for names in (signed_names, sorted(manifest.file_sizes)):
        if names != expected_names:
            raise BundleError(
                f"The bundle's members are not those of a release: got {reprlib.repr(names)}, "
                f"expected {expected_names}."
            )


def _verify_issuer(metadata: ReleaseMetadata, bundled_card: SiteIdentity, signer: SiteIdentity) -> None:
    expected_issuer = SiteReference.from_card(signer)
    for issuer in (SiteReference.from_card(bundled_card), metadata.issuer):
        if issuer != expected_issuer:
            raise BundleError(
                f"The bundle was signed by {signer.name!r}, but names another issuer, "
                f"{issuer.name!r} ({issuer.fingerprint[:16]}…)."
            )
    if expected_issuer not in [approval.site for approval in metadata.approvals]:
        raise BundleError(f"The bundle was signed by {signer.name!r}, but lacks that site's approval.")


def _find_signer(cards: Sequence[SiteIdentity], envelope: DsseEnvelope) -> SiteIdentity:
    for card in cards:
        if compute_key_hint(card.load_public_key()) == envelope.key_hint:
            return card
    raise BundleError(
        "The bundle is signed by an unknown site. Compare fingerprints with the source's operator, "
        "then pin its card with `segbridge trust`."
    )


def _verify_member_digests(members: Mapping[str, bytes], digests: Mapping[str, str], names: Sequence[str]) -> None:
    for name in names:
        if compute_sha256(members[name]) != digests.get(name):
            raise BundleError(f"The bundle is damaged: {name} is not what was signed. Get a fresh copy.")


def _parse_card(members: Mapping[str, bytes]) -> SiteIdentity:
    return parse_json(members[CARD_FILENAME], SiteIdentity, BundleError, "The bundle's card")


def _parse_manifest(data: bytes) -> Manifest:
    version = parse_json(data, _ManifestVersion, BundleError, "The bundle's manifest").format
    if version > BUNDLE_FORMAT_VERSION:
        raise BundleError(
            f"The bundle has format {version}, and this segbridge reads up to {BUNDLE_FORMAT_VERSION}. "
            "Upgrade segbridge."
        )
    return parse_json(data, Manifest, BundleError, "The bundle's manifest")
