"""Compare segbridge with its peers on equal work: the same inputs, network size, spacing and thread count."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.speed import commands, kernels, steps
from benchmarks.speed.timing import BenchmarkCase, Comparison, compare_speed, format_durations
from benchmarks.speed.training_time import TrainingGoal, compare_training_time
from benchmarks.speed.workload import Workload, prepare_workload
from benchmarks.tables import format_row, format_table

RowFunction = Callable[[Workload, int], Comparison]
"""Measures one row with the given number of repetitions."""


def _create_row(create_benchmark: Callable[[Workload], BenchmarkCase]) -> RowFunction:
    return lambda workload, repeat_count: compare_speed(create_benchmark(workload), repeat_count)


def list_rows(goal: TrainingGoal) -> dict[str, RowFunction]:
    """Return the function of each row, with the slowest rows last."""
    return {
        "train_step": _create_row(steps.create_training_benchmark),
        "ddfp_step": _create_row(steps.create_ddfp_benchmark),
        "sliding_window": _create_row(kernels.create_sliding_window_benchmark),
        "swd": _create_row(kernels.create_sliced_wasserstein_benchmark),
        "gmm_search": _create_row(kernels.create_mixture_search_benchmark),
        "surface_distance": _create_row(kernels.create_surface_distance_benchmark),
        "predict_command": commands.compare_prediction,
        "predict_large": commands.compare_large_prediction,
        "train_to_dice": partial(compare_training_time, goal=goal),
    }


def parse_arguments() -> argparse.Namespace:
    """Return the command-line options."""
    goal = TrainingGoal()
    row_names = list(list_rows(goal))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Directory with abdomen/ct in nnU-Net's layout.")
    parser.add_argument("--rows", nargs="+", choices=row_names, default=row_names)
    parser.add_argument("--repeats", type=int, default=3, help="Timed runs of each program in each row.")
    parser.add_argument("--work", type=Path, default=Path("build/speed"), help="Caches the models and the large CT.")
    parser.add_argument("--nnunet", type=Path, default=Path("build/nnunet/bin"), help="nnU-Net's bin directory.")
    parser.add_argument("--json", type=Path, help="Write {row: ratio} to this file, after each row.")
    parser.add_argument("--dice", type=float, default=goal.dice, help="The target of train_to_dice.")
    parser.add_argument(
        "--first-steps", type=int, default=goal.first_step_count, help="segbridge's shortest run in train_to_dice."
    )
    parser.add_argument(
        "--time-cap",
        type=float,
        default=goal.time_cap_factor,
        help="nnU-Net's longest run in train_to_dice, as a multiple of segbridge's time.",
    )
    options = parser.parse_args()
    if min(options.repeats, options.first_steps, options.time_cap) < 1:
        parser.error("--repeats, --first-steps and --time-cap must be at least 1.")
    needs_nnunet = {"predict_command", "predict_large", "train_to_dice"}.intersection(options.rows)
    if needs_nnunet and not (options.nnunet / "nnUNetv2_predict").exists():
        parser.error(f"--nnunet {options.nnunet} has no nnU-Net. `make bench` installs it.")
    return options


def main() -> None:
    """Print each table row as soon as it is measured."""
    options = parse_arguments()
    rows = list_rows(TrainingGoal(options.dice, options.first_steps, options.time_cap))
    workload = prepare_workload(options.data / "abdomen/ct", options.work, options.nnunet)
    print(f"{torch.get_num_threads()} threads, {options.repeats} repeats, torch {torch.__version__}\n")
    print(format_table(("row", "segbridge", "baseline", "ratio", "notes")), end="", flush=True)
    speedups = {}
    for name in options.rows:
        comparison = rows[name](workload, options.repeats)
        bound = "over " if comparison.is_lower_bound else ""
        durations = (
            format_durations(comparison.segbridge_seconds),
            bound + format_durations(comparison.baseline_seconds),
        )
        cells = (name, *durations, f"{bound}{comparison.speedup:,.2f}×", "; ".join(comparison.notes))
        print(format_row(cells), end="", flush=True)
        speedups[name] = round(comparison.speedup, 2)
        if options.json:
            options.json.write_text(json.dumps(speedups, indent=2))


if __name__ == "__main__":
    main()
