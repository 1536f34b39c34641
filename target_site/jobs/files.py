"""The directories that belong to the job store, and the lock that protects them from a concurrent purge."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock

from target_site.jobs.database import Database

FileState = tuple[int, int, int, int]
"""Size, modification time, change time and inode. The last two reveal a replacement that has an old date."""


def get_file_state(stat: os.stat_result) -> FileState:
    """Return the fields of `stat` that change whenever the file's contents do."""
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def get_data_directory(database: Database, kind: Literal["spool", "samples", "results"], key: int | str) -> Path:
    """Return the directory of a series' instances, of a job's copy of its scan, or of a job's encoded results."""
    return database.site_root / kind / str(key)


def create_data_directory(directory: Path) -> None:
    """Durably create a result of `get_data_directory`, for the owner only."""
    if not directory.is_dir():
        for path in (directory.parent, directory):
            path.mkdir(mode=0o700, exist_ok=True)
            sync_directory(path.parent)


def remove_directory(directory: Path) -> None:
    """Delete a directory tree if it exists. Any other error propagates, since patient data would remain."""
    with suppress(FileNotFoundError):
        shutil.rmtree(directory)


def sync_directory(directory: Path) -> None:
    """Make the directory's entries survive a power failure."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def acquire_job_lock(site_root: Path) -> Iterator[None]:
    """Wait for exclusive access to the jobs and their files.

    A waiter holds a second lock, so that a busy service cannot take the first again before `purge` gets it.
    """
    with FileLock(site_root / ".jobs-waiter.lock"):
        lock = FileLock(site_root / ".jobs.lock").acquire()
    with lock:
        yield
