"""The command sets of C-STORE and C-ECHO (PS3.7 section 9.3), and the file meta information of a received instance.

Each has a few fixed elements. Building them as pydicom data sets would cost more than receiving the pixel data.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum

from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID

C_STORE_RQ = 0x0001
C_ECHO_RQ = 0x0030

_RESPONSE_BIT = 0x8000
_NO_DATA_SET = b"\x01\x01"
_COMMAND_ELEMENT_HEADER = struct.Struct("<LL")


class Status(IntEnum):
    """The C-STORE statuses of PS3.4 section B.2.3 that the service returns."""

    SUCCESS = 0x0000
    OUT_OF_RESOURCES = 0xA700
    TOO_LARGE = 0xA701
    DATA_SET_MISMATCH = 0xA900
    CANNOT_UNDERSTAND = 0xC000


class _CommandTag(IntEnum):
    """Tags of group 0000. In little-endian order, the element number is the upper half of a 32-bit word."""

    GROUP_LENGTH = 0x0000 << 16
    AFFECTED_SOP_CLASS_UID = 0x0002 << 16
    COMMAND_FIELD = 0x0100 << 16
    MESSAGE_ID = 0x0110 << 16
    MESSAGE_ID_BEING_RESPONDED_TO = 0x0120 << 16
    DATA_SET_TYPE = 0x0800 << 16
    STATUS = 0x0900 << 16
    AFFECTED_SOP_INSTANCE_UID = 0x1000 << 16


@dataclass(frozen=True)
class Command:
    """A request's command set."""

    command_field: int
    message_id: int
    sop_class_uid: str
    sop_instance_uid: str
    has_data_set: bool

    @classmethod
    def from_bytes(cls, data: bytes) -> "Command":
        """Parse implicit VR little endian `data`. Raises ValueError if it is not a C-STORE or C-ECHO request."""
        values = {}
        offset = 0
        try:
            while offset < len(data):
                tag, length = _COMMAND_ELEMENT_HEADER.unpack_from(data, offset)
                offset += _COMMAND_ELEMENT_HEADER.size
                values[tag] = data[offset : offset + length]
                offset += length
            command = cls(
                command_field=struct.unpack("<H", values[_CommandTag.COMMAND_FIELD])[0],
                message_id=struct.unpack("<H", values[_CommandTag.MESSAGE_ID])[0],
                sop_class_uid=_decode_uid(values[_CommandTag.AFFECTED_SOP_CLASS_UID]),
                sop_instance_uid=_decode_uid(values.get(_CommandTag.AFFECTED_SOP_INSTANCE_UID, b"")),
                has_data_set=values[_CommandTag.DATA_SET_TYPE] != _NO_DATA_SET,
            )
        except (KeyError, struct.error) as error:
            raise ValueError("the command set is truncated or lacks a required element") from error
        if command.command_field not in (C_STORE_RQ, C_ECHO_RQ):
            raise ValueError(f"CommandField is {command.command_field:#06x}, expected C-STORE-RQ or C-ECHO-RQ")
        return command


def encode_response(command: Command, status: Status) -> bytes:
    """Return the command set that answers `command` with `status`."""
    values = {
        _CommandTag.AFFECTED_SOP_CLASS_UID: _encode_uid(command.sop_class_uid),
        _CommandTag.COMMAND_FIELD: struct.pack("<H", command.command_field | _RESPONSE_BIT),
        _CommandTag.MESSAGE_ID_BEING_RESPONDED_TO: struct.pack("<H", command.message_id),
        _CommandTag.DATA_SET_TYPE: _NO_DATA_SET,
        _CommandTag.STATUS: struct.pack("<H", status),
        _CommandTag.AFFECTED_SOP_INSTANCE_UID: _encode_uid(command.sop_instance_uid),
    }
    elements = b"".join(_COMMAND_ELEMENT_HEADER.pack(tag, len(value)) + value for tag, value in values.items() if value)
    return struct.pack("<LLL", _CommandTag.GROUP_LENGTH, 4, len(elements)) + elements


def encode_file_header(command: Command, transfer_syntax_uid: str) -> bytes:
    """Return the preamble, prefix and file meta information (PS3.10 section 7.1) for the data set of `command`."""
    uids_by_element = {
        0x0002: command.sop_class_uid,
        0x0003: command.sop_instance_uid,
        0x0010: transfer_syntax_uid,
        0x0012: PYNETDICOM_IMPLEMENTATION_UID,
    }
    elements = struct.pack("<HH2s2xL2s", 2, 0x0001, b"OB", 2, b"\x00\x01")  # FileMetaInformationVersion.
    for element, uid in uids_by_element.items():
        value = _encode_uid(uid)
        elements += struct.pack("<HH2sH", 2, element, b"UI", len(value)) + value
    return struct.pack("<128x4sHH2sHL", b"DICM", 2, 0x0000, b"UL", 4, len(elements)) + elements


def _decode_uid(value: bytes) -> str:
    return value.rstrip(b"\0 ").decode("latin-1")


def _encode_uid(uid: str) -> bytes:
    return uid.encode("latin-1") + b"\0" * (len(uid) % 2)
