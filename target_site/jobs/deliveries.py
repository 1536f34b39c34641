"""The durable queue of encoded results that a destination has yet to receive."""

import time
from dataclasses import dataclass
from pathlib import Path

from shared.storage.atomic import write_atomically
from target_site.jobs.database import Database
from target_site.jobs.files import create_data_directory, get_data_directory, sync_directory

OUTBOX_DESTINATION = "outbox"


@dataclass(frozen=True)
class Delivery:
    """One attempt to send the file at `path`. `attempt_count` includes this attempt."""

    id: int
    job_id: int
    path: Path
    attempt_count: int


def compute_backoff_seconds(failure_count: int, max_seconds: float) -> float:
    """Return 1, 2, 4 and so on up to `max_seconds`, for 1, 2, 3 and more consecutive failures."""
    return min(2.0 ** min(failure_count - 1, 30), max_seconds)


def write_result_file(database: Database, job_id: int, file_name: str, contents: bytes) -> None:
    """Durably store an encoded result. Every attempt sends these bytes, and therefore the same UIDs."""
    directory = get_data_directory(database, "results", job_id)
    create_data_directory(directory)
    write_atomically(directory / file_name, contents, private=True)
    sync_directory(directory)


@dataclass(frozen=True)
class DeliveryQueue:
    """The rows of the table `deliveries` that belong to one destination."""

    database: Database
    destination: str
    max_backoff_seconds: float

    def add_delivery(self, job_id: int, file_name: str, *, is_delivered: bool = False) -> None:
        """Queue a file that `write_result_file` has stored."""
        now = time.time()
        self.database.execute(
            "INSERT INTO deliveries (job_id, destination, file_name, created_at, delivered_at) VALUES (?, ?, ?, ?, ?)",
            job_id,
            self.destination,
            file_name,
            now,
            now if is_delivered else None,
        )

    def start_attempt(self) -> Delivery | None:
        """Return the next delivery that is due. The attempt is recorded first, since a crash may hide its success."""
        now = time.time()
        query = (
            "SELECT id FROM deliveries WHERE destination = ? AND delivered_at IS NULL AND next_attempt_at <= ?"
            " ORDER BY next_attempt_at, id LIMIT 1"
        )
        if (delivery_id := self.database.query_value(query, self.destination, now)) is None:
            return None
        rows = self.database.execute(
            "UPDATE deliveries SET attempt_count = attempt_count + 1 WHERE id = ?"
            " RETURNING job_id, file_name, attempt_count",
            delivery_id,
        )
        if not rows:  # Another thread or process has withdrawn it.
            return None
        job_id, file_name, attempt_count = rows[0]
        path = get_data_directory(self.database, "results", job_id) / file_name
        return Delivery(delivery_id, job_id, path, attempt_count)

    def record_success(self, delivery: Delivery) -> None:
        """Take a delivery off the queue."""
        self.database.execute(
            "UPDATE deliveries SET delivered_at = ?, error = NULL WHERE id = ?", time.time(), delivery.id
        )

    def record_failure(self, delivery: Delivery, error: str) -> None:
        """Schedule another attempt, after an exponential backoff."""
        next_attempt_at = time.time() + compute_backoff_seconds(delivery.attempt_count, self.max_backoff_seconds)
        self.database.execute(
            "UPDATE deliveries SET next_attempt_at = ?, error = ? WHERE id = ?", next_attempt_at, error, delivery.id
        )
