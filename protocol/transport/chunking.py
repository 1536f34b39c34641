"""Streaming of a federation message in chunks, because gRPC limits the size of a single message."""

from collections.abc import Iterable, Iterator

from protocol.transport.server import CHUNK_BYTES
from protocol.wire.federation_pb2 import MessageChunk


def split_into_chunks(request_id: bytes, message: bytes) -> Iterator[MessageChunk]:
    """Yield `message` in chunks of at most `CHUNK_BYTES`. An empty message yields no chunk."""
    for offset in range(0, len(message), CHUNK_BYTES):
        yield MessageChunk(request_id=request_id, data=message[offset : offset + CHUNK_BYTES])


def join_chunks(chunks: Iterable[MessageChunk], *, max_bytes: int) -> tuple[bytes, bytes]:
    """Return the request ID and the message. Raises ValueError as soon as the message exceeds `max_bytes`."""
    request_id = b""
    message = bytearray()
    for chunk in chunks:
        request_id = chunk.request_id
        message += chunk.data
        if len(message) > max_bytes:
            raise ValueError(f"message has at least {len(message):,} bytes, expected at most {max_bytes:,}")
    return request_id, bytes(message)
