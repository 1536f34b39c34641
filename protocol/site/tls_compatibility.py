"""Checks that gRPC can use a hospital's certificate. gRPC's own errors report only a failed connection."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Literal

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from protocol.site import keys
from protocol.site.identity import Role, SiteIdentity
from shared.errors import SiteError

Usage = Literal["serverAuth", "clientAuth"]

_USAGE_OIDS = {"serverAuth": ExtendedKeyUsageOID.SERVER_AUTH, "clientAuth": ExtendedKeyUsageOID.CLIENT_AUTH}
# A source is also a client: of its own health check, and of a federation's coordinator.
_USAGES_BY_ROLE: dict[Role, tuple[Usage, ...]] = {"source": ("serverAuth", "clientAuth"), "target": ("clientAuth",)}
_HANDSHAKE_TIMEOUT_SECONDS = 20.0


def validate_certificate_usage(certificate: x509.Certificate, usage: Usage) -> None:
    """Raise `SiteError` if the certificate's key type or extensions rule out `usage`."""
    prefix = f"The certificate of {certificate.subject.rfc4514_string()!r}"
    key = certificate.public_key()
    if isinstance(key, ec.EllipticCurvePublicKey) and not isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1):
        raise SiteError(
            f"{prefix} has a key on the curve {key.curve.name}, which gRPC cannot use. "
            "Request one with an RSA, P-256 or P-384 key."
        )
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.ExtendedKeyUsage) and _USAGE_OIDS[usage] not in extension.value:
            raise SiteError(f"{prefix} lacks the extended key usage {usage}. Request one that includes it.")
        if isinstance(extension.value, x509.KeyUsage) and not extension.value.digital_signature:
            raise SiteError(f"{prefix} lacks the key usage digitalSignature. Request one that includes it.")


def validate_tls_identity(identity: keys.TlsIdentity, card: SiteIdentity) -> None:
    """Raise `SiteError` unless gRPC completes a loopback handshake with `identity` in each usage of the card's role."""
    certificate = identity.parse_certificate()
    for chain_certificate in (certificate, *card.load_ca_certificates()):
        if not chain_certificate.not_valid_before_utc <= datetime.now(UTC) <= chain_certificate.not_valid_after_utc:
            raise SiteError(
                f"The certificate of {chain_certificate.subject.rfc4514_string()!r} is valid only from "
                f"{chain_certificate.not_valid_before_utc:%Y-%m-%d} "
                f"to {chain_certificate.not_valid_after_utc:%Y-%m-%d}. "
                "Use a current one, or correct this machine's clock."
            )
    peer_key = keys.generate_private_key()
    peer_root = keys.create_ca_certificate(peer_key, datetime.now(UTC))
    peer = keys.issue_tls_certificate(peer_root, peer_key, (), datetime.now(UTC))
    for usage in _USAGES_BY_ROLE[card.role]:
        validate_certificate_usage(certificate, usage)
        server, client = (identity, peer) if usage == "serverAuth" else (peer, identity)
        if not _try_handshake(server, client, card.get_ca_certificates_pem() + peer_root):
            raise SiteError(
                f"gRPC rejects the certificate of {card.subject!r} for {usage}. Check it and its chain for an "
                "unsupported signature algorithm, curve, critical extension or name constraint, and request another."
            )


def _try_handshake(server_identity: keys.TlsIdentity, client_identity: keys.TlsIdentity, roots: bytes) -> bool:
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    server_credentials = grpc.ssl_server_credentials(
        [(server_identity.key, server_identity.certificate)], roots, require_client_auth=True
    )
    client_credentials = grpc.ssl_channel_credentials(roots, client_identity.key, client_identity.certificate)
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.ssl_target_name_override", _get_host_name(server_identity.parse_certificate())),
    ]
    try:
        port = server.add_secure_port("127.0.0.1:0", server_credentials)
        server.start()
        with grpc.secure_channel(f"ipv4:127.0.0.1:{port}", client_credentials, options) as channel:
            stub = health_pb2_grpc.HealthStub(channel)
            stub.Check(health_pb2.HealthCheckRequest(), timeout=_HANDSHAKE_TIMEOUT_SECONDS)
    except (RuntimeError, grpc.RpcError):  # add_secure_port raises RuntimeError for a key that it cannot load.
        return False
    finally:
        server.stop(None).wait()
    return True


def _get_host_name(certificate: x509.Certificate) -> str:
    """Return a host name that the certificate is valid for. Without alternative names, gRPC uses the common name."""
    names = [
        str(name.value)
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]
    names += [str(attribute.value) for attribute in certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
    return next(iter(names), "localhost").replace("*", "host")
