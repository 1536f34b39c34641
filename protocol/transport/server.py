"""A site's gRPC server. It always requires mutual TLS, and sends peers only fixed error messages."""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import grpc
from cryptography import x509
from grpc_health.v1 import health, health_pb2_grpc

from protocol.site.certificates import get_tls_identity
from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from protocol.site.tls_compatibility import validate_certificate_usage
from protocol.site.trust import list_trusted_cards
from protocol.transport.address import Address
from shared.errors import SegbridgeError, TransportError
from shared.runtime.events import emit_event

CHUNK_BYTES = 1 << 18  # Each download holds a few copies of a chunk, so this bounds the server's memory.
MAX_CALL_SECONDS = 600
_WORKER_COUNT = 64
_SHUTDOWN_GRACE_SECONDS = 5
_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 60_000),
)


class RpcRejectedError(Exception):
    """Rejects a call with a status `code` and a fixed `message`, both of which are sent to the peer."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        self.code = code
        self.message = message


@contextmanager
def sanitize_rpc_errors(context: grpc.ServicerContext) -> Iterator[None]:
    """Convert exceptions to fixed messages. By default gRPC sends the exception's text, which can contain a path."""
    try:
        yield
    except RpcRejectedError as rejection:
        emit_event("refused", peer=context.peer(), reason=rejection.message)
        context.abort(rejection.code, rejection.message)
    except Exception as error:
        emit_event("request-failed", logging.ERROR, peer=context.peer(), reason=f"{type(error).__name__}: {error}")
        context.abort(grpc.StatusCode.INTERNAL, "internal error")


def require_deadline(context: grpc.ServicerContext) -> None:
    """Reject a call whose deadline exceeds `MAX_CALL_SECONDS`, so that a stalled peer cannot hold a worker."""
    if context.time_remaining() > MAX_CALL_SECONDS:
        raise RpcRejectedError(grpc.StatusCode.INVALID_ARGUMENT, "set a deadline")


def authenticate_peer(site: Site, context: grpc.ServicerContext) -> SiteIdentity:
    """Return the caller's pinned card. Call this for each RPC, because a connection can outlive a revocation."""
    auth_context: Mapping[str, Any] = context.auth_context()
    certificate = x509.load_pem_x509_certificate(auth_context["x509_pem_cert"][0])
    owners = [card for card in list_trusted_cards(site) if card.is_issuer_of(certificate)]
    # A card can copy another card's CA certificate, which makes the caller's identity ambiguous.
    if len(owners) != 1 or certificate.not_valid_after_utc < datetime.now(UTC):
        raise RpcRejectedError(grpc.StatusCode.PERMISSION_DENIED, "not trusted")
    return owners[0]


@contextmanager
def run_server(
    site: Site, listen_address: Address, register_servicer: Callable[[grpc.Server], None], *, max_request_bytes: int
) -> Iterator[Address]:
    """Serve until the `with` block exits. Yields the bound address, with the assigned port if port 0 was given."""
    reloader = CertificateReloader(site)
    options = (*_SERVER_OPTIONS, ("grpc.max_receive_message_length", max_request_bytes))
    server = grpc.server(ThreadPoolExecutor(_WORKER_COUNT), options=options)
    health_servicer = health.HealthServicer()
    register_servicer(server)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    credentials = grpc.dynamic_ssl_server_credentials(
        reloader.initial_configuration, reloader.reload_if_changed, require_client_authentication=True
    )
    try:
        address = replace(listen_address, port=server.add_secure_port(str(listen_address), credentials))
    except RuntimeError:
        raise TransportError(
            f"Cannot listen on {listen_address}: the port is in use, or the address is not this machine's."
        ) from None
    server.start()
    emit_event("listening", address=str(address))
    try:
        yield address
    finally:
        health_servicer.enter_graceful_shutdown()
        server.stop(_SHUTDOWN_GRACE_SECONDS).wait()
        emit_event("stopped")


class CertificateReloader:
    """Supplies the TLS configuration for each new connection, so that changes apply without a restart."""

    def __init__(self, site: Site) -> None:
        self._root = site.root
        self._inputs, self.initial_configuration = self._load_configuration(site)

    def reload_if_changed(self) -> Any:
        """Return a new certificate configuration, or None if its inputs are unchanged.

        Replacing the configuration during another handshake can crash gRPC (grpc/grpc#36693), so it must be rare.
        """
        try:
            inputs, configuration = self._load_configuration(Site.open(self._root))
        except (SegbridgeError, OSError) as error:  # Keep the last valid configuration during an edit.
            emit_event("reload-failed", logging.ERROR, reason=str(error))
            return None
        has_changed = inputs != self._inputs
        self._inputs = inputs
        return configuration if has_changed else None

    @staticmethod
    def _load_configuration(site: Site) -> tuple[object, Any]:
        """Return the inputs that determine the configuration, for change detection, and the configuration."""
        identity = get_tls_identity(site)
        settings = site.read_settings()
        validate_certificate_usage(identity.parse_certificate(), "serverAuth")
        # The site's own CA is included for health checks.
        roots = b"".join(card.get_ca_certificates_pem() for card in (site.card, *list_trusted_cards(site)))
        # A self-issued certificate differs on every call, so it is replaced only daily or when `hosts` changes.
        certificate_inputs = identity if settings.tls else (settings.hosts, datetime.now(UTC).date())
        configuration = grpc.ssl_server_certificate_configuration([(identity.key, identity.certificate)], roots)
        return (roots, certificate_inputs), configuration
