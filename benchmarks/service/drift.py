"""Measure the detection delay and the false-alarm rate of drift detection, on a trained model's quality scores."""

import argparse
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import segbridge
from benchmarks.service.phantom_site import COARSE_CT_SCANNER, install_trained_model, write_phantom_dataset
from benchmarks.tables import format_table
from target_site.service.monitoring.cusum import RankCusum

_REFERENCE_SCAN_COUNT = 50
_UNCHANGED_SCAN_COUNT = 200
_DEGRADED_SCAN_COUNT = 10
_UNCHANGED = "unchanged"
_DEGRADED_SCANNERS = {
    "noise ×3": replace(COARSE_CT_SCANNER, noise_std=3 * COARSE_CT_SCANNER.noise_std),
    "noise ×6": replace(COARSE_CT_SCANNER, noise_std=6 * COARSE_CT_SCANNER.noise_std),
    "bias field": replace(COARSE_CT_SCANNER, bias_field_strength=0.5),
    "no contrast agent": replace(COARSE_CT_SCANNER, tissue_intensities=(-200, 55, 35, 35, 45, -100, 45, 300, 30, 45)),
}

ScoresByCondition = dict[str, list[float]]


def compute_scores(site_directory: Path, seed: int) -> ScoresByCondition:
    """Segment new phantoms from the unchanged scanner and from each degraded one, and return their quality scores."""
    scores = {}
    for index, (condition, scanner) in enumerate(({_UNCHANGED: COARSE_CT_SCANNER} | _DEGRADED_SCANNERS).items()):
        case_count = _REFERENCE_SCAN_COUNT + _UNCHANGED_SCAN_COUNT if condition == _UNCHANGED else _DEGRADED_SCAN_COUNT
        with tempfile.TemporaryDirectory() as directory:
            dataset = write_phantom_dataset(Path(directory), scanner, case_count, [2, seed, index])
            result = segbridge.Target(site_directory).predict(dataset / "images", dataset / "predictions")
        scores[condition] = [quality.score for quality in result.quality.values() if quality.score is not None]
    return scores


def find_alarm_delay(reference_scores: Sequence[float], scores: Sequence[float]) -> int | None:
    """Return how many of `scores` were observed at the first alarm: 0 or less within `reference_scores`."""
    cusum = RankCusum()
    for scan_count, score in enumerate([*reference_scores, *scores], start=1 - len(reference_scores)):
        cusum = cusum.add_score(score)
        if cusum.is_alarm:
            return scan_count
    return None


def format_results(runs: Sequence[ScoresByCondition], resample_count: int) -> str:
    """Return a table of each run's alarm delay, and of the alarm rate in sequences resampled from all runs' scores."""
    rng = np.random.default_rng(0)
    unchanged_scores = [score for run in runs for score in run[_UNCHANGED]]
    rows = []
    for condition in runs[0]:
        scan_count = _UNCHANGED_SCAN_COUNT if condition == _UNCHANGED else _DEGRADED_SCAN_COUNT
        delays = [
            find_alarm_delay(run[_UNCHANGED][:_REFERENCE_SCAN_COUNT], run[condition][-scan_count:]) for run in runs
        ]
        pooled_scores = [score for run in runs for score in run[condition]]
        resampled_delays = [
            find_alarm_delay(
                rng.choice(unchanged_scores, _REFERENCE_SCAN_COUNT).tolist(),
                rng.choice(pooled_scores, scan_count).tolist(),
            )
            for _ in range(resample_count)
        ]
        rows.append(
            (
                condition,
                scan_count,
                "{:.1f} ({:.1f} to {:.1f})".format(*np.percentile(pooled_scores, (50, 5, 95))),
                ", ".join("none" if delay is None else str(delay) for delay in delays),
                f"{sum(delay is not None for delay in resampled_delays)} of {resample_count}",
            )
        )
    headings = ("scanner", "scans", "median score (5% to 95%)", "alarm at scan, by seed", "resampled runs with alarm")
    return format_table(headings, rows)


def main() -> None:
    """Print one table row for the unchanged scanner, and one for each degraded scanner."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="Number of independent sequences of phantoms.")
    parser.add_argument("--resamples", type=int, default=2000, help="Number of resampled sequences for each row.")
    parser.add_argument("--json", type=Path, help="File that receives the quality scores.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        dataset = write_phantom_dataset(root / "data", COARSE_CT_SCANNER, 20, [0])
        site_directory = install_trained_model(root, dataset, step_count=300)
        runs = [compute_scores(site_directory, seed) for seed in range(options.seeds)]
    if options.json:
        options.json.write_text(json.dumps(runs))
    print(format_results(runs, options.resamples), end="")


if __name__ == "__main__":
    main()
