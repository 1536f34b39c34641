"""The job store's SQLite file: its schema, and transactions that threads and processes can share."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import Any, Self

from shared.errors import SiteError

DATABASE_FILENAME = "jobs.sqlite"

_SCHEMA_VERSION = 1
_BUSY_TIMEOUT_SECONDS = 60
# Times are seconds since the epoch. A column named *_key holds a digest, and so identifies nobody.
_SCHEMA = """
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    origin TEXT NOT NULL,
    state TEXT NOT NULL,
    created_at REAL NOT NULL,
    finished_at REAL,
    reason TEXT,
    model_number INTEGER,
    quality_score REAL,
    manufacturer TEXT NOT NULL DEFAULT '',
    scanner_model TEXT NOT NULL DEFAULT '',
    patient_id TEXT,
    patient_key TEXT,
    input_key TEXT UNIQUE,
    series_key TEXT,
    group_key TEXT,
    name TEXT UNIQUE COLLATE NOCASE,
    scan_digest TEXT,
    instance_count INTEGER NOT NULL DEFAULT 0,
    attempt_count INTEGER NOT NULL DEFAULT 0,
    is_adaptable INTEGER NOT NULL DEFAULT 0,
    identity TEXT,
    record TEXT
);
CREATE INDEX jobs_by_state ON jobs (state, attempt_count, id);
CREATE INDEX jobs_by_finish ON jobs (finished_at);
CREATE INDEX jobs_by_scanner ON jobs (manufacturer, scanner_model, finished_at);
CREATE INDEX jobs_by_patient ON jobs (patient_id);
CREATE INDEX jobs_by_series ON jobs (series_key);
CREATE INDEX jobs_by_group ON jobs (group_key);
CREATE INDEX jobs_by_scan ON jobs (scan_digest);
CREATE INDEX jobs_for_adaptation ON jobs (is_adaptable, id);
CREATE TABLE inputs (job_id INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, files TEXT NOT NULL);
CREATE TABLE samples (job_id INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, files TEXT NOT NULL);
CREATE TABLE views (job_id INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, contents BLOB NOT NULL);
CREATE TABLE outputs (
    directory BLOB NOT NULL,
    file_name TEXT NOT NULL,
    content_key TEXT NOT NULL,
    sha256 TEXT,
    file_key TEXT,
    job_id INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    PRIMARY KEY (directory, file_name, content_key)
);
CREATE INDEX outputs_by_content ON outputs (content_key);
CREATE INDEX outputs_by_sha256 ON outputs (sha256);
CREATE INDEX outputs_by_job ON outputs (job_id);
CREATE TABLE deliveries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job_id INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    destination TEXT NOT NULL,
    file_name TEXT NOT NULL,
    created_at REAL NOT NULL,
    attempt_count INTEGER NOT NULL DEFAULT 0,
    next_attempt_at REAL NOT NULL DEFAULT 0,
    delivered_at REAL,
    error TEXT
);
CREATE INDEX deliveries_by_job ON deliveries (job_id);
CREATE INDEX pending_deliveries ON deliveries (destination, next_attempt_at) WHERE delivered_at IS NULL;
CREATE TABLE series (
    series_key TEXT PRIMARY KEY,
    uid_key TEXT NOT NULL,
    patient_id TEXT NOT NULL,
    received_at REAL NOT NULL,
    is_pending INTEGER NOT NULL,
    has_files INTEGER NOT NULL
);
CREATE INDEX series_by_uid ON series (uid_key);
CREATE INDEX pending_series ON series (is_pending);
CREATE INDEX series_by_age ON series (has_files, received_at);
CREATE TABLE instances (
    series_key TEXT NOT NULL REFERENCES series ON DELETE CASCADE,
    instance_key TEXT NOT NULL,
    file_name TEXT,
    PRIMARY KEY (series_key, instance_key)
) WITHOUT ROWID;
CREATE TABLE purged_series (uid_key TEXT PRIMARY KEY, instance_count INTEGER NOT NULL);
CREATE TABLE file_groups (group_key TEXT PRIMARY KEY, signature TEXT NOT NULL, failed_model_number INTEGER);
CREATE TABLE properties (name TEXT PRIMARY KEY, value TEXT NOT NULL);
"""


class Database:
    """One connection to a site's job store, which is created on first use. It is thread-safe.

    A failed read or write raises OSError, as it would for any other file of the site.
    """

    def __init__(self, site_root: Path) -> None:
        self.site_root = site_root.resolve()
        self._path = self.site_root / DATABASE_FILENAME
        self._lock = RLock()
        if not self._path.exists():  # Closing a descriptor of an open database would drop this process's locks.
            self._path.touch(mode=0o600)  # SQLite gives its journal the same mode.
        with self._translate_errors():
            self._connection = sqlite3.connect(
                self._path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
        self._connection.row_factory = sqlite3.Row
        for pragma in ("foreign_keys = ON", "secure_delete = ON", "synchronous = FULL"):
            self.execute(f"PRAGMA {pragma}")
        if self.query_value("PRAGMA user_version") != _SCHEMA_VERSION:
            self._create_schema()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._connection.close()

    def execute(self, statement: str, *parameters: object) -> list[sqlite3.Row]:
        """Run one statement, and return its rows. Outside `open_transaction`, it is committed at once."""
        with self._lock, self._translate_errors():
            return self._connection.execute(statement, parameters).fetchall()

    def query_value(self, statement: str, *parameters: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = self.execute(statement, *parameters)
        return rows[0][0] if rows else None

    def get_property(self, name: str) -> str | None:
        """Return a value of the key-value table, or None if it was never set."""
        return self.query_value("SELECT value FROM properties WHERE name = ?", name)

    def set_property(self, name: str, value: str = "") -> None:
        """Store a value in the key-value table."""
        self.execute("INSERT OR REPLACE INTO properties VALUES (?, ?)", name, value)

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Commit the block's statements together, or none of them. A nested block joins the outer transaction."""
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            self.execute("BEGIN IMMEDIATE")
            try:
                yield
                self.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self.execute("ROLLBACK")

    def _create_schema(self) -> None:
        with self.open_transaction():
            version = self.query_value("PRAGMA user_version")
            if version > _SCHEMA_VERSION:
                raise SiteError(f"{self._path} has format {version}, expected {_SCHEMA_VERSION}. Upgrade segbridge.")
            if version == 0:
                for statement in _SCHEMA.split(";"):
                    self.execute(statement)
                self.execute(f"PRAGMA user_version = {_SCHEMA_VERSION}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            error_number = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
            raise OSError(error_number, f"job store: {error}", str(self._path)) from error
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            raise SiteError(f"{self._path} is damaged ({error}). Restore it from a backup.") from error
