"""Move the output ledger and the marker files of version 0.1.0 into the job store.

A file is deleted only after its row is committed, and a row is never added twice, so a killed migration resumes.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from protocol.site.directory import Site
from target_site.jobs.files import remove_directory
from target_site.jobs.store import JobStore

_BATCH_SIZE = 100
_MARKER_PATTERNS = ("*.done", "*.failed-*", "decided-*")


@contextmanager
def open_job_store(site: Site) -> Iterator[JobStore]:
    """Yield the site's job store, after migrating any state that is still in files."""
    with JobStore(site.root) as store:
        with FileLock(site.root / ".migration.lock"):
            _migrate_output_records(store, site.root / "outputs")
            _migrate_markers(store, site.root / "node")
        yield store


def _migrate_output_records(store: JobStore, directory: Path) -> None:
    record_paths = sorted(path for path in directory.glob("*") if path.name.isalnum())
    for start in range(0, len(record_paths), _BATCH_SIZE):
        with store.open_transaction():
            for path in record_paths[start : start + _BATCH_SIZE]:
                if not store.execute("SELECT 1 FROM outputs WHERE content_key = ?", path.name):
                    _migrate_record(store, path)
    remove_directory(directory)


def _migrate_record(store: JobStore, path: Path) -> None:
    """The ledger has no output paths. `OutputRegistry` adds each one when it first sees the file."""
    try:
        text = path.read_text("utf-8")
        record = json.loads(text)
        columns = {
            "scan_digest": record["scan"],
            "model_number": record["model_number"],
            "quality_score": record["quality"]["score"],
        }
    except (ValueError, KeyError, TypeError):  # The output of a damaged record is treated as a user's file.
        return
    job_id = store.add_job("migrated", "done", record=text, created_at=path.stat().st_mtime, **columns)
    store.execute(
        "INSERT INTO outputs (directory, file_name, content_key, job_id) VALUES (x'', '', ?, ?)", path.name, job_id
    )
    with suppress(FileNotFoundError):
        store.execute("INSERT INTO views VALUES (?, ?)", job_id, path.with_suffix(".views").read_bytes())


def _migrate_markers(store: JobStore, directory: Path) -> None:
    """Each marker becomes a property of the same name."""
    if marker_paths := [path for pattern in _MARKER_PATTERNS for path in directory.glob(pattern)]:
        with store.open_transaction():
            for path in marker_paths:
                store.set_property(path.name)
        for path in marker_paths:
            path.unlink()
