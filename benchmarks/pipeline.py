"""Train, release, fetch, adapt with every method, predict and evaluate on phantoms, all on one device."""

import argparse
import tempfile
from pathlib import Path

import segbridge
from benchmarks.experiment import TEST_SPLIT, Experiment, build_option
from benchmarks.tables import format_row, format_table
from target_site.adaptation.registry import METHODS


def main() -> None:
    """Print each method's time and Dice. A command that fails ends the run with an error."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=600, help="Steps of training and of each adaptation.")
    parser.add_argument("--cases", type=int, default=6, help="The target's training cases, and its test cases.")
    options = parser.parse_args()
    device_arguments = build_option("--device", options.device)
    run_arguments = (*device_arguments, "--steps", options.steps)
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        source_dataset = segbridge.phantoms(root / "ct", test=0)
        target_dataset = segbridge.phantoms(root / "mr", contrast="mr", train=options.cases, test=options.cases, seed=1)
        experiment = Experiment(root / "sites", source_dataset, run_arguments)
        print(f"Trained on {options.device} in {experiment.get_source_model()['seconds']} s.\n")
        print(format_table(("method", "adaptation time", "Dice")), end="")
        for method in METHODS:
            result = experiment.evaluate_adapted(
                method,
                target_dataset,
                ("--method", method, *run_arguments),
                predict_arguments=device_arguments,
                splits=[TEST_SPLIT],
            )
            cells = (method, f"{result['model']['seconds']} s", f"{result[TEST_SPLIT]['mean']['dice']:.1f}")
            print(format_row(cells), end="", flush=True)


if __name__ == "__main__":
    main()
