"""Send series to a service process while it is killed, its archive is down and its disk is full. Linux only."""

import argparse
import resource
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Lock

import numpy as np
from numpy.random import Generator
from pydicom import Dataset, dcmread

from benchmarks.service.dicom_peers import Archive, send_instances
from benchmarks.service.result_checks import iterate_result_errors, predict_expected_masks
from benchmarks.service.service_process import ServiceProcess, wait_until
from benchmarks.service.synthetic_series import SHAPE, SyntheticSeries, extract_target_site, generate_series
from protocol.transport.address import Address
from segbridge import Target

_CONNECTION_COUNT = 5
_INTERLEAVED_SERIES_COUNT = 3
_FULL_DISK_FILE_SIZES = (0, 600, 8192)
"""No write succeeds; an instance is cut short; an instance is written, but the database cannot record it."""


@dataclass(frozen=True)
class FaultPlan:
    """The size of one run."""

    series_count: int
    patient_count: int
    kill_count: int
    outage_count: int
    """How often the archive is down, and how often the disk is full."""
    settle_seconds: float
    """An outage lasts 0.5 to 2 times as long, so that it can outlast the settle time of a partly received series."""
    timeout_seconds: float


FULL_PLAN = FaultPlan(
    series_count=200, patient_count=20, kill_count=6, outage_count=8, settle_seconds=3, timeout_seconds=900
)
SHORT_PLAN = FaultPlan(
    series_count=12, patient_count=4, kill_count=1, outage_count=2, settle_seconds=1, timeout_seconds=120
)


@dataclass(frozen=True)
class FaultReport:
    """The outcome of one run. It passed if `errors` is empty."""

    errors: list[str]
    fault_counts: Counter[str]
    acknowledged_count: int
    all_series: list[SyntheticSeries]
    expected_masks: dict[str, np.ndarray]
    segmentations: list[Dataset]
    """What the archive received."""
    log_lines: list[str]


class _FaultInjector:
    def __init__(self, service: ServiceProcess, archive: Archive, settle_seconds: float) -> None:
        self._service = service
        self._archive = archive
        self._settle_seconds = settle_seconds
        self._process_lock = Lock()
        self.fault_counts: Counter[str] = Counter()
        self.errors: list[str] = []

    def kill_service(self, rng: Generator) -> None:
        with self._process_lock:
            self._service.kill_process()
            self._service.start_process()
        self.fault_counts["killed"] += 1

    def stop_archive(self, rng: Generator) -> None:
        self._archive.stop_server()
        time.sleep(self._settle_seconds * rng.uniform(0.5, 2))
        self._archive.start_server()
        self.fault_counts["archive down"] += 1

    def fill_disk(self, rng: Generator) -> None:
        with self._process_lock:
            self._service.limit_file_size(int(rng.choice(_FULL_DISK_FILE_SIZES)))
        time.sleep(self._settle_seconds * rng.uniform(0.5, 2))
        with self._process_lock:
            self._service.limit_file_size(resource.RLIM_INFINITY)
        self.fault_counts["disk full"] += 1

    def restart_exited_service(self) -> None:
        """Restart the service as a supervisor would. It may refuse to start on a full disk, but must not crash."""
        with self._process_lock:
            if (exit_status := self._service.get_exit_status()) is None:
                return
            self._service.kill_process()
            if not (last_line := self._service.log_lines[-1]).startswith("Error: "):
                self.errors.append(f"the service exited with status {exit_status}: {last_line.strip()}")
            self._service.start_process()
        self.fault_counts["exited by itself"] += 1


def run_fault_test(directory: Path, plan: FaultPlan, seed: int) -> FaultReport:
    """Run one service in `directory` until every series has a result, and check the archive and the outbox.

    `seed` determines the series, their order, and the progress at which each fault starts.
    """
    rng = np.random.default_rng(seed)
    all_series = [generate_series(index % plan.patient_count, rng) for index in range(plan.series_count)]
    site_directory = extract_target_site(directory / "sites")
    expected_masks = predict_expected_masks(site_directory, all_series, directory / "expected")
    queue = _interleave_instances(all_series, rng)
    instance_count = len(queue)
    acknowledged_uids: list[str] = []
    archive = Archive()
    address = Address.allocate_loopback()
    outbox = directory / "outbox"
    arguments = (
        *("--inbox", directory / "inbox", "--outbox", outbox, "--settle", plan.settle_seconds),
        *("--dicom-listen", address, "--dicom-send", f"ARCHIVE@{archive.address}", "--device", "cpu"),
        *("--method", "none", "--format", "dicom-seg"),  # Every model that the service adapts has the same weights.
    )
    stop_event = Event()

    def compute_progress() -> float:
        """Return a fraction whose first half is reception, and whose second half is delivery."""
        return (len(acknowledged_uids) / instance_count + len(archive.source_series_uids) / plan.series_count) / 2

    progress = 0.0

    def inject_faults(inject_fault: Callable[[Generator], None], fault_count: int, fault_rng: Generator) -> None:
        # One random moment in each of `fault_count` equal intervals, so that every phase has each kind of fault.
        for index in range(fault_count):
            threshold = 0.02 + 0.9 * (index + fault_rng.random()) / fault_count
            while progress < threshold:
                if stop_event.wait(0.005):
                    return
            inject_fault(fault_rng)

    archive.start_server()
    with ServiceProcess(site_directory, arguments) as service, ThreadPoolExecutor(_CONNECTION_COUNT + 3) as executor:
        injector = _FaultInjector(service, archive, plan.settle_seconds)
        fault_functions = (injector.kill_service, injector.stop_archive, injector.fill_disk)
        fault_counts = (plan.kill_count, plan.outage_count, plan.outage_count)
        futures = [
            *map(executor.submit, [inject_faults] * 3, fault_functions, fault_counts, rng.spawn(3)),
            *(
                executor.submit(send_instances, address, queue, acknowledged_uids, stop_event)
                for _ in range(_CONNECTION_COUNT)
            ),
        ]

        def is_finished() -> bool:
            nonlocal progress
            progress = compute_progress()
            injector.restart_exited_service()
            return progress >= 1 and all(future.done() for future in futures) and _is_service_idle(site_directory)

        try:
            has_finished = wait_until(is_finished, plan.timeout_seconds)
        finally:
            stop_event.set()
    archive.stop_server()
    for future in futures:
        future.result()

    outbox_results = [dcmread(path) for path in outbox.glob("*.dcm")]
    errors = [
        *([] if has_finished else [f"the run did not finish within {plan.timeout_seconds} seconds"]),
        *injector.errors,
        *(f"archive: {error}" for error in iterate_result_errors(all_series, archive.segmentations, expected_masks)),
        *(f"outbox: {error}" for error in iterate_result_errors(all_series, outbox_results, expected_masks)),
        *(f"the log identifies a patient: {line}" for line in service.log_lines if "PATIENT" in line),
    ]
    return FaultReport(
        errors=errors,
        fault_counts=injector.fault_counts,
        acknowledged_count=len(acknowledged_uids),
        all_series=all_series,
        expected_masks=expected_masks,
        segmentations=archive.segmentations,
        log_lines=service.log_lines,
    )


def _is_service_idle(site_directory: Path) -> bool:
    """Return whether nothing is left that could still produce a duplicate."""
    status = Target(site_directory).get_status()
    return status.is_serving and status.is_idle


def _interleave_instances(all_series: Sequence[SyntheticSeries], rng: Generator) -> deque[Dataset]:
    """Return all instances, shuffled locally so that several series of different patients are always incomplete."""
    instances = [instance for series in all_series for instance in series.instances]
    positions = np.arange(len(instances)) + rng.uniform(0, _INTERLEAVED_SERIES_COUNT * SHAPE[2], len(instances))
    return deque(instances[index] for index in np.argsort(positions))


def main() -> None:
    """Print the faults that were injected and each error. The exit status is 1 if there is an error."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="Send 12 series instead of 200.")
    parser.add_argument("--log", type=Path, help="File that receives the service's events.")
    options = parser.parse_args()
    plan = SHORT_PLAN if options.quick else FULL_PLAN
    with tempfile.TemporaryDirectory() as directory:
        report = run_fault_test(Path(directory), plan, options.seed)
    if options.log:
        options.log.write_text("".join(report.log_lines))
    print(f"{plan.series_count} series from {plan.patient_count} patients over {_CONNECTION_COUNT} connections")
    print("Faults:", ", ".join(f"{kind} {count}×" for kind, count in sorted(report.fault_counts.items())))
    print(f"{report.acknowledged_count} instances acknowledged, {len(report.segmentations)} SEG deliveries")
    print(*report.errors, f"{len(report.errors)} errors", sep="\n")
    sys.exit(bool(report.errors))


if __name__ == "__main__":
    main()
