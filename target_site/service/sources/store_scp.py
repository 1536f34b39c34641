"""The C-STORE SCP, which also answers C-ECHO. Each connection has a thread."""

import logging
import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import BoundedSemaphore, Thread
from typing import Any, Self

from protocol.site.settings import DicomCaller, DicomSettings
from protocol.transport.address import Address
from shared.errors import InputError, TransportError
from shared.runtime.events import emit_event
from target_site.service.sources.base import InputSource, InstanceSink
from target_site.service.sources.instance_header import InstanceTooLargeError, read_instance_header
from target_site.service.sources.store_scp_association import Association, Rejection, Request, build_supported_contexts
from target_site.service.sources.store_scp_messages import C_ECHO_RQ, Status

_SHUTDOWN_POLL_SECONDS = 0.25
_CONNECTIONS_PER_ASSOCIATION = 4
"""Connections beyond `max_associations` are needed to tell their callers to retry later."""


class StoreScp(InputSource):
    """An input source that listens while it is entered. With no listed callers, it binds to loopback only."""

    def __init__(
        self, address: Address, settings: DicomSettings, tls_context: ssl.SSLContext | None, sink: InstanceSink
    ) -> None:
        self.address = address
        """The address that is bound, once the source has been entered."""
        self._settings = settings
        self._tls_context = tls_context
        self._sink = sink

    def __enter__(self) -> Self:
        build_supported_contexts()  # Loads the codecs before the first caller waits for them.
        try:
            host = _resolve_host(self.address.host)[0]
            if not self._settings.callers and not ip_address(host).is_loopback:
                reason = f"site.toml lists no [[dicom.callers]], so 127.0.0.1 is bound instead of {self.address.host}"
                emit_event("dicom-loopback-only", logging.WARNING, reason=reason)
                host = "127.0.0.1"
            self._server = _Server(Address(host, self.address.port), self._settings, self._tls_context, self._sink)
        except OSError as error:
            raise TransportError(f"Cannot listen for DICOM on {self.address}: {error}.") from error
        self.address = Address(host, self._server.server_address[1])
        Thread(target=self._server.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], name="store-scp", daemon=True).start()
        is_secure = self._tls_context is not None
        emit_event("dicom-listening", address=str(self.address), ae_title=self._settings.ae_title, tls=is_secure)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._server.shutdown()
        self._server.disconnect_peers()
        self._server.server_close()  # Joins the connections' threads, so none uses the sink afterwards.


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    request_queue_size = 64

    def __init__(
        self, address: Address, settings: DicomSettings, tls_context: ssl.SSLContext | None, sink: InstanceSink
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._settings = settings
        self._tls_context = tls_context
        self._sink = sink
        self._connections: set[socket.socket] = set()
        self._association_slots = BoundedSemaphore(settings.max_associations)
        super().__init__((address.host, address.port), BaseRequestHandler)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, peer_address = self.socket.accept()
        connection.settimeout(self._settings.timeout_seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls_context:  # The first read does the handshake, so a silent peer blocks only its own thread.
            connection = self._tls_context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self._connections.add(connection)
        return connection, peer_address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if len(self._connections) > _CONNECTIONS_PER_ASSOCIATION * self._settings.max_associations:
            emit_event("association-rejected", logging.WARNING, peer=client_address[0], reason="too many connections")
            return False
        return True

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        request.close()

    def disconnect_peers(self) -> None:
        for connection in self._connections.copy():
            with suppress(OSError):  # SSLSocket.shutdown would make a concurrent read return undecrypted bytes.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def finish_request(self, request: Any, client_address: Any) -> None:
        peer = client_address[0]
        callers = find_callers_at_address(self._settings.callers, peer)
        if self._settings.callers and not callers:
            reason = "its address is not in dicom.callers"
            emit_event("association-rejected", logging.WARNING, peer=peer, reason=reason)
            return
        association = Association(request, self._settings.max_instance_bytes)
        try:
            self._serve_association(association, peer, callers)
        except Exception as error:
            # The text of an unexpected exception could quote the data set.
            reason = str(error) if isinstance(error, OSError) or type(error) is ValueError else type(error).__name__
            emit_event("association-aborted", logging.WARNING, peer=peer, reason=reason)
            association.abort()

    def _serve_association(self, association: Association, peer: str, callers: Sequence[DicomCaller]) -> None:
        if (proposal := association.receive_association_request()) is None:
            return
        if callers and proposal.calling_ae_title not in {caller.ae_title for caller in callers}:
            rejection = Rejection.UNKNOWN_CALLING_AE_TITLE
            reason = f"the calling AE title {proposal.calling_ae_title!r} is not in dicom.callers for this address"
        elif proposal.called_ae_title != self._settings.ae_title:
            rejection = Rejection.UNKNOWN_CALLED_AE_TITLE
            reason = f"the called AE title is {proposal.called_ae_title!r}, expected {self._settings.ae_title!r}"
        elif not self._association_slots.acquire(blocking=False):
            rejection = Rejection.LOCAL_LIMIT_EXCEEDED
            reason = f"dicom.max_associations, {self._settings.max_associations}, is reached"
        else:
            try:
                association.accept(proposal)
                for request in association.iterate_requests():
                    association.send_response(request, self._handle_request(request, peer))
            finally:
                self._association_slots.release()
            return
        emit_event("association-rejected", logging.WARNING, peer=peer, reason=reason)
        association.reject(rejection)

    def _handle_request(self, request: Request, peer: str) -> Status:
        if request.command.command_field == C_ECHO_RQ:
            return Status.SUCCESS
        status, reason = self._store_instance(request)
        if status != Status.SUCCESS:
            emit_event("instance-rejected", logging.WARNING, peer=peer, status=f"{status:04X}", reason=reason)
        return status

    def _store_instance(self, request: Request) -> tuple[Status, str]:
        """Return the status, and the reason for a failure. Success means that the sink has stored the instance."""
        max_bytes = self._settings.max_instance_bytes
        try:
            if request.encoded is None:
                raise InstanceTooLargeError(max_bytes)
            header = read_instance_header(request.encoded, max_bytes)
            if header.get("SOPInstanceUID") != request.command.sop_instance_uid:
                return Status.DATA_SET_MISMATCH, "SOPInstanceUID differs from the request's AffectedSOPInstanceUID"
            self._sink.store_instance(request.encoded, header)
        except InstanceTooLargeError as error:
            return Status.TOO_LARGE, str(error)
        except InputError:
            return Status.CANNOT_UNDERSTAND, "the data set is malformed, or its identifiers are unusable"
        except OSError as error:
            return Status.OUT_OF_RESOURCES, f"it could not be stored: {error.strerror or type(error).__name__}"
        return Status.SUCCESS, ""


def find_callers_at_address(callers: Sequence[DicomCaller], peer: str) -> list[DicomCaller]:
    """Return the `callers` whose host has the IP address `peer`. Host names are resolved on each call."""
    peer_address = ip_address(peer)
    peer_address = getattr(peer_address, "ipv4_mapped", None) or peer_address
    matching_callers = []
    for caller in callers:
        with suppress(OSError):  # A name that does not resolve matches no address.
            networks = [caller.host] if "/" in caller.host else _resolve_host(caller.host)
            if any(peer_address in ip_network(network) for network in networks):
                matching_callers.append(caller)
    return matching_callers


def _resolve_host(host: str) -> list[str]:
    """Return the IP addresses of `host`, IPv4 first."""
    return [str(entry[4][0]) for entry in sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))]
