"""Assembly, encryption and signing of a bundle."""

from collections.abc import Mapping

from protocol.bundle.archive import MAX_BUNDLE_BYTES, pack_archive
from protocol.bundle.encryption import ENCRYPTED_MEMBER_NAMES, encrypt_file
from protocol.bundle.manifest import (
    CARD_FILENAME,
    MANIFEST_FILENAME,
    SIGNATURE_FILENAME,
    Manifest,
    ModelSummary,
    ReleaseMetadata,
)
from protocol.bundle.signature import DsseEnvelope
from protocol.site.identity import SiteIdentity
from protocol.site.keys import PrivateKey
from shared.errors import BundleError
from shared.models.format import MODEL_FILENAMES, ValidatedModel

_MAX_MODEL_BYTES = MAX_BUNDLE_BYTES - (4 << 20)  # The remainder is for the signature, the card and the manifest.


def build_bundle(
    model_files: Mapping[str, bytes],
    release_metadata: ReleaseMetadata,
    *,
    issuer: SiteIdentity,
    recipient: SiteIdentity,
    signing_key: PrivateKey,
) -> bytes:
    """Return a signed bundle of the issuer's card, a manifest and `model_files`.

    The weights and the bank are encrypted to `recipient` if `release_metadata.encryption` is set.

    Raises:
        BundleError: If the bundle would be larger than a target accepts.
    """
    if (model_size := sum(map(len, model_files.values()))) > _MAX_MODEL_BYTES:
        raise BundleError(f"The model has {model_size:,} bytes; a bundle holds at most {_MAX_MODEL_BYTES:,}.")
    summary = ModelSummary.from_model(ValidatedModel.from_files(model_files))
    members = {}
    for filename in MODEL_FILENAMES:
        if release_metadata.encryption and filename in ENCRYPTED_MEMBER_NAMES:
            members[ENCRYPTED_MEMBER_NAMES[filename]] = encrypt_file(
                filename, model_files[filename], release_metadata, recipient.load_encryption_key()
            )
        else:
            members[filename] = model_files[filename]
    file_sizes = {name: len(data) for name, data in members.items()}
    manifest = Manifest(release_metadata=release_metadata, file_sizes=file_sizes, model_summary=summary)
    documents = {CARD_FILENAME: issuer.to_bytes(), MANIFEST_FILENAME: manifest.to_bytes()}
    return sign_members(documents | members, signing_key)


def sign_members(members: Mapping[str, bytes], key: PrivateKey) -> bytes:
    """Return an archive of `members`, preceded by their signature."""
    return pack_archive({SIGNATURE_FILENAME: DsseEnvelope.sign(members, key).to_bytes(), **members})
