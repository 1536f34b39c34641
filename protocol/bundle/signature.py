"""OpenSSF Model Signing: a DSSE envelope around an in-toto statement of the members' digests."""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature, encode_dss_signature

from protocol.site.keys import PrivateKey, encode_public_key
from shared.errors import BundleError

_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_ECDSA = ec.ECDSA(hashes.SHA256())
# (r, s) and (r, order − s) both verify. Accepting only the lower s makes the encoding canonical.
_CURVE_ORDER = ec.SECP256R1().group_order


def compute_sha256(data: bytes) -> str:
    """Return the hexadecimal SHA-256 digest of `data`."""
    return hashlib.sha256(data).hexdigest()


def compute_key_hint(key: ec.EllipticCurvePublicKey) -> str:
    """Return the key's identifier in a Sigstore bundle: the SHA-256 of its PEM encoding."""
    return compute_sha256(encode_public_key(key))


@dataclass(frozen=True)
class DsseEnvelope:
    """An in-toto statement (`payload`) and its DER-encoded ECDSA signature."""

    key_hint: str
    payload: bytes
    signature: bytes

    @classmethod
    def sign(cls, members: Mapping[str, bytes], key: PrivateKey) -> "DsseEnvelope":
        """Sign the SHA-256 digests of `members`, with a low-s signature."""
        payload = _build_statement({name: compute_sha256(data) for name, data in members.items()})
        r, s = decode_dss_signature(key.sign(_encode_pre_authentication(payload), _ECDSA))
        signature = encode_dss_signature(r, min(s, _CURVE_ORDER - s))
        return cls(compute_key_hint(key.public_key()), payload, signature)

    @classmethod
    def parse(cls, data: bytes) -> "DsseEnvelope":
        """Parse a signature file. Raises BundleError unless `data` is in canonical form."""
        try:
            document = json.loads(data)
            dsse_document = document["dsseEnvelope"]
            payload = base64.b64decode(dsse_document["payload"])
            signature = base64.b64decode(dsse_document["signatures"][0]["sig"])
            envelope = cls(str(document["verificationMaterial"]["publicKey"]["hint"]), payload, signature)
        except (ValueError, LookupError, TypeError, RecursionError):
            envelope = None
        if envelope is None or envelope.to_bytes() != data:
            raise BundleError("The bundle's signature file is damaged. Get a fresh copy.")
        return envelope

    def to_bytes(self) -> bytes:
        """Serialize the envelope as a Sigstore bundle in canonical JSON."""
        return _encode_canonical_json(
            {
                "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
                "verificationMaterial": {"publicKey": {"hint": self.key_hint}, "tlogEntries": []},
                "dsseEnvelope": {
                    "payload": base64.b64encode(self.payload).decode(),
                    "payloadType": _PAYLOAD_TYPE,
                    "signatures": [{"sig": base64.b64encode(self.signature).decode(), "keyid": ""}],
                },
            }
        )

    def verify_digests(self, key: ec.EllipticCurvePublicKey) -> dict[str, str]:
        """Verify the signature with `key`, and return the signed SHA-256 of each member by name."""
        try:
            key.verify(self.signature, _encode_pre_authentication(self.payload), _ECDSA)
            _, s = decode_dss_signature(self.signature)
            is_valid = s <= _CURVE_ORDER // 2 and self.key_hint == compute_key_hint(key)
        except InvalidSignature:
            is_valid = False
        if not is_valid:
            raise BundleError("The bundle's signature is invalid: it was changed after signing. Get a fresh copy.")
        try:
            resources = json.loads(self.payload)["predicate"]["resources"]
            digests = {resource["name"]: resource["digest"] for resource in resources}
            if _build_statement(digests) == self.payload:
                return digests
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise BundleError("The bundle's signature is valid, but what it signs is not a segbridge release.")


def _build_statement(digests: Mapping[str, str]) -> bytes:
    names = sorted(digests)
    root_digest = compute_sha256(b"".join(bytes.fromhex(digests[name]) for name in names))
    return _encode_canonical_json(
        {
            "_type": "https://in-toto.io/Statement/v1",
            "subject": [{"name": "segbridge-bundle", "digest": {"sha256": root_digest}}],
            "predicateType": "https://model_signing/signature/v1.0",
            "predicate": {
                "serialization": {"method": "files", "hash_type": "sha256", "allow_symlinks": False},
                "resources": [{"name": name, "algorithm": "sha256", "digest": digests[name]} for name in names],
            },
        }
    )


def _encode_pre_authentication(payload: bytes) -> bytes:
    """Return DSSE's pre-authentication encoding of `payload`, which is the input to the signature."""
    return f"DSSEv1 {len(_PAYLOAD_TYPE)} {_PAYLOAD_TYPE} {len(payload)} ".encode() + payload


def _encode_canonical_json(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
