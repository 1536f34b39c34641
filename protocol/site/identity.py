"""A site's public identity (card.json), which another site pins in order to trust it."""

import hashlib
import json
import reprlib
from contextlib import suppress
from typing import Annotated, Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import AfterValidator, Field, model_validator

from protocol.site.keys import PrivateKey, decode_public_key, encode_public_key
from shared.config.validation import MAX_NAME_LENGTH, check_condition, is_valid_name
from shared.storage.schemas import StrictSchema

Role = Literal["source", "target"]

_ECDSA = ec.ECDSA(hashes.SHA256())


def _validate_name(text: str) -> str:
    check_condition(
        is_valid_name(text), f"got {reprlib.repr(text)}, expected 1 to {MAX_NAME_LENGTH} printable characters"
    )
    check_condition(text == text.strip(), f"got {text!r}, expected no leading or trailing space")
    return text


Name = Annotated[str, AfterValidator(_validate_name)]


class CertifiedEncryptionKey(StrictSchema):
    """A target's public encryption key. The card's signing key certifies it, so it can change under one fingerprint."""

    number: int = Field(ge=1, lt=1 << 31)
    """Increases with each renewal."""
    public_key: str
    """PEM."""
    signature: str
    """Hexadecimal DER. It covers the card's fingerprint, `number` and `public_key`."""


class SiteIdentity(StrictSchema):
    """A site's name, role, public keys and TLS certificate authority."""

    format: Literal[1] = 1
    name: Name
    role: Role
    signing_key: str
    """PEM. It verifies the site's bundles, and is not used for TLS."""
    authority: str
    """PEM. The issuer of the site's TLS certificates: its own root, or its hospital's chain."""
    subject: str | None = None
    """The subject of the site's certificate. Set only with a hospital's CA, which also issues to other hosts."""
    encryption_key: CertifiedEncryptionKey | None = Field(default=None, exclude_if=lambda key: key is None)
    """Absent from a source's card, and from a target's card that predates bundle format 3."""

    @model_validator(mode="after")
    def _validate_keys(self) -> "SiteIdentity":
        try:
            self.load_public_key()
            for ca_certificate in self.load_ca_certificates():
                ca_certificate.public_key()
            if self.encryption_key:
                statement = self._build_key_statement(self.load_encryption_key(), self.encryption_key.number)
                self.load_public_key().verify(bytes.fromhex(self.encryption_key.signature), statement, _ECDSA)
        except (ValueError, UnsupportedAlgorithm, InvalidSignature):
            raise ValueError("its keys are damaged; copy the card again") from None
        check_condition(self.subject != "", "subject is empty, expected the distinguished name of the certificate")
        return self

    @property
    def fingerprint(self) -> str:
        """SHA-256 of the card's names, signing key and CA keys. Renewal does not change it."""
        authorities = [
            (certificate.subject.rfc4514_string(), encode_public_key(certificate.public_key()).decode())
            for certificate in self.load_ca_certificates()
        ]
        signing_key = encode_public_key(self.load_public_key()).decode()
        identity_fields = [self.name, self.role, signing_key, authorities, self.subject]
        return hashlib.sha256(json.dumps(identity_fields).encode()).hexdigest()

    def load_public_key(self) -> ec.EllipticCurvePublicKey:
        """Parse `signing_key`. Raises ValueError unless it is a P-256 key."""
        return decode_public_key("signing_key", self.signing_key)

    @property
    def encryption_key_number(self) -> int:
        """The number of the card's encryption key, or 0 if it has none."""
        return self.encryption_key.number if self.encryption_key else 0

    def load_encryption_key(self) -> ec.EllipticCurvePublicKey:
        """Return the key to which this site's bundles are encrypted: `encryption_key`, or else `signing_key`."""
        if self.encryption_key is None:
            return self.load_public_key()
        return decode_public_key("encryption_key", self.encryption_key.public_key)

    def certify_encryption_key(
        self, public_key: ec.EllipticCurvePublicKey, key_number: int, signing_key: PrivateKey
    ) -> "SiteIdentity":
        """Return this card with `public_key` as its encryption key. `signing_key` is the card's private key."""
        signature = signing_key.sign(self._build_key_statement(public_key, key_number), _ECDSA)
        encryption_key = CertifiedEncryptionKey(
            number=key_number, public_key=encode_public_key(public_key).decode(), signature=signature.hex()
        )
        return self.model_copy(update={"encryption_key": encryption_key})

    def _build_key_statement(self, public_key: ec.EllipticCurvePublicKey, key_number: int) -> bytes:
        return f"segbridge encryption key {self.fingerprint} {key_number}\n".encode() + encode_public_key(public_key)

    def load_ca_certificates(self) -> list[x509.Certificate]:
        """Parse the certificates in `authority`, in file order."""
        return x509.load_pem_x509_certificates(self.authority.encode())

    def get_ca_certificates_pem(self) -> bytes:
        """Return the TLS trust roots, re-encoded so that they contain only the fingerprinted certificates."""
        return b"".join(
            certificate.public_bytes(serialization.Encoding.PEM) for certificate in self.load_ca_certificates()
        )

    def is_issuer_of(self, certificate: x509.Certificate) -> bool:
        """Return whether this site's CA issued `certificate`, and to `subject` if that is set."""
        if self.subject in (None, certificate.subject.rfc4514_string()):
            for ca_certificate in self.load_ca_certificates():
                with suppress(ValueError, TypeError, InvalidSignature):
                    certificate.verify_directly_issued_by(ca_certificate)
                    return True
        return False
