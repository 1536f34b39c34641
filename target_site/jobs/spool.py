"""Durable storage for the DICOM instances that arrive over the network."""

import os
import re
import time
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from shared.errors import InputError
from shared.storage.digests import compute_cache_key
from target_site.jobs.database import Database
from target_site.jobs.files import create_data_directory, get_data_directory, remove_directory, sync_directory
from target_site.jobs.instance_identity import InstanceIdentity

if TYPE_CHECKING:
    from pydicom import Dataset

_UID_PATTERN = re.compile(r"[0-9A-Za-z][0-9A-Za-z.-]{0,127}")
"""Wider than the standard's, since some anonymizers write hexadecimal digits."""
_LOCK_COUNT = 64
_RESEND_TIMEOUT_SECONDS = 3600.0
"""How long a series waits for an instance that could not be stored. Senders often retry only after minutes."""


class Spool:
    """Implements `InstanceSink`, and tracks when each series last received an instance by any route.

    Paths consist of digests only. Construction counts as an arrival for every series, so that a sender whose
    transfer was cut off by a restart has `settle_seconds` to resume it. So does a failed write, behind which a
    sender may have queued instances of any series.
    """

    def __init__(self, database: Database, settle_seconds: float) -> None:
        self._database = database
        self._settle_seconds = settle_seconds
        self._start_time = time.monotonic()
        self._arrival_times: dict[str, float] = {}
        self._resend_deadlines: dict[tuple[str, str], float] = {}
        self._arrival_lock = Lock()
        self._series_locks = [Lock() for _ in range(_LOCK_COUNT)]

    def store_instance(self, encoded: bytes, header: "Dataset") -> None:
        """See `InstanceSink.store_instance`."""
        uid_key = compute_cache_key(_get_uid(header, "StudyInstanceUID"), _get_uid(header, "SeriesInstanceUID"))
        instance_key = compute_cache_key(_get_uid(header, "SOPInstanceUID"))
        identity = InstanceIdentity.from_header(header)
        self.record_arrival(identity.series_key)
        with self._get_series_lock(identity.series_key):
            if not self._database.query_value(
                "SELECT file_name FROM instances WHERE series_key = ? AND instance_key = ?",
                identity.series_key,
                instance_key,
            ):
                try:
                    self._write_instance(encoded, identity, uid_key, instance_key)
                except OSError:
                    with self._arrival_lock:
                        self._start_time = time.monotonic()
                        deadline = self._start_time + _RESEND_TIMEOUT_SECONDS
                        self._resend_deadlines[identity.series_key, instance_key] = deadline
                    raise
                self.record_arrival(identity.series_key)
            with self._arrival_lock:
                self._resend_deadlines.pop((identity.series_key, instance_key), None)

    def get_instance_count(self, study_uid: str, series_uid: str) -> int:
        """See `InstanceSink.get_instance_count`. Purged instances count, so that polling does not retrieve them."""
        return self._database.query_value(
            "SELECT max((SELECT count(*) FROM series JOIN instances USING (series_key) WHERE uid_key = ?1),"
            " coalesce((SELECT instance_count FROM purged_series WHERE uid_key = ?1), 0))",
            compute_cache_key(str(study_uid), str(series_uid)),
        )

    def record_arrival(self, series_key: str, arrival_time: float | None = None) -> None:
        """Restart the quiet period of a series, now or at a value of `time.monotonic`."""
        with self._arrival_lock:
            previous_time = self._arrival_times.get(series_key, self._start_time)
            self._arrival_times[series_key] = max(previous_time, arrival_time or time.monotonic())

    def is_settled(self, series_key: str) -> bool:
        """Return whether nothing has arrived for a series during the last `settle_seconds`, and no resend is due."""
        now = time.monotonic()
        if any(key == series_key and now < deadline for (key, _), deadline in self._resend_deadlines.copy().items()):
            return False
        return now - max(self._arrival_times.get(series_key, 0), self._start_time) >= self._settle_seconds

    def list_settled_series(self) -> dict[str, float]:
        """Return the time of the latest instance of each complete series that has unprocessed instances."""
        with self._arrival_lock:
            self._arrival_times = {key: value for key, value in self._arrival_times.items() if not self.is_settled(key)}
        rows = self._database.execute("SELECT series_key, received_at FROM series WHERE is_pending = 1")
        return {series_key: received_at for series_key, received_at in rows if self.is_settled(series_key)}

    def mark_processed(self, series_key: str, received_at: float) -> None:
        """Take a series off the pending list, unless an instance has arrived since `received_at`."""
        self._database.execute(
            "UPDATE series SET is_pending = 0 WHERE series_key = ? AND received_at = ?", series_key, received_at
        )

    def list_files(self, series_key: str) -> list[Path]:
        """Return the stored instances of a series, in an order that does not depend on their arrival."""
        rows = self._database.execute(
            "SELECT file_name FROM instances WHERE series_key = ? AND file_name IS NOT NULL ORDER BY instance_key",
            series_key,
        )
        directory = get_data_directory(self._database, "spool", series_key)
        return [directory / file_name for (file_name,) in rows]

    def delete_expired_files(self, cutoff_time: float) -> None:
        """Delete the files of each processed series whose last instance precedes `cutoff_time`. Its rows stay."""
        query = (
            "SELECT series_key FROM series WHERE has_files = 1 AND received_at < ? AND +is_pending = 0 AND NOT EXISTS"
            " (SELECT 1 FROM jobs WHERE jobs.series_key = series.series_key AND +state = 'queued')"
        )
        for (series_key,) in self._database.execute(query, cutoff_time):
            with self._get_series_lock(series_key):
                if self.is_settled(series_key) and self._database.execute(
                    f"{query} AND series_key = ?", cutoff_time, series_key
                ):
                    self._database.execute("UPDATE instances SET file_name = NULL WHERE series_key = ?", series_key)
                    remove_directory(get_data_directory(self._database, "spool", series_key))
                    self._database.execute("UPDATE series SET has_files = 0 WHERE series_key = ?", series_key)

    def _get_series_lock(self, series_key: str) -> Lock:
        return self._series_locks[hash(series_key) % _LOCK_COUNT]

    def _write_instance(self, encoded: bytes, identity: InstanceIdentity, uid_key: str, instance_key: str) -> None:
        """A file counts only once its row is committed, so it needs no staging path."""
        database = self._database
        series_key = identity.series_key
        directory = get_data_directory(database, "spool", series_key)
        if not directory.is_dir():  # The row comes first, so that `purge` and retention find every file.
            database.execute(
                "INSERT INTO series VALUES (?, ?, ?, ?, 0, 1) ON CONFLICT DO UPDATE SET has_files = 1",
                series_key,
                uid_key,
                identity.patient_id,
                time.time(),
            )
            create_data_directory(directory)
        path = directory / f"{instance_key}.dcm"
        try:
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as stream:
                stream.write(encoded)
                stream.flush()
                os.fsync(stream.fileno())
            sync_directory(directory)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        with database.open_transaction():
            database.execute("INSERT OR REPLACE INTO instances VALUES (?, ?, ?)", series_key, instance_key, path.name)
            database.execute(
                "UPDATE series SET received_at = ?, is_pending = 1 WHERE series_key = ?", time.time(), series_key
            )


def record_sent_series(database: Database, header: "Dataset") -> None:
    """Count a result's only instance as a purged one is counted, so that polling does not retrieve it again."""
    uid_key = compute_cache_key(str(header.StudyInstanceUID), str(header.SeriesInstanceUID))
    database.execute("INSERT OR REPLACE INTO purged_series VALUES (?, 1)", uid_key)


def _get_uid(header: "Dataset", keyword: str) -> str:
    uid = str(header.get(keyword) or "")
    if not _UID_PATTERN.fullmatch(uid):  # The value is not quoted, since the message is logged.
        raise InputError(f"{keyword} is missing or invalid, expected numbers that are separated by periods.")
    return uid
