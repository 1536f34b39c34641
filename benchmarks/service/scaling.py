"""Measure how the service's idle CPU and its time for a new scan grow with its history and its inbox. Linux only."""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from threading import Event

import numpy as np

from benchmarks.service.dicom_peers import Archive, send_instances
from benchmarks.service.history import copy_finished_job, write_processed_studies
from benchmarks.service.service_process import ServiceProcess, wait_until
from benchmarks.service.synthetic_series import extract_target_site, generate_series
from benchmarks.tables import format_row, format_table
from protocol.site.directory import Site
from protocol.transport.address import Address
from segbridge import Target
from target_site.jobs.store import JobStore
from target_site.prediction.output_registry import OutputRegistry
from target_site.prediction.report_builder import build_report
from target_site.report.writer import write_report
from target_site.service.monitoring.status import read_service_status

_BASELINE_JOB_COUNT = 10
_TIMEOUT_SECONDS = 600
_QUIET_SECONDS = 4
"""Lets the inbox finish the repeated listings that follow a start."""


@dataclass
class _Deployment:
    """A site, its directories and its archive."""

    root: Path
    site: Site
    archive: Archive
    address: Address = field(default_factory=Address.allocate_loopback)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @contextmanager
    def run_service(self) -> Iterator[ServiceProcess]:
        arguments = (
            *("--inbox", self.root / "inbox", "--outbox", self.root / "outbox", "--settle", 1),
            *("--dicom-listen", self.address, "--dicom-send", f"ARCHIVE@{self.archive.address}"),
            # With --images, no adaptation starts as the scans accumulate.
            *("--images", self.root / "data/images", "--metrics-listen", "127.0.0.1:0", "--device", "cpu"),
        )
        with ServiceProcess(self.site.root, arguments) as service:
            if not wait_until(lambda: service.list_events("watching"), _TIMEOUT_SECONDS):
                raise RuntimeError(f"The service did not start: {''.join(service.log_lines)}")
            yield service

    def segment_new_scan(self, service: ServiceProcess) -> float:
        """Send a scan, and return the seconds from its queueing to its outbox file. That excludes idle waiting."""
        expected_count = len(service.list_events("delivered")) + 3  # The outbox file, the SEG and the SR.
        send_instances(self.address, deque(generate_series(0, self.rng).instances), [], Event())
        if not wait_until(lambda: len(service.list_events("delivered")) >= expected_count, _TIMEOUT_SECONDS):
            raise RuntimeError(f"A scan was not delivered: {''.join(service.log_lines[-5:])}")
        with JobStore(self.site.root) as store:
            return store.query_value(
                "SELECT delivered_at - jobs.created_at FROM jobs JOIN deliveries ON job_id = jobs.id"
                " WHERE destination = 'outbox' ORDER BY jobs.id DESC LIMIT 1"
            )


@dataclass(frozen=True)
class _Measurement:
    idle_cpu_percent: float
    scan_seconds: float
    scan_cpu_seconds: float
    status_seconds: float
    report_seconds: float


def _measure_deployment(deployment: _Deployment, idle_seconds: float, scan_count: int) -> _Measurement:
    site = deployment.site
    outbox = deployment.root / "outbox"
    start_time = time.perf_counter()
    with JobStore(site.root) as store:
        write_report(build_report(site, site.models.get_model(1), OutputRegistry(store), outbox, ()), outbox)
    report_seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    read_service_status(site)
    status_seconds = time.perf_counter() - start_time
    with deployment.run_service() as service:
        deployment.segment_new_scan(service)  # Loads the model.
        time.sleep(_QUIET_SECONDS)
        initial_cpu_seconds = service.read_cpu_seconds()
        time.sleep(idle_seconds)
        idle_end_cpu_seconds = service.read_cpu_seconds()
        durations = [deployment.segment_new_scan(service) for _ in range(scan_count)]
        return _Measurement(
            idle_cpu_percent=100 * (idle_end_cpu_seconds - initial_cpu_seconds) / idle_seconds,
            scan_seconds=median(durations),
            scan_cpu_seconds=(service.read_cpu_seconds() - idle_end_cpu_seconds) / scan_count,
            status_seconds=status_seconds,
            report_seconds=report_seconds,
        )


def main() -> None:
    """Print one row for a new site, one for a long history, and one for that history with a large inbox."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000, help="Number of finished jobs.")
    parser.add_argument("--studies", type=int, default=300, help="Studies in the inbox, and files in each.")
    parser.add_argument("--idle-seconds", type=float, default=60)
    parser.add_argument("--scans", type=int, default=15, help="Number of new scans that are timed for each row.")
    options = parser.parse_args()
    archive = Archive()
    archive.start_server()
    headings = ("site", "idle CPU", "new scan", "ratio", "CPU for each scan", "status query", "report rewrite")
    print(format_table(headings), end="")
    measurements: list[_Measurement] = []

    def print_measurement(title: str) -> None:
        result = _measure_deployment(deployment, options.idle_seconds, options.scans)
        measurements.append(result)
        cells = (
            title,
            f"{result.idle_cpu_percent:.2f}%",
            f"{1000 * result.scan_seconds:.0f} ms",
            f"{result.scan_seconds / measurements[0].scan_seconds:.2f}",
            f"{1000 * result.scan_cpu_seconds:.0f} ms",
            f"{1000 * result.status_seconds:.0f} ms",
            f"{result.report_seconds:.1f} s",
        )
        print(format_row(cells), end="", flush=True)

    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        deployment = _Deployment(root, Site.open(extract_target_site(root)), archive)
        Target(deployment.site.root).purge(older_than_days=0)  # The stored site has jobs of its own.
        with deployment.run_service() as service:
            for _ in range(_BASELINE_JOB_COUNT - 1):
                deployment.segment_new_scan(service)
        print_measurement(f"{_BASELINE_JOB_COUNT} jobs")
        with JobStore(deployment.site.root) as store:
            copy_finished_job(store, root / "outbox", options.jobs - _BASELINE_JOB_COUNT - options.scans - 1)
        print_measurement(f"{options.jobs:,} jobs")
        with JobStore(deployment.site.root) as store:
            write_processed_studies(store, root / "inbox", options.studies, options.studies)
        print_measurement(f"and {options.studies} studies of {options.studies} files in the inbox")
    archive.stop_server()


if __name__ == "__main__":
    main()
