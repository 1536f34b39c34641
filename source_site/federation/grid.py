"""An implementation of Flower's Grid on `FederationServicer`.

Flower's own transport is not used: its SuperLink does not request client certificates, and a SuperNode runs any
app that the SuperLink sends.
"""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from protocol.transport.federation_server import FederationServicer
from shared.errors import TrainingError
from shared.runtime.events import emit_event
from shared.storage.schemas import format_validation_error
from source_site.federation.serialization import decode_message, encode_message

ReplyT = TypeVar("ReplyT")

_MAX_ATTEMPT_COUNT = 3


class GrpcGrid(Grid):
    """A Grid whose node IDs are member indices. Only one batch of messages is pending at a time."""

    def __init__(self, servicer: FederationServicer, *, timeout_seconds: float) -> None:
        self._servicer = servicer
        self._timeout_seconds = timeout_seconds
        self._run = Run.create_empty(1)
        self._sent_messages: dict[int, Message] = {}

    @property
    def run(self) -> Run:
        """The Flower run, which the Grid interface requires."""
        return self._run

    def set_run(self, run: Run) -> None:
        """Replace the Flower run."""
        self._run = run

    def get_node_ids(self) -> list[int]:
        """Return the index of every member, connected or not."""
        return list(range(len(self._servicer.members)))

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        """Return a message addressed to the member with index `dst_node_id`."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Publish `messages` in place of the pending batch, and return their IDs."""
        self._sent_messages = {message.metadata.dst_node_id: message for message in messages}
        # The messages of a round share one content object, so the weights are encoded once.
        unique_messages = {id(message.content): message for message in self._sent_messages.values()}
        encoded_messages = {
            content_id: encode_message(message.metadata.message_type, message.content)
            for content_id, message in unique_messages.items()
        }
        self._servicer.publish_messages(
            {node_id: encoded_messages[id(message.content)] for node_id, message in self._sent_messages.items()}
        )
        return list(map(str, self._sent_messages))

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies received so far, and end the pending batch. `message_ids` is ignored."""
        return list(self._collect_replies(lambda reply: reply, quorum=0, timeout_seconds=0.0).values())

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Publish `messages`, and wait `timeout` seconds for replies, or for all replies if there is no timeout."""
        message_ids = self.push_messages(messages)
        quorum = 0 if timeout else len(message_ids)
        return list(self._collect_replies(lambda reply: reply, quorum=quorum, timeout_seconds=timeout or 0.0).values())

    def request_with_quorum(
        self, messages: Iterable[Message], parse_reply: Callable[[Message], ReplyT], *, quorum: int
    ) -> dict[int, ReplyT]:
        """Return at least `quorum` parsed replies by member index.

        A reply is invalid if `parse_reply` raises ValueError. Without a quorum, the request is repeated to the
        members that have no valid reply.

        Raises:
            TrainingError: If there is still no quorum after the last attempt.
        """
        requests = list(messages)
        valid_replies: dict[int, ReplyT] = {}
        for _ in range(_MAX_ATTEMPT_COUNT):
            self.push_messages(message for message in requests if message.metadata.dst_node_id not in valid_replies)
            valid_replies |= self._collect_replies(
                parse_reply, quorum=quorum - len(valid_replies), timeout_seconds=self._timeout_seconds
            )
            if len(valid_replies) >= quorum:
                return {node_id: valid_replies[node_id] for node_id in sorted(valid_replies)}
        missing_ids = sorted(self._sent_messages.keys() - valid_replies.keys())
        missing_names = ", ".join(self._servicer.members[node_id].name for node_id in missing_ids)
        raise TrainingError(
            f"{len(valid_replies)} member(s) sent a valid reply, expected at least {quorum}; "
            f"none came from: {missing_names}. Repeat the command to resume."
        )

    def _collect_replies(
        self, parse_reply: Callable[[Message], ReplyT], *, quorum: int, timeout_seconds: float
    ) -> dict[int, ReplyT]:
        encoded_replies = self._servicer.wait_for_replies(min_reply_count=quorum, timeout_seconds=timeout_seconds)
        replies = {}
        for node_id in sorted(encoded_replies):
            try:
                _, content = decode_message(encoded_replies.pop(node_id))
                replies[node_id] = parse_reply(Message(content, reply_to=self._sent_messages[node_id]))
            except ValueError as error:
                member_name = self._servicer.members[node_id].name
                emit_event(
                    "answer-rejected", logging.WARNING, member=member_name, reason=format_validation_error(error)
                )
        return replies
