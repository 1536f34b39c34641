"""Human-readable output for `target status`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from segbridge.cli.terminal import Renderables, build_table

if TYPE_CHECKING:
    from target_site.service.monitoring.status import ServiceStatus, UnsuccessfulJob


def render_status(status: ServiceStatus) -> Renderables:
    """Yield a summary, and then each table that has rows."""
    model = f"Model {status.model_number} is active." if status.model_number else "No model is active."
    yield f"{'Serving' if status.is_serving else 'Not serving'}. {model}"
    yield from (warning.message for warning in status.drift)
    yield (
        f"Queue: {status.receiving_count} series arriving, {status.queued_count} job(s) waiting"
        + (f", the oldest for {_format_duration(status.oldest_queued_seconds)}." if status.queued_count else ".")
    )
    yield f"Finished: {status.done_count} done, {status.held_count} held, {status.failed_count} failed."
    if counts := status.correction_counts:
        yield f"Corrections: {', '.join(f'{count} {name}' for name, count in sorted(counts.items()))}."
    if accuracy := status.verified_accuracy:
        yield f"Verified accuracy: {accuracy.describe_result()} {accuracy.describe_selection()}"
    if latency := status.latency:
        yield (
            f"Latency of the latest {latency.job_count} job(s): median {latency.median_seconds:.1f} s, "
            f"95th percentile {latency.percentile_95_seconds:.1f} s, maximum {latency.max_seconds:.1f} s."
        )
    if status.deliveries:
        yield build_table(
            ("destination", "delivered", "pending", "oldest pending", "last error"),
            (
                (
                    queue.destination,
                    queue.delivered_count,
                    queue.pending_count,
                    _format_duration(queue.oldest_pending_seconds),
                    queue.last_error or "",
                )
                for queue in status.deliveries
            ),
        )
    if status.quality:
        yield build_table(
            ("scanner", "month", "scans", "mean quality", "lowest"),
            ((row.scanner, row.month, row.scan_count, row.mean_score, row.min_score) for row in status.quality),
        )
    yield from _render_jobs("held job", status.held_jobs)
    yield from _render_jobs("failed job", status.failed_jobs)


def _render_jobs(heading: str, jobs: Sequence[UnsuccessfulJob]) -> Renderables:
    if jobs:
        rows = ((job.id, f"{job.finished_at:%Y-%m-%d %H:%M}" if job.finished_at else "", job.reason) for job in jobs)
        yield build_table((heading, "time (UTC)", "reason"), rows)


def _format_duration(seconds: float | None) -> str:
    return "" if seconds is None else str(timedelta(seconds=round(seconds)))
