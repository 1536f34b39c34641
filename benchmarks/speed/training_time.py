"""The wall time from a dataset's files to a model that reaches a target Dice on its test split, against nnU-Net v2.

Both programs decay the learning rate to zero, so an intermediate checkpoint is worse than a shorter complete run.
Each time is therefore that of one complete run, the shortest on a geometric grid that reaches the target.
Prediction and evaluation are not timed.
"""

import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from benchmarks.experiment import TEST_SPLIT, Experiment, run_cli
from benchmarks.speed.nnunet import NnUnet
from benchmarks.speed.timing import Comparison, measure_seconds
from benchmarks.speed.workload import Workload

_GRID_RATIO = 1.4
_MAX_STEP_COUNT = 3000


@dataclass(frozen=True)
class TrainingGoal:
    """The target of `train_to_dice`, and the limits of its search."""

    dice: float = 88.0
    first_step_count: int = 200
    """The length of segbridge's shortest run."""
    time_cap_factor: float = 3.0
    """nnU-Net's longest run, as a multiple of segbridge's time."""


@dataclass(frozen=True)
class _TrainingRun:
    seconds: float
    step_count: int
    dice: float

    def __str__(self) -> str:
        return f"{self.dice:.1f} in {self.step_count} steps"


def compare_training_time(workload: Workload, repeat_count: int, goal: TrainingGoal) -> Comparison:
    """Search for both programs' shortest runs, alternately. Each repetition has other random seeds."""
    segbridge_runs = []
    baseline_runs = []
    step_count = goal.first_step_count
    for seed in range(repeat_count):
        segbridge_runs.append(_find_shortest_segbridge_run(workload, goal.dice, step_count, seed))
        step_count = segbridge_runs[-1].step_count  # Later repetitions skip the lengths that have failed.
        time_cap_seconds = goal.time_cap_factor * segbridge_runs[-1].seconds
        baseline_runs.append(_find_shortest_nnunet_run(workload, goal.dice, time_cap_seconds))
    notes = [
        f"{name}: Dice {', '.join(map(str, runs))}"
        for name, runs in (("segbridge", segbridge_runs), ("nnU-Net", baseline_runs))
    ]
    failure_count = sum(run.dice < goal.dice for run in baseline_runs)
    if failure_count:
        notes.append(f"nnU-Net did not reach {goal.dice:g} within the time cap in {failure_count} of {repeat_count}")
    return Comparison(
        [run.seconds for run in segbridge_runs],
        [run.seconds for run in baseline_runs],
        tuple(notes),
        is_lower_bound=failure_count > 0,
    )


def _find_shortest_segbridge_run(workload: Workload, target_dice: float, step_count: int, seed: int) -> _TrainingRun:
    while step_count <= _MAX_STEP_COUNT:
        run = _train_segbridge(workload, step_count, seed)
        print(f"segbridge: Dice {run} and {run.seconds:.0f} s", file=sys.stderr)
        if run.dice >= target_dice:
            return run
        step_count = max(step_count + 1, round(step_count * _GRID_RATIO))
    raise SystemExit(f"segbridge did not reach Dice {target_dice:g} within {_MAX_STEP_COUNT} steps.")


def _find_shortest_nnunet_run(workload: Workload, target_dice: float, seconds: float) -> _TrainingRun:
    """Shorten the run from `seconds` until it fails. If the first run fails, return that one."""
    shortest_run = None
    while True:
        run = _train_nnunet(workload, seconds)
        print(f"nnU-Net: Dice {run} and {run.seconds:.0f} s", file=sys.stderr)
        if run.dice < target_dice:
            return shortest_run or run
        if not run.step_count:
            return run
        shortest_run = run
        seconds /= _GRID_RATIO


def _train_segbridge(workload: Workload, step_count: int, seed: int) -> _TrainingRun:
    """Use the preset for one domain: like nnU-Net, it has no domain randomization and no auxiliary networks."""
    directory = workload.work_directory / "train-to-dice/segbridge"
    shutil.rmtree(directory, ignore_errors=True)
    arguments = ("--preset", "plain", "--steps", step_count, "--seed", seed, "--device", "cpu")
    source_site = directory / "source"
    run_cli("source", "init", source_site, "--name", "source")
    command_arguments = ("source", "train", source_site, workload.dataset, *arguments)
    seconds = measure_seconds(partial(run_cli, *command_arguments, command=workload.cli_command))
    # The experiment's training command finds the finished job.
    evaluation = Experiment(directory, workload.dataset, arguments).evaluate_supervised()
    return _TrainingRun(seconds, step_count, evaluation[TEST_SPLIT]["mean"]["dice"])


def _train_nnunet(workload: Workload, seconds: float) -> _TrainingRun:
    """Score nnU-Net with and without the post-processing that it would select by cross-validation. Keep the better."""
    nnunet = NnUnet(workload.nnunet_bin_directory, workload.work_directory / "train-to-dice/nnunet")
    training = nnunet.train(workload, seconds=seconds)
    output_directory = nnunet.directory / "predictions"
    nnunet.predict(workload.dataset / "imagesTs", output_directory)
    evaluate = partial(run_cli, "evaluate", output_directory, workload.dataset / "labelsTs")
    raw_dice = evaluate()["mean"]["dice"]
    for path in output_directory.glob("*.nii.gz"):
        _keep_largest_components(path)
    return _TrainingRun(training["seconds"], training["step_count"], max(raw_dice, evaluate()["mean"]["dice"]))


def _keep_largest_components(path: Path) -> None:
    image = nibabel.Nifti1Image.from_filename(path)
    label_map = np.array(image.dataobj)
    for value in np.setdiff1d(label_map, 0):
        mask = label_map == value
        components, _ = ndimage.label(mask, np.ones((3, 3, 3)))
        label_map[mask & (components != np.bincount(components[mask]).argmax())] = 0
    nibabel.Nifti1Image(label_map, image.affine, image.header).to_filename(path)
