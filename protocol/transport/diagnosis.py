"""Diagnosis of a failed call. gRPC reports most connection errors identically, so the server is probed directly."""

import base64
import socket
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from http.client import HTTPConnection, HTTPException
from urllib.parse import unquote, urlsplit

import grpc
from cryptography import x509

from protocol.site.identity import SiteIdentity
from protocol.transport.address import Address

_PROBE_TIMEOUT_SECONDS = 5.0
_NOT_TRUSTED_MESSAGE = (
    "The source does not trust this site. Its operator must pin this site's card.json with `segbridge trust`."
)
_MESSAGES_BY_STATUS = {
    grpc.StatusCode.NOT_FOUND: (
        "The source has no current release for this site. Its operator makes one with `segbridge source release`."
    ),
    grpc.StatusCode.PERMISSION_DENIED: _NOT_TRUSTED_MESSAGE,
    grpc.StatusCode.FAILED_PRECONDITION: "The coordinator has not named this site with --member.",
    grpc.StatusCode.UNIMPLEMENTED: (
        "The source speaks another version of the protocol, or runs another command there. Upgrade segbridge on both."
    ),
}


class _ProxyError(Exception):
    """The HTTP proxy did not open a tunnel."""


def diagnose_rpc_failure(
    status: grpc.StatusCode, address: Address, peers: Sequence[SiteIdentity], proxy: str | None
) -> str:
    """Return a message for the operator that names the cause of a failed call and its remedy."""
    if status in _MESSAGES_BY_STATUS:
        return _MESSAGES_BY_STATUS[status]
    if status not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return f"The source at {address} failed ({status.name}). Its operator will find the cause in its output."
    try:
        certificate = _fetch_server_certificate(address, proxy)
    except _ProxyError as error:
        return f"The proxy in site.toml did not connect to {address}: {error}."
    except socket.gaierror:
        return f"The name {address.host!r} does not resolve. Check its spelling and this machine's DNS."
    except ConnectionRefusedError:
        return f"Nothing is listening at {address}. Check the port, and that segbridge is running there."
    except TimeoutError:
        return f"{address} does not answer. A firewall may be dropping the connection; a bundle also travels as a file."
    except (OSError, ValueError):
        return f"{address} cannot be reached, or does not speak TLS. Check the address and any proxy on the way."
    if error_message := _describe_certificate_error(certificate, address, peers):
        return error_message
    if status == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"The source at {address} stopped sending. Fetch again to resume."
    return f"{address} closed the connection. {_NOT_TRUSTED_MESSAGE} If that was done, compare the two clocks."


def describe_validity_error(description: str, certificate: x509.Certificate) -> str | None:
    """Return a message that starts with `description` if the certificate is not currently valid, otherwise None."""
    now = datetime.now(UTC)
    if now < certificate.not_valid_before_utc:
        valid_from = certificate.not_valid_before_utc
        return f"{description} is not valid until {valid_from:%Y-%m-%d %H:%M} UTC. A clock is wrong."
    if now > certificate.not_valid_after_utc:
        return (
            f"{description} expired on {certificate.not_valid_after_utc:%Y-%m-%d}. "
            "Renew it, or correct this machine's clock."
        )
    return None


def _open_socket(address: Address, proxy: str | None) -> socket.socket:
    """Connect to `address` by the same route as gRPC: directly, or through `proxy`."""
    if proxy is None:
        return socket.create_connection((address.host, address.port), _PROBE_TIMEOUT_SECONDS)
    try:
        url = urlsplit(proxy)
        credentials = base64.b64encode(unquote(f"{url.username}:{url.password}").encode()).decode()
        tunnel = HTTPConnection(url.hostname or "", url.port, timeout=_PROBE_TIMEOUT_SECONDS)
        headers = {"Proxy-Authorization": f"Basic {credentials}"} if url.username else {}
        tunnel.set_tunnel(address.host, address.port, headers)
        tunnel.connect()
    except (OSError, ValueError, HTTPException) as error:
        raise _ProxyError(str(error)) from error
    return tunnel.sock


def _fetch_server_certificate(address: Address, proxy: str | None) -> x509.Certificate:
    """Return the server's unverified certificate, for diagnosis only. No application data is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with (
        _open_socket(address, proxy) as tcp_socket,
        context.wrap_socket(tcp_socket, server_hostname=address.host) as tls_socket,
    ):
        return x509.load_der_x509_certificate(tls_socket.getpeercert(binary_form=True) or b"")


def _describe_certificate_error(
    certificate: x509.Certificate, address: Address, peers: Sequence[SiteIdentity]
) -> str | None:
    issuer = certificate.issuer.rfc4514_string()
    owner = next((card for card in peers if card.is_issuer_of(certificate)), None)
    if owner is None:
        if issuer.startswith("CN=segbridge authority"):
            return f"{address} is a segbridge site that this site does not trust. Pin its card with `segbridge trust`."
        return (
            f"{address} presents a certificate from {issuer!r} that is on no pinned card: another service, or a "
            "proxy that intercepts TLS. Ask for an exemption, or carry the bundle as a file."
        )
    for chain_certificate in (certificate, *owner.load_ca_certificates()):
        if error_message := describe_validity_error("The source's certificate", chain_certificate):
            return error_message
    host_names = [
        str(name.value).lower()
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
    ]
    if not any(fnmatchcase(address.host.lower(), name) for name in host_names):
        return (
            f"The source's certificate is for {', '.join(host_names) or 'no host'}, not {address.host}. "
            "Use one of those, or have its operator add the name to `hosts` in site.toml."
        )
    return None
