"""A member's connection to the coordinator, which reconnects after a transport error."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from protocol.bundle.archive import MAX_BUNDLE_BYTES
from protocol.site.directory import Site
from protocol.site.trust import get_trusted_card
from protocol.transport.address import Address
from protocol.transport.chunking import join_chunks, split_into_chunks
from protocol.transport.client import open_channel
from protocol.wire.federation_pb2 import NextRequest
from protocol.wire.federation_pb2_grpc import FederationStub
from shared.errors import TransportError
from shared.runtime.events import emit_event

ResultT = TypeVar("ResultT")

_CALL_TIMEOUT_SECONDS = 540.0
_RETRY_BACKOFF_SECONDS = 1.0


@dataclass(frozen=True)
class FederationClient:
    """Receives the coordinator's messages and sends replies, on a new connection for each call."""

    site: Site
    coordinator_name: str
    """Looked up in the trust store for each call, so that revoking the card takes effect immediately."""
    address: Address
    timeout_seconds: float
    """How long to retry a failing call."""

    def receive_message(self) -> tuple[bytes, bytes]:
        """Block until the coordinator publishes a message, and return its request ID and bytes."""
        while True:
            request_id, message = self._call_with_retries(
                lambda stub: join_chunks(
                    stub.Next(NextRequest(), timeout=_CALL_TIMEOUT_SECONDS), max_bytes=MAX_BUNDLE_BYTES
                )
            )
            if message:
                return request_id, message

    def send_reply(self, request_id: bytes, message: bytes) -> None:
        """Send the reply to `request_id`. An empty `message` reports that this member failed."""
        self._call_with_retries(
            lambda stub: stub.Answer(split_into_chunks(request_id, message), timeout=_CALL_TIMEOUT_SECONDS)
        )

    def _call_with_retries(self, call: Callable[[FederationStub], ResultT]) -> ResultT:
        deadline = time.monotonic() + self.timeout_seconds
        last_reason = ""
        while True:
            try:
                coordinator_card = get_trusted_card(self.site, self.coordinator_name)
                with open_channel(self.site, self.address, [coordinator_card]) as channel:
                    return call(FederationStub(channel))
            except TransportError as error:
                if time.monotonic() >= deadline:
                    raise
                if str(error) != last_reason:
                    last_reason = str(error)
                    emit_event("coordinator-unreachable", logging.WARNING, reason=last_reason)
                time.sleep(_RETRY_BACKOFF_SECONDS)
