"""Atomic creation of files and directories, by renaming a staging path."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from shared.storage.digests import compute_cache_key


def _prepare_staging_path(path: Path) -> Path:
    """Create the parent directory, and return the staging path of `path`.

    It is the same for each attempt, so a repeated command removes what a killed one left. Writers hold a site's lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".partial-{compute_cache_key(path.name)}")


@contextmanager
def open_atomic_file(path: Path, *, private: bool = False, confidential: bool = False) -> Iterator[BinaryIO]:
    """Yield a stream whose contents replace `path` if the block succeeds.

    `private` gives access to the owner only. `confidential` also gives it to the group, subject to the umask.
    """
    staging_path = _prepare_staging_path(path)
    try:
        staging_path.unlink(missing_ok=True)
        staging_path.touch(mode=0o600 if private else 0o660 if confidential else 0o666, exist_ok=False)
        with staging_path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        staging_path.replace(path)
    finally:
        staging_path.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, *, private: bool = False, confidential: bool = False) -> None:
    """Replace `path` with `data`, or leave it unchanged on failure. See `open_atomic_file` for the modes."""
    with open_atomic_file(path, private=private, confidential=confidential) as stream:
        stream.write(data)


@contextmanager
def open_atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a directory with mode 0700 that is renamed to `path` if the block succeeds."""
    staging_path = _prepare_staging_path(path)
    shutil.rmtree(staging_path, ignore_errors=True)
    staging_path.mkdir(mode=0o700)
    try:
        yield staging_path
        staging_path.rename(path)
    finally:
        shutil.rmtree(staging_path, ignore_errors=True)
