"""The bundle container: an uncompressed ustar archive with a single canonical encoding.

Any `tar` can unpack it. The reader does not parse it as tar: it compares each header with the expected header, so
no byte can vary and no member name is used as a path.
"""

import tarfile
from collections.abc import Mapping
from mmap import mmap

from shared.errors import BundleError

Blob = bytes | mmap

MAX_BUNDLE_BYTES = 2 << 30

_BLOCK_BYTES = tarfile.BLOCKSIZE
_END_OF_ARCHIVE = bytes(2 * _BLOCK_BYTES)
_NAME_FIELD = slice(0, 100)
_SIZE_FIELD = slice(124, 135)


def pack_archive(members: Mapping[str, bytes]) -> bytes:
    """Return the archive of `members`, in their iteration order."""
    parts: list[bytes] = []
    for name, data in members.items():
        parts += [_build_header(name, len(data)), data, _build_padding(len(data))]
    return b"".join([*parts, _END_OF_ARCHIVE])


class BundleArchiveReader:
    """Reads members sequentially, and checks each member's size before copying its data."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._offset = 0

    def has_next_member(self, name: str) -> bool:
        """Return whether the header at the current offset has the member name `name`."""
        header = self._blob[self._offset : self._offset + _BLOCK_BYTES]
        return header[_NAME_FIELD] == _build_header(name, 0)[_NAME_FIELD]

    def read_member(self, name: str, *, max_bytes: int) -> bytes:
        """Return the next member's data. Raises BundleError unless it is `name`, with at most `max_bytes` bytes."""
        has_expected_name = self.has_next_member(name)
        header = self._read_bytes(_BLOCK_BYTES)
        if not has_expected_name:
            raise BundleError(f"The bundle is damaged: {name} is missing or out of order. Get a fresh copy.")
        octal_size = header[_SIZE_FIELD]
        if set(octal_size) - set(b"01234567") or header != _build_header(name, size := int(octal_size, 8)):
            raise BundleError(f"The bundle is damaged: the header of {name} was changed. Get a fresh copy.")
        if size > max_bytes:
            raise BundleError(f"The bundle's {name} has {size:,} bytes, more than the {max_bytes:,} allowed for it.")
        data = self._read_bytes(size)
        padding = _build_padding(size)
        if self._read_bytes(len(padding)) != padding:
            raise BundleError(f"The bundle has unsigned bytes after {name}. Get a fresh copy.")
        return data

    def verify_end(self) -> None:
        """Raise BundleError unless exactly the end-of-archive marker remains."""
        if self._read_bytes(len(_END_OF_ARCHIVE)) != _END_OF_ARCHIVE or self._offset != len(self._blob):
            raise BundleError("The bundle has an extra member or unsigned bytes at its end. Get a fresh copy.")

    def _read_bytes(self, byte_count: int) -> bytes:
        if self._offset + byte_count > len(self._blob):
            raise BundleError(
                f"The bundle is truncated: it has {len(self._blob):,} bytes, "
                f"expected at least {self._offset + byte_count:,}. Copy or fetch it again."
            )
        self._offset += byte_count
        return self._blob[self._offset - byte_count : self._offset]


def _build_header(name: str, size: int) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry.tobuf(tarfile.USTAR_FORMAT)


def _build_padding(size: int) -> bytes:
    return bytes(-size % _BLOCK_BYTES)
