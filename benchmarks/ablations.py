"""Run the papers' ablations on abdomen CT → MR with the plain preset: DDFP in 2D and GMM-SWD in 3D.

Repeat the command to resume.
"""

import argparse
import re
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy import TASKS, add_common_options, create_experiment
from benchmarks.experiment import TEST_SPLIT, Experiment, build_option, collect_dice_by_case, repeat_option
from benchmarks.tables import format_table

_TASK = TASKS["ct-mr"]


@dataclass(frozen=True)
class Ablation:
    """One table row. The settings and arguments are separated by spaces."""

    title: str
    published_dice: str
    """The paper's mean Dice for the closest configuration, with its own data and network."""
    method: str
    settings: str = ""
    bank_arguments: str = ""
    predict_arguments: str = ""


ABLATIONS = {
    "ddfp": (
        Ablation("no adaptation", "67.2", "none"),
        Ablation("recalibration", "–", "bn"),
        Ablation("all of DDFP", "89.9", "ddfp"),
        Ablation(
            "the paper's losses and rate",
            "89.9",
            "ddfp",
            "loss_ratio=1,0.01,0.1 floor=1e-4 standardised=false rate=5e-4",
        ),
        Ablation("batch-norm loss alone", "86.5", "ddfp", "loss_ratio=1,0,0"),
        Ablation("pseudo-label loss alone", "84.9", "ddfp", "loss_ratio=0,1,0"),
        Ablation("no prompt", "–", "ddfp", "prompt=none"),
        Ablation("spatial prompt alone", "75.8", "ddfp", "prompt=spatial layers=none"),
        Ablation("domain-dependent prompt alone", "75.8", "ddfp", "prompt=domain layers=none"),
        Ablation("data-dependent prompt alone", "80.9", "ddfp", "layers=none"),
        Ablation("no exponential", "85.7", "ddfp", "exponential=false"),
        Ablation("amplitude only", "87.9", "ddfp", "phase=false"),
        Ablation("prompt starts at ones", "86.0", "ddfp", "start=ones"),
        Ablation("prompt starts at random", "88.0", "ddfp", "start=random"),
        Ablation("teacher not pre-adapted", "–", "ddfp", "preadapt_teacher=false"),
    ),
    "gmm-swd": (
        Ablation("no adaptation", "66.8", "none"),
        Ablation("recalibration", "–", "bn"),
        Ablation("pooled bank", "–", "gmm-swd"),
        Ablation("pooled bank, twice the stride", "–", "gmm-swd", predict_arguments="--overlap 0"),
        Ablation("one mixture", "78.5", "gmm-swd", bank_arguments="--set cells=1"),
        Ablation("per-crop bank", "80.6", "gmm-swd", bank_arguments="--bank per-crop --set overlap=0.5"),
        Ablation("no count, no shape", "76.5", "gmm-swd", "trust=0"),
        Ablation("count, no shape", "76.6", "gmm-swd", "trust=1 shape_weight=0"),
        Ablation("count and shape", "80.6", "gmm-swd", "trust=1"),
    ),
}


def evaluate_ablation(options: argparse.Namespace, experiment: Experiment, ablation: Ablation) -> tuple[str, ...]:
    """Adapt and evaluate one configuration, and return its table cells."""
    adapt_arguments = [
        *("--method", ablation.method, "--seed", options.seed),
        *repeat_option("--set", ablation.settings.split()),
        *build_option("--steps", options.adapt_steps),
    ]
    overrides = " ".join(filter(None, (ablation.settings, ablation.bank_arguments, ablation.predict_arguments)))
    result_name = re.sub(r"[^\w-]+", "_", f"{ablation.method} {overrides} {options.adapt_steps or ''}".strip())
    result = experiment.evaluate_adapted(
        result_name,
        options.data / _TASK.target,
        adapt_arguments,
        bank_arguments=ablation.bank_arguments.split(),
        predict_arguments=ablation.predict_arguments.split(),
    )
    test_dice = result[TEST_SPLIT]["mean"]["dice"]
    overall_dice = fmean(chain(*collect_dice_by_case(result).values()))
    overrides_cell = f"`{overrides}`" if overrides else ""
    return ablation.title, overrides_cell, f"{test_dice:.1f}", f"{overall_dice:.1f}", ablation.published_dice


def main() -> None:
    """Print one table for each selected paper."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Directory with abdomen/ct and abdomen/mr in nnU-Net's layout.")
    parser.add_argument("--papers", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--only", default="", help="Run only the rows whose title matches this regular expression.")
    add_common_options(parser)
    options = parser.parse_args()
    for paper in options.papers:
        experiment = create_experiment(options, _TASK.source, "plain")
        if paper == "gmm-swd":
            experiment = replace(
                experiment,
                directory=Path(f"{experiment.directory}-3d"),
                train_arguments=(*experiment.train_arguments, "--dimensions", 3),
            )
        ablations = [ablation for ablation in ABLATIONS[paper] if re.search(options.only, ablation.title)]
        rows = [evaluate_ablation(options, experiment, ablation) for ablation in ablations]
        print(format_table((paper, "settings", "Dice, test", "Dice, all", "published Dice"), rows))


if __name__ == "__main__":
    main()
