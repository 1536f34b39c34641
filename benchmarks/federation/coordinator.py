"""Time and memory that the coordinator adds to a federated round."""

import argparse
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.experiment import CLI_COMMAND, read_peak_memory_mib, repeat_option
from benchmarks.tables import format_table
from protocol.site.directory import Site
from protocol.transport.address import Address
from protocol.transport.federation_client import FederationClient
from segbridge import Coordinator, Member, Source, phantoms
from shared.config.cohort import CohortStatistics
from shared.config.structure import Structure
from source_site.federation import messages, serialization

_COORDINATOR_NAME = "hub"
_DEFAULT_STEPS_PER_ROUND = 50
_MEMBER_COUNTS = (2, 5, 10, 20)
_SIMULATED_ROUND_COUNT = 6
_SIMULATED_PATIENT_COUNT = 20
_TIMEOUT_SECONDS = 120


def create_sites(root: Path, member_count: int) -> list[str]:
    """Create a coordinator and members that trust each other, and return the members' names."""
    coordinator = Coordinator.init(root / _COORDINATOR_NAME, name=_COORDINATOR_NAME)
    member_names = [f"member-{index}" for index in range(member_count)]
    for name in member_names:
        member = Source.init(root / name, name=name)
        member.trust(coordinator.card_path)
        coordinator.trust(member.card_path)
    return member_names


def _build_coordinator_command(root: Path, member_names: list[str], address: str) -> list[str]:
    arguments = [str(root / _COORDINATOR_NAME), *repeat_option("--member", member_names), "--listen", address]
    return [*CLI_COMMAND, "federation", "coordinate", *arguments]


def measure_round_overhead(options: argparse.Namespace) -> str:
    """Report the fraction of a default round that one of two real members spends outside training."""
    progress_samples: list[tuple[int, float]] = []

    def record_progress(stage: str, completed: int, total: int) -> None:
        if stage == "Training":
            progress_samples.append((completed, time.monotonic()))

    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        member_names = create_sites(root, 2)
        measured_site, other_site = (root / name for name in member_names)
        dataset = options.data / "abdomen/ct"
        if not dataset.is_dir():
            dataset = phantoms(root / "data")
        address = str(Address.allocate_loopback())
        coordinator_command = [*_build_coordinator_command(root, member_names, address), "--steps", "200"]
        join_arguments = [str(other_site), str(dataset), "--coordinator", _COORDINATOR_NAME, "--at", address]
        member_command = [*CLI_COMMAND, "federation", "join", *join_arguments]
        with subprocess.Popen(coordinator_command), subprocess.Popen(member_command):
            Member(measured_site).join(dataset, coordinator=_COORDINATOR_NAME, at=address, progress=record_progress)
    step_increments, intervals = np.diff(progress_samples, axis=0).T
    # The step count does not advance between the end of one round and the start of the next.
    overhead_seconds = intervals[step_increments == 0].mean()
    training_seconds = intervals[step_increments == 1].mean() * _DEFAULT_STEPS_PER_ROUND
    overhead_fraction = overhead_seconds / (overhead_seconds + training_seconds)
    return f"{overhead_fraction:.1%} of a round is spent outside training, including waiting for the other member.\n"


def simulate_member(root: Path, name: str, address: str) -> list[float]:
    """Reply to each round with the unchanged weights, and return the arrival time of each training request."""
    client = FederationClient(Site.open(root / name), _COORDINATOR_NAME, Address.parse(address), _TIMEOUT_SECONDS)
    summary = messages.DatasetSummary(
        patient_count=_SIMULATED_PATIENT_COUNT,
        min_patient_count=10,
        channels=("CT",),
        structures=(Structure("liver", 1),),
        axis_directions=((0, 0, 1), (0, -1, 0), (-1, 0, 0)),
        spacing=(3, 2, 2),
        extent_mm=(400, 350, 350),
        body_size_mm=350,
        has_gpu=False,
    )
    cohort = CohortStatistics(_SIMULATED_PATIENT_COUNT, (None,), 3.0, (0, 0, 0))
    preparation_reply = messages.PreparationReply(cohort=cohort, step_count=1000)
    metrics = {serialization.EXAMPLE_COUNT_KEY: _SIMULATED_PATIENT_COUNT, "loss": 1.0}
    arrival_times: list[float] = []
    while len(arrival_times) < _SIMULATED_ROUND_COUNT:
        request_id, message = client.receive_message()
        kind, request = serialization.decode_message(message)
        if kind == messages.TRAIN:
            arrival_times.append(time.monotonic())
            reply = serialization.build_record_dict(None, serialization.extract_arrays(request), **metrics)
        else:
            reply = serialization.build_record_dict(summary if kind == messages.FINGERPRINT else preparation_reply)
        client.send_reply(request_id, serialization.encode_message(kind, reply))
    return arrival_times


def measure_member_scaling(options: argparse.Namespace) -> str:
    """Return a table of the round time and the coordinator's peak memory, by number of simulated members."""
    rows = []
    for member_count in _MEMBER_COUNTS:
        with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(member_count) as pool:
            root = Path(directory)
            member_names = create_sites(root, member_count)
            address = str(Address.allocate_loopback())
            command = _build_coordinator_command(root, member_names, address)
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as coordinator:
                try:
                    futures = [pool.submit(simulate_member, root, name, address) for name in member_names]
                    round_seconds = median(np.diff([future.result() for future in futures]).ravel())
                    peak_memory_mib = read_peak_memory_mib(coordinator.pid)
                finally:
                    coordinator.kill()
        rows.append((member_count, f"{round_seconds:.2f} s", f"{peak_memory_mib:.0f} MiB"))
    return format_table(("simulated members", "round time", "coordinator's peak memory"), rows)
