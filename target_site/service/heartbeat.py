"""The service's health check: a lock shows that its process is alive, and a file's date that its queue advances."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from protocol.site.directory import Site
from shared.errors import SiteError
from target_site.jobs.database import Database
from target_site.service.state import get_state_directory

_TIMEOUT_SECONDS = 300
_DELIVERY_TIMEOUT_SECONDS = 900


@contextmanager
def start_heartbeat(site: Site) -> Iterator[None]:
    """Make the health check pass until the block ends or the process dies."""
    with FileLock(_get_lock_path(site)):
        update_heartbeat(site)
        try:
            yield
        finally:
            _get_heartbeat_path(site).unlink(missing_ok=True)


def update_heartbeat(site: Site) -> None:
    """Touch the heartbeat file. Errors are ignored: on a full disk the service must turn unhealthy, not stop."""
    with suppress(OSError):
        _get_heartbeat_path(site).touch()


def check_heartbeat(site: Site) -> None:
    """Raise SiteError unless the service is running, and both its job queue and its delivery queue advance."""
    path = _get_heartbeat_path(site)
    if not path.exists() or not _is_locked(_get_lock_path(site)):
        raise SiteError(f"`segbridge target serve` is not running on {site.root}.")
    if time.time() - path.stat().st_mtime > _TIMEOUT_SECONDS:
        raise SiteError(
            f"The job queue of {site.root} has not advanced for {_TIMEOUT_SECONDS} seconds. See the service's events."
        )
    with Database(site.root) as database:
        destinations = database.execute(
            "SELECT DISTINCT destination FROM deliveries WHERE delivered_at IS NULL AND created_at < ?"
            " AND attempt_count > 0 AND error IS NOT NULL",
            time.time() - _DELIVERY_TIMEOUT_SECONDS,
        )
    if destinations:
        raise SiteError(
            f"A result has waited for {destinations[0][0]} for over {_DELIVERY_TIMEOUT_SECONDS} seconds. "
            "See the service's delivery-failed events."
        )


def _is_locked(path: Path) -> bool:
    """Another health check holds the lock for an instant, which the timeout outlasts."""
    try:
        with FileLock(path, timeout=0.1):
            return False
    except Timeout:
        return True


def _get_lock_path(site: Site) -> Path:
    return get_state_directory(site) / "heartbeat.lock"


def _get_heartbeat_path(site: Site) -> Path:
    return get_state_directory(site) / "heartbeat"
