"""P-256 keys and certificates. gRPC's handshake fails with Ed25519."""

import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from shared.errors import InputError

PrivateKey = ec.EllipticCurvePrivateKey

CA_LIFETIME = timedelta(days=3650)
CERTIFICATE_LIFETIME = timedelta(days=30)
CLOCK_SKEW_TOLERANCE = timedelta(days=1)
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class TlsIdentity:
    """A private key and its certificate, in PEM."""

    key: bytes
    certificate: bytes

    def parse_certificate(self) -> x509.Certificate:
        """Return the first certificate in `certificate`, which is the leaf of a chain."""
        return x509.load_pem_x509_certificate(self.certificate)


def generate_private_key() -> PrivateKey:
    """Generate a key on the P-256 curve."""
    return ec.generate_private_key(ec.SECP256R1())


def encode_private_key(key: PrivateKey) -> bytes:
    """Return the key as unencrypted PKCS #8 PEM."""
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def encode_public_key(key: PublicKeyTypes) -> bytes:
    """Return the key as SubjectPublicKeyInfo PEM."""
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def decode_public_key(field_name: str, pem: str) -> ec.EllipticCurvePublicKey:
    """Parse a public key. Raises ValueError, naming `field_name`, unless it is a P-256 key."""
    key = serialization.load_pem_public_key(pem.encode())
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise ValueError(f"{field_name} is a {type(key).__name__} that is not on the expected curve, P-256")
    return key


def read_certificates(path: Path) -> bytes:
    """Return only the certificates of a PEM file, which can also contain a private key."""
    try:
        certificates = x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} holds no certificate in PEM.") from None
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in certificates)


def create_ca_certificate(key: PrivateKey, now: datetime, name: x509.Name | None = None) -> bytes:
    """Return a self-signed root certificate in PEM.

    The default `name` is random, because TLS looks up a root by name and two sites can have the same name.
    """
    name = name or _build_x509_name(f"segbridge authority {secrets.token_hex(12)}")
    builder = _create_certificate_builder(name, name, key, now, CA_LIFETIME)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def issue_tls_certificate(ca_pem: bytes, ca_key: PrivateKey, hosts: Sequence[str], now: datetime) -> TlsIdentity:
    """Generate a key and a client and server certificate that is valid for `hosts` and loopback."""
    key = generate_private_key()
    issuer = x509.load_pem_x509_certificate(ca_pem).subject
    key_usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    alternative_names = [_build_alternative_name(host) for host in (*hosts, *LOOPBACK_HOSTS)]
    certificate = (
        _create_certificate_builder(_build_x509_name("segbridge node"), issuer, key, now, CERTIFICATE_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage(key_usages), critical=False)
        .add_extension(x509.SubjectAlternativeName(alternative_names), critical=False)
        .sign(ca_key, hashes.SHA256())
    )
    return TlsIdentity(encode_private_key(key), certificate.public_bytes(serialization.Encoding.PEM))


def _create_certificate_builder(
    subject: x509.Name, issuer: x509.Name, key: PrivateKey, now: datetime, lifetime: timedelta
) -> x509.CertificateBuilder:
    serial_number = x509.random_serial_number()
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), serial_number)
        .not_valid_before(now - CLOCK_SKEW_TOLERANCE)
        .not_valid_after(now + lifetime)
    )


def _build_x509_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _build_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
