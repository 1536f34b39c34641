"""Delete the site's copies of scans once the retention period has passed. Results and job records stay."""

import time
from contextlib import suppress

from protocol.site.directory import Site
from shared.errors import SiteError
from target_site.jobs.files import remove_directory
from target_site.jobs.inputs import delete_sample
from target_site.jobs.spool import Spool
from target_site.jobs.store import JobStore

SECONDS_PER_DAY = 86400


def delete_expired_copies(site: Site, store: JobStore, spool: Spool, retention_days: float) -> None:
    """Delete spooled instances, adaptation samples, slice views, the cache and checkpoints that are too old."""
    cutoff_time = time.time() - retention_days * SECONDS_PER_DAY
    spool.delete_expired_files(cutoff_time)
    for path in (site.root / "samples").glob("*"):
        if path.stat().st_mtime < cutoff_time:
            delete_sample(store, int(path.name))
    store.execute("DELETE FROM views WHERE (SELECT finished_at FROM jobs WHERE id = job_id) < ?", cutoff_time)
    directories = [path for path in (site.root / "work").glob("*") if path.stat().st_mtime < cutoff_time]
    if any(path.stat().st_mtime < cutoff_time for path in (site.root / "cache").glob("*")):
        directories.append(site.root / "cache")
    if directories:
        with suppress(SiteError), site.acquire_lock("adapting"):  # A running adaptation still needs them.
            for directory in directories:
                remove_directory(directory)
