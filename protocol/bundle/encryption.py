"""Encryption of a bundle's weights and mixture bank to its recipient, with HPKE (RFC 9180) in base mode.

Base mode does not authenticate the sender. The bundle's signature does, and covers the ciphertexts.
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import ec

from protocol.bundle.manifest import ReleaseMetadata
from protocol.site.encryption_keys import KEY_RENEWAL_HINT
from protocol.site.keys import PrivateKey
from shared.errors import BundleError
from shared.models.format import BANK_FILENAME, MODEL_FILENAMES, WEIGHTS_FILENAME

ENCRYPTED_MEMBER_NAMES = {filename: f"{filename}.hpke" for filename in (WEIGHTS_FILENAME, BANK_FILENAME)}
"""The archive member that holds each encrypted model file."""

_SUITE = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def list_model_member_names(release_metadata: ReleaseMetadata) -> list[str]:
    """Return the names of the archive members that hold the model's files, in archive order."""
    member_names = ENCRYPTED_MEMBER_NAMES if release_metadata.encryption else {}
    return [member_names.get(filename, filename) for filename in MODEL_FILENAMES]


def encrypt_file(filename: str, data: bytes, metadata: ReleaseMetadata, key: ec.EllipticCurvePublicKey) -> bytes:
    """Return the encapsulated key followed by the ciphertext of the model file `filename`."""
    return _SUITE.encrypt(data, key, _build_info(filename, metadata))


def decrypt_file(filename: str, data: bytes, metadata: ReleaseMetadata, key: PrivateKey) -> bytes:
    """Invert `encrypt_file`. Raises BundleError if `data` is for another key, file name or release."""
    try:
        return _SUITE.decrypt(data, key, _build_info(filename, metadata))
    except InvalidTag:
        raise BundleError(
            f"The bundle's {filename} cannot be decrypted: it was encrypted to another key than this site's, or for "
            f"another release. {KEY_RENEWAL_HINT}"
        ) from None


def _build_info(filename: str, metadata: ReleaseMetadata) -> bytes:
    """Return HPKE's `info`. It binds a ciphertext to one release, so another issuer cannot sign it as its own."""
    return (
        f"segbridge bundle {metadata.issuer.fingerprint} {metadata.recipient.fingerprint} "
        f"{metadata.sequence_number} {filename}"
    ).encode()
