"""The coordinator's gRPC service. It holds one pending message for each member, which polls for it and replies."""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from threading import Condition

import grpc

from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from protocol.transport.address import Address
from protocol.transport.chunking import join_chunks, split_into_chunks
from protocol.transport.server import (
    CHUNK_BYTES,
    RpcRejectedError,
    authenticate_peer,
    require_deadline,
    run_server,
    sanitize_rpc_errors,
)
from protocol.wire import federation_pb2, federation_pb2_grpc
from shared.runtime.events import emit_event

MAX_MEMBER_COUNT = 50  # Each member's long poll occupies one of the server's worker threads.
_LONG_POLL_TIMEOUT_SECONDS = 10.0
_MAX_REPLY_EXCESS_BYTES = 256 << 20  # How much larger than its request a reply may be.


class FederationServicer(federation_pb2_grpc.FederationServicer):
    """Exchanges messages with members, which are identified by their index in `members`."""

    def __init__(self, site: Site, members: Sequence[SiteIdentity]) -> None:
        self.members = members
        self._site = site
        self._condition = Condition()
        self._is_open = True
        self._request_id = b""
        self._pending_messages: dict[int, bytes] = {}
        self._replies: dict[int, bytes] = {}
        # Members that failed or timed out, and have not polled since. `wait_for_replies` does not wait for them.
        self._absent_members: set[int] = set()

    def run_server(self, listen_address: Address) -> AbstractContextManager[Address]:
        """Return a context manager that serves this service and yields the bound address."""
        register = partial(federation_pb2_grpc.add_FederationServicer_to_server, self)
        return run_server(self._site, listen_address, register, max_request_bytes=2 * CHUNK_BYTES)

    def publish_messages(self, messages: Mapping[int, bytes]) -> None:
        """Replace the pending messages, keyed by member index, under a new request ID."""
        with self._condition:
            self._request_id = secrets.token_bytes(16)
            self._pending_messages = dict(messages)
            self._replies = {}
            self._condition.notify_all()

    def wait_for_replies(self, *, min_reply_count: int, timeout_seconds: float) -> dict[int, bytes]:
        """Block until `min_reply_count` replies arrive, then wait up to `timeout_seconds` for the remaining members.

        Returns:
            The serialized reply of each member, keyed by member index.
        """
        with self._condition:
            while not self._condition.wait_for(lambda: len(self._replies) >= min_reply_count, timeout=60):
                emit_event("waiting", members=[self.members[index].name for index in self._pending_messages])
            self._condition.wait_for(lambda: self._pending_messages.keys() <= self._absent_members, timeout_seconds)
            for member_index in self._pending_messages.keys() - self._absent_members:
                emit_event("member-late", logging.WARNING, member=self.members[member_index].name)
            self._absent_members |= self._pending_messages.keys()
            replies = self._replies
            self._pending_messages = {}
            self._replies = {}
            return replies

    def close(self) -> None:
        """End all long polls, so that the server can stop immediately."""
        with self._condition:
            self._is_open = False
            self._condition.notify_all()

    def Next(  # noqa: N802
        self, request: federation_pb2.NextRequest, context: grpc.ServicerContext
    ) -> Iterator[federation_pb2.MessageChunk]:
        """Stream the caller's pending message, or nothing if the long poll times out."""
        with sanitize_rpc_errors(context):
            member_index = self._authenticate_member(context)
            with self._condition:
                self._absent_members.discard(member_index)
                self._condition.wait_for(
                    lambda: member_index in self._pending_messages or not self._is_open, _LONG_POLL_TIMEOUT_SECONDS
                )
                request_id = self._request_id
                message = self._pending_messages.get(member_index, b"")
            self._authenticate_member(context)  # The card may have been revoked during the wait.
            yield from split_into_chunks(request_id, message)

    def Answer(  # noqa: N802
        self, chunks: Iterator[federation_pb2.MessageChunk], context: grpc.ServicerContext
    ) -> federation_pb2.Acknowledgement:
        """Record the caller's reply if it matches the current request ID."""
        with sanitize_rpc_errors(context):
            member_index = self._authenticate_member(context)
            max_bytes = len(self._pending_messages.get(member_index, b"")) + _MAX_REPLY_EXCESS_BYTES
            try:
                request_id, reply = join_chunks(chunks, max_bytes=max_bytes)
            except ValueError:
                raise RpcRejectedError(grpc.StatusCode.RESOURCE_EXHAUSTED, "too large") from None
            with self._condition:
                if not reply:  # The member failed. Its message stays pending until it reconnects.
                    emit_event("member-failed", logging.WARNING, member=self.members[member_index].name)
                    self._absent_members.add(member_index)
                elif request_id == self._request_id and member_index in self._pending_messages:
                    del self._pending_messages[member_index]
                    self._replies[member_index] = reply
                self._condition.notify_all()
            return federation_pb2.Acknowledgement()

    def _authenticate_member(self, context: grpc.ServicerContext) -> int:
        caller = authenticate_peer(self._site, context)
        fingerprints = [card.fingerprint for card in self.members]
        if caller.fingerprint not in fingerprints:
            raise RpcRejectedError(grpc.StatusCode.FAILED_PRECONDITION, "not a member")
        require_deadline(context)
        return fingerprints.index(caller.fingerprint)
