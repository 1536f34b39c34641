"""`target status`: figures about the service, read from the job store while it runs or after it has stopped."""

import time
from collections import Counter, defaultdict
from datetime import UTC, datetime

import numpy as np
from pydantic import AwareDatetime, Field

from protocol.site.directory import Site
from shared.errors import SiteError
from shared.storage.schemas import StrictSchema
from target_site.corrections.store import CorrectionStore
from target_site.corrections.verified_accuracy import VerifiedAccuracy, compute_verified_accuracy
from target_site.jobs.store import JobStore
from target_site.service.heartbeat import check_heartbeat
from target_site.service.monitoring.drift import DriftWarning, list_drift_warnings, normalize_scanner_name

MAX_SCANNER_COUNT = 20
OTHER_SCANNERS = "other"
"""Stands for all but the `MAX_SCANNER_COUNT` busiest scanners, since peers can write any number of names."""
_MONTH_COUNT = 12
_LATENCY_JOB_COUNT = 1000
_LISTED_JOB_COUNT = 20
_IS_SERVICE_JOB = "origin IN ('inbox', 'network')"


class UnsuccessfulJob(StrictSchema):
    """A job that is held or has failed."""

    id: int
    finished_at: AwareDatetime | None
    reason: str | None
    """It may name an input file."""


class DeliveryStatus(StrictSchema):
    """The delivery queue of one destination."""

    destination: str
    delivered_count: int
    pending_count: int
    oldest_pending_seconds: float | None
    last_error: str | None
    """Why the pending delivery with the most attempts last failed."""


class Latency(StrictSchema):
    """The time from queueing to a finished result, over the latest jobs. It excludes settling and delivery."""

    job_count: int
    median_seconds: float
    percentile_95_seconds: float
    max_seconds: float


class MonthlyQuality(StrictSchema):
    """The quality scores of one scanner's results in one month."""

    scanner: str
    month: str
    """YYYY-MM of the segmentation, in UTC."""
    scan_count: int
    mean_score: float
    min_score: float


class ServiceStatus(StrictSchema):
    """The state of a site's service. Jobs of `predict` and purged jobs are not counted."""

    is_serving: bool
    """Whether `target health` passes."""
    model_number: int | None
    receiving_count: int
    """The series from the network that have not yet settled."""
    queued_count: int
    oldest_queued_seconds: float | None
    done_count: int
    held_count: int
    failed_count: int
    held_jobs: tuple[UnsuccessfulJob, ...]
    """The latest 20, newest first, as are `failed_jobs`."""
    failed_jobs: tuple[UnsuccessfulJob, ...]
    deliveries: tuple[DeliveryStatus, ...]
    latency: Latency | None
    quality: tuple[MonthlyQuality, ...]
    """The last 12 calendar months, by scanner and then by month."""
    drift: tuple[DriftWarning, ...]
    correction_counts: dict[str, int] = Field(default_factory=dict)
    """The reviewed scans, by the status of their latest revision."""
    verified_accuracy: VerifiedAccuracy | None = None
    """None until a reader has accepted a case that a model had not learned from."""

    @property
    def is_idle(self) -> bool:
        """Whether no series, job or delivery is waiting."""
        return not (self.receiving_count or self.queued_count or any(queue.pending_count for queue in self.deliveries))


def read_service_status(site: Site) -> ServiceStatus:
    """Query the job store. Each query is a transaction of its own, so the service waits for one at most."""
    active_model = site.models.get_active_model()
    corrections = CorrectionStore(site.root)
    accuracy = compute_verified_accuracy(corrections, site.models, active_model.number) if active_model else None
    with JobStore(site.root) as store:
        # Stages are read in the order in which a scan passes them, so one that advances meanwhile is not missed.
        receiving_count = store.query_value("SELECT count(*) FROM series WHERE is_pending = 1")
        rows = store.execute(f"SELECT state, count(*), min(created_at) FROM jobs WHERE {_IS_SERVICE_JOB} GROUP BY 1")
        job_counts = Counter({state: job_count for state, job_count, _ in rows})
        oldest_times = {state: created_at for state, _, created_at in rows}
        return ServiceStatus(
            is_serving=_is_serving(site),
            model_number=active_model.number if active_model else None,
            receiving_count=receiving_count,
            queued_count=job_counts["queued"],
            oldest_queued_seconds=_compute_age_seconds(oldest_times.get("queued")),
            done_count=job_counts["done"],
            held_count=job_counts["held"],
            failed_count=job_counts["failed"],
            held_jobs=_read_latest_jobs(store, "held"),
            failed_jobs=_read_latest_jobs(store, "failed"),
            deliveries=_read_deliveries(store),
            latency=_read_latency(store),
            quality=_read_monthly_quality(store),
            drift=tuple(list_drift_warnings(site)),
            correction_counts=Counter(revision.status for revision in corrections.list_latest_revisions().values()),
            verified_accuracy=accuracy,
        )


def _is_serving(site: Site) -> bool:
    try:
        check_heartbeat(site)
    except SiteError:
        return False
    return True


def _compute_age_seconds(timestamp: float | None) -> float | None:
    return None if timestamp is None else round(max(0.0, time.time() - timestamp), 1)


def _read_latest_jobs(store: JobStore, state: str) -> tuple[UnsuccessfulJob, ...]:
    jobs = store.list_jobs(f"state = ? AND {_IS_SERVICE_JOB} ORDER BY id DESC LIMIT ?", state, _LISTED_JOB_COUNT)
    return tuple(
        UnsuccessfulJob(
            id=job.id,
            finished_at=datetime.fromtimestamp(int(job.finished_at), UTC) if job.finished_at else None,
            reason=job.reason,
        )
        for job in jobs
    )


def _read_deliveries(store: JobStore) -> tuple[DeliveryStatus, ...]:
    rows = store.execute(
        """
        SELECT destination, count(delivered_at) AS delivered_count, sum(delivered_at IS NULL) AS pending_count,
            min(created_at) FILTER (WHERE delivered_at IS NULL) AS oldest_pending_at,
            (
                SELECT error FROM deliveries WHERE destination = queue.destination AND delivered_at IS NULL
                ORDER BY attempt_count DESC LIMIT 1
            ) AS last_error
        FROM deliveries AS queue GROUP BY destination ORDER BY destination
        """
    )
    return tuple(
        DeliveryStatus(
            destination=row["destination"],
            delivered_count=row["delivered_count"],
            pending_count=row["pending_count"],
            oldest_pending_seconds=_compute_age_seconds(row["oldest_pending_at"]),
            last_error=row["last_error"],
        )
        for row in rows
    )


def _read_latency(store: JobStore) -> Latency | None:
    rows = store.execute(
        f"SELECT finished_at - created_at FROM jobs WHERE state = 'done' AND {_IS_SERVICE_JOB} "
        "ORDER BY finished_at DESC LIMIT ?",
        _LATENCY_JOB_COUNT,
    )
    if not rows:
        return None
    median, percentile_95, maximum = np.percentile([row[0] for row in rows], (50, 95, 100)).round(2)
    return Latency(job_count=len(rows), median_seconds=median, percentile_95_seconds=percentile_95, max_seconds=maximum)


def _read_monthly_quality(store: JobStore) -> tuple[MonthlyQuality, ...]:
    rows = store.execute(
        f"""
        SELECT manufacturer || ' ' || scanner_model AS scanner, strftime('%Y-%m', finished_at, 'unixepoch') AS month,
            count(*) AS scan_count, sum(quality_score) AS score_sum, min(quality_score) AS min_score
        FROM jobs
        WHERE state = 'done' AND quality_score IS NOT NULL AND {_IS_SERVICE_JOB}
            AND finished_at >= CAST(strftime('%s', 'now', 'start of month', '-{_MONTH_COUNT - 1} months') AS REAL)
        GROUP BY 1, 2
        """
    )
    scan_counts: Counter[str] = Counter()
    for row in rows:
        scan_counts[normalize_scanner_name(row["scanner"])] += row["scan_count"]
    busiest_scanners = dict(scan_counts.most_common(MAX_SCANNER_COUNT))
    groups = defaultdict(list)
    for row in rows:
        scanner = normalize_scanner_name(row["scanner"])
        groups[scanner if scanner in busiest_scanners else OTHER_SCANNERS, row["month"]].append(row)
    entries = []
    for (scanner, month), group in sorted(groups.items()):
        scan_count = sum(row["scan_count"] for row in group)
        entries.append(
            MonthlyQuality(
                scanner=scanner,
                month=month,
                scan_count=scan_count,
                mean_score=round(sum(row["score_sum"] for row in group) / scan_count, 1),
                min_score=min(row["min_score"] for row in group),
            )
        )
    return tuple(entries)
