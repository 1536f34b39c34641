"""Compare the C-STORE receive rate of the service with that of dcmtk's storescp, on 512×512 slices from storescu.

dcmtk runs with its largest PDU and with TCP_NODELAY=1, and storescp writes the bytes as received. The service also
flushes each instance to disk and records it before it answers; storescp does neither. storescp listens on every
interface while it runs, since it has no option to do otherwise.
"""

import argparse
import os
import resource
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.tables import format_table
from protocol.site.settings import DicomSettings
from protocol.transport.address import Address
from segbridge.demo.dicom_phantoms import encode_study
from shared.io.scan import Geometry
from shared.storage.atomic import write_atomically
from target_site.jobs.database import Database
from target_site.jobs.spool import Spool
from target_site.service.sources.store_scp import StoreScp

_DCMTK_FLAGS = ("--max-pdu", "131072")
_DCMTK_ENVIRONMENT = os.environ | {"TCP_NODELAY": "1"}


@dataclass(frozen=True)
class Measurement:
    """The wall time of one transfer, and the CPU time of its receiver."""

    seconds: float
    cpu_seconds: float


def find_dcmtk_program(name: str) -> Path:
    """Return the path of a dcmtk program. pynetdicom installs scripts with the same names."""
    if not (sibling := shutil.which("dcmdump")):
        raise SystemExit("dcmtk is not installed.")
    return Path(sibling).with_name(name)


def write_series(directory: Path, slice_count: int) -> Path:
    """Write one uncompressed CT series of noise."""
    image = np.random.default_rng(0).integers(-1000, 2000, (512, 512, slice_count), np.int16)
    for index, encoded in enumerate(encode_study(image, Geometry(image.shape, np.eye(4)), "ct", directory.name)):
        write_atomically(directory / f"{index}.dcm", encoded)
    return directory


def send_series(address: Address, directories: Sequence[Path]) -> float:
    """Send each directory over its own association, all at once, and return the seconds taken."""
    command: list[str | Path] = [find_dcmtk_program("storescu"), *_DCMTK_FLAGS, "--required", "--scan-directories"]
    command += ["--call", "SEGBRIDGE", address.host, str(address.port)]
    start_time = time.perf_counter()
    senders = [subprocess.Popen([*command, directory], env=_DCMTK_ENVIRONMENT) for directory in directories]
    if any([sender.wait() for sender in senders]):  # noqa: C419
        raise SystemExit("storescu failed.")
    return time.perf_counter() - start_time


def measure_storescp(output_directory: Path, directories: Sequence[Path]) -> Measurement:
    """Receive with storescp, which needs a process for each simultaneous association."""
    address = Address.allocate_loopback()
    command: list[str | Path] = [find_dcmtk_program("storescp"), *_DCMTK_FLAGS, "--bit-preserving", "--quiet"]
    command += ["--disable-host-lookup", "--fork" if len(directories) > 1 else "--single-process"]
    command += ["--output-directory", output_directory, str(address.port)]
    with subprocess.Popen(command, env=_DCMTK_ENVIRONMENT, stderr=subprocess.DEVNULL) as receiver:
        try:
            while receiver.poll() is None and not _is_listening(address):
                time.sleep(0.05)
            seconds = send_series(address, directories)
            previous_cpu_seconds = _get_child_cpu_seconds()
        finally:
            receiver.terminate()
    return Measurement(seconds, _get_child_cpu_seconds() - previous_cpu_seconds)


def measure_flushed_storescp(output_directory: Path, directories: Sequence[Path]) -> Measurement:
    """Receive with storescp, and add the time to flush its files to disk once the transfer has ended."""
    measurement = measure_storescp(output_directory, directories)
    start_time = time.perf_counter()
    for path in output_directory.iterdir():
        with path.open("rb") as stream:
            os.fsync(stream.fileno())
    return Measurement(measurement.seconds + time.perf_counter() - start_time, measurement.cpu_seconds)


def measure_segbridge(output_directory: Path, directories: Sequence[Path]) -> Measurement:
    """Receive with the service's SCP and instance store, in their default settings."""
    with (
        Database(output_directory) as database,
        StoreScp(Address("127.0.0.1", 0), DicomSettings(), None, Spool(database, settle_seconds=30)) as source,
    ):
        database.execute("PRAGMA journal_mode = WAL")  # As the service does at its start.
        previous_cpu_seconds = time.process_time()
        seconds = send_series(source.address, directories)
        return Measurement(seconds, time.process_time() - previous_cpu_seconds)


def _is_listening(address: Address) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((address.host, address.port)) == 0


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    """Run the receivers in alternation, and print their medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=100, help="The number of slices for each connection.")
    parser.add_argument("--connections", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="A directory on the disk to measure.")
    arguments = parser.parse_args()
    instance_count = arguments.slices * arguments.connections
    receivers = {
        "storescp": measure_storescp,
        "storescp, then fsync": measure_flushed_storescp,
        "segbridge": measure_segbridge,
    }
    measurements: dict[str, list[Measurement]] = {name: [] for name in receivers}
    with tempfile.TemporaryDirectory(dir=arguments.directory) as root:
        directories = [write_series(Path(root, str(index)), arguments.slices) for index in range(arguments.connections)]
        for _ in range(arguments.repeats):
            for name, measure_receiver in receivers.items():
                with tempfile.TemporaryDirectory(dir=root) as output_directory:
                    measurements[name].append(measure_receiver(Path(output_directory), directories))
                    file_count = sum(
                        path.stat().st_size > 2 * 512**2
                        for path in Path(output_directory).rglob("*")
                        if "sqlite" not in path.name
                    )
                    if file_count != instance_count:
                        raise SystemExit(f"{name} stored {file_count} instances, expected {instance_count}.")
    rates = {name: sorted(instance_count / run.seconds for run in runs) for name, runs in measurements.items()}
    rows = []
    for name, runs in measurements.items():
        median_rate = statistics.median(rates[name])
        cpu_milliseconds = 1000 * statistics.median(run.cpu_seconds for run in runs) / instance_count
        has_child_processes = name != "segbridge" and arguments.connections > 1  # Their CPU time is not reported.
        rows.append(
            (
                name,
                f"{median_rate:.0f} ({rates[name][0]:.0f}–{rates[name][-1]:.0f})",
                f"{median_rate / statistics.median(rates['storescp']):.2f}",
                "" if has_child_processes else f"{cpu_milliseconds:.2f}",
            )
        )
    print(format_table(("receiver", "slices/s (range)", "relative rate", "CPU ms/slice"), rows))


if __name__ == "__main__":
    main()
