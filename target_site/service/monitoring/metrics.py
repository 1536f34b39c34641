"""The Prometheus endpoint. Each scrape reads the site's stored state, so the figures survive a restart."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from protocol.site.directory import Site
from protocol.transport.address import Address
from shared.errors import InputError
from shared.runtime.events import emit_event
from target_site.service.monitoring.status import ServiceStatus, read_service_status


@contextmanager
def start_metrics_server(site: Site, listen_address: str | None) -> Iterator[Address | None]:
    """Serve /metrics from a background thread, and yield the bound address.

    Args:
        site: The target site.
        listen_address: HOST:PORT, where port 0 selects a free port. None selects `[monitoring] listen`, and without
            that setting no server starts.

    Raises:
        InputError: The address is invalid, or cannot be bound.
    """
    if not (listen_address := listen_address or site.read_settings().monitoring.listen):
        yield None
        return
    address = Address.parse(listen_address)
    registry = CollectorRegistry()
    registry.register(_StatusCollector(site))
    try:
        server, thread = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise InputError(f"Cannot serve metrics on {address}: {error}. Choose another address.") from error
    try:
        bound_address = Address(address.host, server.server_port)
        emit_event("metrics-listening", address=str(bound_address))
        yield bound_address
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class _StatusCollector(Collector):
    def __init__(self, site: Site) -> None:
        self._site = site

    def collect(self) -> Iterator[Metric]:
        return iterate_metrics(read_service_status(self._site))


def iterate_metrics(status: ServiceStatus) -> Iterator[Metric]:
    """Yield the numbers in `status`, and none of its reasons or errors, which can name a file.

    All are gauges, since `purge` can lower any count.
    """
    yield _build_gauge("healthy", "1 if `target health` passes.", (), {(): status.is_serving})
    yield _build_gauge("model_number", "The active model.", (), {(): status.model_number})
    yield _build_gauge("receiving_series", "Received series that have not settled.", (), {(): status.receiving_count})
    yield _build_gauge(
        "jobs",
        "Jobs by state.",
        ("state",),
        {
            ("queued",): status.queued_count,
            ("done",): status.done_count,
            ("held",): status.held_count,
            ("failed",): status.failed_count,
        },
    )
    yield _build_gauge(
        "oldest_queued_job_age_seconds", "0 if the queue is empty.", (), {(): status.oldest_queued_seconds or 0}
    )
    yield _build_gauge(
        "deliveries",
        "Deliveries by destination and state.",
        ("destination", "state"),
        {
            (queue.destination, state): delivery_count
            for queue in status.deliveries
            for state, delivery_count in (("pending", queue.pending_count), ("delivered", queue.delivered_count))
        },
    )
    yield _build_gauge(
        "oldest_pending_delivery_age_seconds",
        "0 if no delivery is pending.",
        ("destination",),
        {(queue.destination,): queue.oldest_pending_seconds or 0 for queue in status.deliveries},
    )
    if latency := status.latency:
        yield _build_gauge(
            "job_latency_seconds",
            "The time from queueing to a finished result, over the latest jobs.",
            ("statistic",),
            {
                ("median",): latency.median_seconds,
                ("p95",): latency.percentile_95_seconds,
                ("max",): latency.max_seconds,
            },
        )
    quality = {(entry.scanner, entry.month): entry for entry in status.quality}
    for name, description, field in (
        ("scored_scans", "Results that have a quality score.", "scan_count"),
        ("mean_quality_score", "The mean quality score, from 0 to 100.", "mean_score"),
        ("min_quality_score", "The lowest quality score, from 0 to 100.", "min_score"),
    ):
        values = {labels: getattr(entry, field) for labels, entry in quality.items()}
        yield _build_gauge(name, description, ("scanner", "month"), values)
    yield _build_gauge(
        "drift",
        "1 for each current cause of drift.",
        ("scanner", "reason"),
        {(warning.scanner, warning.reason): 1 for warning in status.drift},
    )


def _build_gauge(
    name: str, description: str, label_names: Sequence[str], values: Mapping[Any, float | None]
) -> GaugeMetricFamily:
    """Return a gauge with one sample for each tuple of label values in `values` that does not map to None."""
    gauge = GaugeMetricFamily(f"segbridge_{name}", description, labels=label_names)
    for label_values, value in values.items():
        if value is not None:
            gauge.add_metric(label_values, value)
    return gauge
