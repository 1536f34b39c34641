"""Compare federated with local training, and measure the coordinator's cost. Linux only.

Repeat the command to resume.
"""

import argparse
import os
from pathlib import Path

from benchmarks.federation import accuracy, coordinator

PARTS = {
    "overhead": coordinator.measure_round_overhead,
    "growth": coordinator.measure_member_scaling,
    "hippocampus": accuracy.compare_on_hippocampus,
    "abdomen": accuracy.compare_on_abdomen,
}


def main() -> None:
    """Print the result of each selected part."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="Directory with hippocampus, abdomen/ct and abdomen/mr in nnU-Net's layout."
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--work", type=Path, default=Path("build/federation"), help="Directory for sites and results.")
    parser.add_argument("--steps", type=int, help="Training step count of a site that trains alone.")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // 2)))  # Two members share the cores.
    for part in options.parts:
        print(PARTS[part](options), flush=True)


if __name__ == "__main__":
    main()
