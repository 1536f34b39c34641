"""The acceptor's side of one association (PS3.8), on a blocking socket.

pynetdicom encodes the association PDUs and negotiates the presentation contexts. Its `AE` server is not used: it
limits the length of neither a PDU nor a data set, and it polls between two threads for each association.
"""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cache

from pydicom import uid
from pydicom.pixels import get_decoder
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID, AllStoragePresentationContexts, build_context
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import A_ASSOCIATE, ImplementationClassUIDNotification, MaximumLengthNotification
from pynetdicom.presentation import PresentationContext, negotiate_as_acceptor
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from target_site.service.sources.store_scp_messages import Command, Status, encode_file_header, encode_response

MAX_PDU_LENGTH = 1 << 20

_MAX_COMMAND_LENGTH = 1 << 12
_PDU_HEADER = struct.Struct(">BxL")
_PDV_HEADER = struct.Struct(">LBB")
_COMMAND_BIT = 1
_LAST_FRAGMENT_BIT = 2
# In order of preference. Lossy syntaxes are last, so that a sender that offers a choice never has to discard data.
_TRANSFER_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.RLELossless,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.JPEGLSNearLossless,
    uid.JPEG2000,
    uid.HTJ2K,
    uid.JPEGExtended12Bit,
    uid.JPEGBaseline8Bit,
)


class _PduType(IntEnum):
    ASSOCIATE_RQ = 1
    ASSOCIATE_RJ = 3
    DATA = 4
    RELEASE_RQ = 5
    RELEASE_RP = 6
    ABORT = 7


class Rejection(Enum):
    """The result, source and reason of an A-ASSOCIATE-RJ PDU (PS3.8 table 9-21)."""

    UNKNOWN_CALLING_AE_TITLE = (1, 1, 3)
    UNKNOWN_CALLED_AE_TITLE = (1, 1, 7)
    LOCAL_LIMIT_EXCEEDED = (2, 3, 2)


@dataclass(frozen=True)
class Request:
    """A complete request message."""

    context_id: int
    command: Command
    encoded: bytes | None
    """The data set as a Part 10 file, or None if it exceeded the size limit."""


@cache
def build_supported_contexts() -> list[PresentationContext]:
    """Return verification and every storage SOP class, each with the transfer syntaxes that can be decoded.

    Objects that are not scans are accepted too, because a sender treats one rejection as a failure of the whole study.
    """
    syntaxes: list[str | uid.UID] = [syntax for syntax in _TRANSFER_SYNTAXES if get_decoder(syntax).is_available]
    sop_classes = [Verification, *(context.abstract_syntax for context in AllStoragePresentationContexts)]
    return [build_context(sop_class, syntaxes) for sop_class in sop_classes if sop_class]


class Association:
    """One connection. Its methods raise OSError if it fails, and ValueError if the peer violates the protocol."""

    def __init__(self, connection: socket.socket, max_instance_bytes: int) -> None:
        self._connection = connection
        self._max_instance_bytes = max_instance_bytes
        self._transfer_syntaxes: dict[int, str] = {}
        self._peer_max_pdu_length = MAX_PDU_LENGTH

    def receive_association_request(self) -> A_ASSOCIATE | None:
        """Return the A-ASSOCIATE request, or None if the peer disconnects without one, as a TCP health check does."""
        try:
            pdu_type, body = self._receive_pdu()
        except ConnectionError:
            return None
        if pdu_type != _PduType.ASSOCIATE_RQ:
            raise ValueError(f"the first PDU has type {pdu_type}, expected A-ASSOCIATE-RQ")
        pdu = A_ASSOCIATE_RQ()
        try:
            pdu.decode(_PDU_HEADER.pack(pdu_type, len(body)) + body)
            return pdu.to_primitive()
        except Exception as error:  # pynetdicom raises many types for malformed data.
            raise ValueError("the A-ASSOCIATE-RQ PDU is malformed") from error

    def reject(self, rejection: Rejection) -> None:
        """Send A-ASSOCIATE-RJ."""
        self._send_pdu(_PduType.ASSOCIATE_RJ, bytes([0, *rejection.value]))

    def accept(self, request: A_ASSOCIATE) -> None:
        """Negotiate the presentation contexts of `request`, and send A-ASSOCIATE-AC."""
        contexts, _ = negotiate_as_acceptor(request.presentation_context_definition_list, build_supported_contexts())
        for context in contexts:
            if context.result == 0 and context.context_id:
                self._transfer_syntaxes[context.context_id] = context.transfer_syntax[0]
        self._peer_max_pdu_length = request.maximum_length_received or MAX_PDU_LENGTH
        max_length = MaximumLengthNotification()
        max_length.maximum_length_received = MAX_PDU_LENGTH
        implementation = ImplementationClassUIDNotification()
        implementation.implementation_class_uid = PYNETDICOM_IMPLEMENTATION_UID
        response = A_ASSOCIATE()
        response.application_context_name = uid.UID("1.2.840.10008.3.1.1.1")
        response.calling_ae_title = request.calling_ae_title
        response.called_ae_title = request.called_ae_title
        response.presentation_context_definition_results_list = contexts
        response.user_information = [max_length, implementation]
        self._connection.sendall(A_ASSOCIATE_AC(response).encode())

    def iterate_requests(self) -> Iterator[Request]:
        """Yield each request until the peer releases or aborts the association."""
        command_bytes = b""
        command = None
        data_set = bytearray()
        byte_count = 0
        for context_id, control, fragment in self._iterate_fragments():
            if bool(control & _COMMAND_BIT) != (command is None):
                raise ValueError("the command and data set fragments are out of order")
            if command is None:
                command_bytes += fragment
                if len(command_bytes) > _MAX_COMMAND_LENGTH:
                    raise ValueError(f"the command set exceeds {_MAX_COMMAND_LENGTH} bytes")
                if not control & _LAST_FRAGMENT_BIT:
                    continue
                command = Command.from_bytes(command_bytes)
                data_set = bytearray(encode_file_header(command, self._transfer_syntaxes[context_id]))
                if command.has_data_set:
                    continue
            else:
                byte_count += len(fragment)
                if byte_count <= self._max_instance_bytes:  # The rest is discarded, so that a status can follow.
                    data_set += fragment
                if not control & _LAST_FRAGMENT_BIT:
                    continue
            encoded = bytes(data_set) if byte_count <= self._max_instance_bytes else None
            data_set.clear()
            yield Request(context_id, command, encoded)
            command_bytes = b""
            command = None
            byte_count = 0

    def send_response(self, request: Request, status: Status) -> None:
        """Answer `request`, in fragments that respect the peer's maximum PDU length."""
        response = encode_response(request.command, status)
        fragment_length = max(self._peer_max_pdu_length - _PDV_HEADER.size, 2) // 2 * 2
        for offset in range(0, len(response), fragment_length):
            fragment = response[offset : offset + fragment_length]
            control = _COMMAND_BIT | (_LAST_FRAGMENT_BIT if offset + fragment_length >= len(response) else 0)
            self._send_pdu(_PduType.DATA, _PDV_HEADER.pack(len(fragment) + 2, request.context_id, control) + fragment)

    def abort(self) -> None:
        """Send A-ABORT with the service provider as its source, if the connection is still open."""
        with suppress(OSError):
            self._send_pdu(_PduType.ABORT, bytes([0, 0, 2, 0]))

    def _iterate_fragments(self) -> Iterator[tuple[int, int, memoryview]]:
        """Yield the presentation context ID, message control header and data of each presentation data value."""
        while True:
            pdu_type, body = self._receive_pdu()
            if pdu_type == _PduType.RELEASE_RQ:
                self._send_pdu(_PduType.RELEASE_RP, bytes(4))
            if pdu_type in (_PduType.RELEASE_RQ, _PduType.ABORT):
                return
            if pdu_type != _PduType.DATA:
                raise ValueError(f"a PDU has type {pdu_type}, expected P-DATA-TF, A-RELEASE-RQ or A-ABORT")
            items = memoryview(body)
            while items:
                item_length = 4 + int.from_bytes(items[:4])  # The length field does not count itself.
                if not _PDV_HEADER.size <= item_length <= len(items):
                    raise ValueError(f"a presentation data value has {item_length} bytes, with {len(items)} in its PDU")
                _, context_id, control = _PDV_HEADER.unpack_from(items)
                if context_id not in self._transfer_syntaxes:
                    raise ValueError(f"presentation context {context_id} was not accepted")
                yield context_id, control, items[_PDV_HEADER.size : item_length]
                items = items[item_length:]

    def _receive_pdu(self) -> tuple[int, bytearray]:
        pdu_type, length = _PDU_HEADER.unpack(self._receive_bytes(_PDU_HEADER.size))
        if length > MAX_PDU_LENGTH:
            raise ValueError(f"a PDU declares {length} bytes, expected at most {MAX_PDU_LENGTH}")
        return pdu_type, self._receive_bytes(length)

    def _receive_bytes(self, byte_count: int) -> bytearray:
        data = bytearray(byte_count)
        remaining = memoryview(data)
        while remaining:
            if not (received_count := self._connection.recv_into(remaining)):
                raise ConnectionError("the peer closed the connection without releasing the association")
            remaining = remaining[received_count:]
        return data

    def _send_pdu(self, pdu_type: _PduType, body: bytes) -> None:
        self._connection.sendall(_PDU_HEADER.pack(pdu_type, len(body)) + body)
        # After a reply, Linux delays its acknowledgments, which stalls a sender that uses Nagle's algorithm for 40 ms.
        if hasattr(socket, "TCP_QUICKACK"):
            self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
