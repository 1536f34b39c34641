"""The site's audit log of trust changes, releases and downloads, stored as a hash chain."""

import hashlib
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, BinaryIO

from filelock import FileLock
from pydantic import AwareDatetime, Field

from protocol.site.directory import Site
from shared.errors import SiteError
from shared.storage.atomic import write_atomically
from shared.storage.schemas import StrictSchema, parse_json

_LOG_FILENAME = "log.jsonl"
_HEAD_FILENAME = "log.head"
_LOCK_FILENAME = ".log.lock"
_INITIAL_HASH = "0" * 64
_MAX_ENTRY_BYTES = 1 << 16


class AuditLogEntry(StrictSchema):
    """One line of log.jsonl."""

    time: AwareDatetime
    event: str
    details: dict[str, str | int]
    previous_hash: Annotated[str, Field(alias="previous")]
    """SHA-256 of the line before this one."""


@dataclass(frozen=True)
class VerifiedAuditLog:
    """The entries of a log whose hash chain is valid."""

    entries: tuple[AuditLogEntry, ...]
    head: str
    """SHA-256 of the last line. A copy stored off the site later proves that no earlier entry was rewritten."""


def append_audit_event(site: Site, event: str, **details: str | int) -> None:
    """Append an entry durably. Call this before the logged action, so that a logging failure prevents the action."""
    log_path = site.root / _LOG_FILENAME
    head_path = site.root / _HEAD_FILENAME
    with FileLock(site.root / _LOCK_FILENAME), log_path.open("a+b", buffering=0) as stream:
        last_line = _recover_last_line(stream)
        stored_head = _read_head(site)
        previous_hash = _INITIAL_HASH if last_line is None else _hash_line(last_line)
        if last_line is None:
            if stored_head != _INITIAL_HASH:
                raise _create_integrity_error("it is empty, but had entries")
        elif stored_head not in (previous_hash, _parse_entry(last_line, "last").previous_hash):
            raise _create_integrity_error(f"it does not end at the recorded head {stored_head[:16]}…")
        if stored_head != previous_hash:  # The process was killed between writing an entry and updating the head.
            write_atomically(head_path, previous_hash.encode())

        now = datetime.now(UTC).replace(microsecond=0)
        entry = AuditLogEntry(time=now, event=event, details=details, previous_hash=previous_hash)
        line = entry.model_dump_json().encode()
        if stream.write(line + b"\n") != len(line) + 1:
            raise SiteError(f"{log_path} could not be written. Is the disk full?")
        os.fsync(stream.fileno())
        write_atomically(head_path, _hash_line(line).encode())


def verify_audit_log(site: Site, *, earlier_head: str | None = None) -> VerifiedAuditLog:
    """Verify the hash chain, and that it contains `earlier_head` if that is given. Raises SiteError."""
    log_path = site.root / _LOG_FILENAME
    with FileLock(site.root / _LOCK_FILENAME):
        stored_head = _read_head(site)
        lines = log_path.read_bytes().split(b"\n")[:-1] if log_path.exists() else []
    entries = []
    heads = [_INITIAL_HASH]
    for line_number, line in enumerate(lines, start=1):
        entries.append(_parse_entry(line, line_number))
        if entries[-1].previous_hash != heads[-1]:
            raise _create_integrity_error(f"entry {line_number} does not follow the one before it")
        heads.append(_hash_line(line))
    if stored_head not in heads[-2:]:
        raise _create_integrity_error("its last entries were changed or removed")
    if earlier_head is not None and earlier_head.lower() not in heads:
        raise _create_integrity_error(f"it never had the head {earlier_head}")
    return VerifiedAuditLog(tuple(entries), heads[-1])


def _recover_last_line(stream: BinaryIO) -> bytes | None:
    """Truncate a partial entry left by a killed process or a full disk, and return the last complete line."""
    file_size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, file_size - _MAX_ENTRY_BYTES))
    *complete_lines, partial_line = stream.read().split(b"\n")
    stream.truncate(file_size - len(partial_line))
    return complete_lines[-1] if complete_lines else None


def _read_head(site: Site) -> str:
    path = site.root / _HEAD_FILENAME
    return path.read_text(errors="replace") if path.exists() else _INITIAL_HASH


def _parse_entry(line: bytes, position: object) -> AuditLogEntry:
    return parse_json(line, AuditLogEntry, SiteError, f"The log's entry {position}")


def _hash_line(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def _create_integrity_error(cause: str) -> SiteError:
    return SiteError(
        f"The log has been tampered with or damaged: {cause}. "
        f"Restore {_LOG_FILENAME} and {_HEAD_FILENAME} from a backup."
    )
