"""One federated round: Flower's strategy distributes the weights, and averages the valid replies."""

import reprlib
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from flwr.app import Message
from flwr.serverapp.strategy import FedAvg, FedProx

from shared.config.options import FederationOptions
from shared.config.validation import check_condition
from shared.errors import TrainingError
from source_site.federation.grid import GrpcGrid
from source_site.federation.messages import FederatedRunConfig
from source_site.federation.serialization import (
    EXAMPLE_COUNT_KEY,
    Arrays,
    extract_arrays,
    to_array_record,
    to_config_record,
    to_numpy_arrays,
)
from source_site.federation.weights import validate_arrays

# The limit on a weight's mean change per step, in learning rates. Neither Adam nor Muon sustains such a change.
_MAX_UPDATE_PER_STEP = 10


def split_steps_into_rounds(step_count: int, steps_per_round: int) -> list[range]:
    """Return step ranges of nearly equal length, each at least `steps_per_round` long unless there is only one."""
    round_count = max(1, step_count // steps_per_round)
    boundaries = [step_count * index // round_count for index in range(round_count + 1)]
    return [range(start, stop) for start, stop in pairwise(boundaries)]


@dataclass(frozen=True)
class RoundRunner:
    """Runs FedAvg or FedProx rounds, and excludes invalid updates from the average."""

    grid: GrpcGrid
    run_config: FederatedRunConfig
    patient_counts: tuple[int, ...]
    """The number of training patients, by member index."""
    options: FederationOptions

    def run_round(self, round_number: int, step_range: range, weights: Arrays) -> tuple[dict[str, np.ndarray], float]:
        """Train `step_range` from `weights`, and return the averaged weights and the members' mean loss."""
        max_update = _MAX_UPDATE_PER_STEP * self.run_config.training_config.learning_rate * len(step_range)
        strategy = (
            FedProx(proximal_mu=float(self.options.proximal_mu)) if self.options.strategy == "fedprox" else FedAvg()
        )
        config = to_config_record(self.run_config, start=step_range.start, stop=step_range.stop)
        requests = strategy.configure_train(round_number, to_array_record(weights), config, self.grid)
        replies = self.grid.request_with_quorum(
            requests, lambda reply: self._validate_reply(reply, weights, max_update), quorum=self.options.quorum
        )
        averaged_weights, metrics = strategy.aggregate_train(round_number, replies.values())
        if averaged_weights is None or metrics is None:
            raise TrainingError(f"Round {round_number} had no update to average. Repeat the command to resume.")
        return to_numpy_arrays(averaged_weights), float(np.mean(metrics["loss"]))

    def _validate_reply(self, reply: Message, global_weights: Arrays, max_update: float) -> Message:
        arrays = extract_arrays(reply.content)
        validate_arrays(arrays, global_weights)
        for name, global_array in global_weights.items():
            update = np.abs(arrays[name] - global_array).max()
            check_condition(
                update <= max_update, f"tensor {name!r} changed by {update:.3g}, expected at most {max_update:.3g}"
            )
        metrics = reply.content.metric_records["metrics"]
        expected_keys = sorted([EXAMPLE_COUNT_KEY, "loss"])
        check_condition(
            sorted(metrics) == expected_keys,
            f"got the metrics {reprlib.repr(sorted(metrics))}, expected {expected_keys}",
        )
        patient_count = self.patient_counts[reply.metadata.src_node_id]
        check_condition(
            metrics[EXAMPLE_COUNT_KEY] == patient_count,
            f"{EXAMPLE_COUNT_KEY} is {metrics[EXAMPLE_COUNT_KEY]}, expected {patient_count}",
        )
        return reply
