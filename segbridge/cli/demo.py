"""The `segbridge demo` command."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from segbridge.cli import render
from segbridge.cli.option_flags import create_flag
from segbridge.cli.parameters import JsonFlag, Seed
from segbridge.cli.terminal import print_result, print_to_stderr
from shared.config.options import AdaptationOptions, TrainingOptions

OutputDirectory = Annotated[Path, Option("--out", help="The directory for both sites and the results.")]
SourceDatasets = Annotated[
    list[Path] | None,
    Option("--source", help="A labeled dataset. Repeat the flag for federated training. By default, phantoms."),
]


def show_demo(
    output_directory: OutputDirectory = Path("segbridge-demo"),
    source_datasets: SourceDatasets = None,
    target_dataset: Annotated[Path | None, Option("--target", help="A dataset from another domain.")] = None,
    method: Annotated[str, create_flag(AdaptationOptions, "method")] = "auto",
    preset: Annotated[str, create_flag(TrainingOptions, "preset")] = "default",
    training_step_count: Annotated[int | None, create_flag(TrainingOptions, "steps", flag="--train-steps")] = None,
    adaptation_step_count: Annotated[int | None, create_flag(AdaptationOptions, "steps", flag="--adapt-steps")] = None,
    seed: Seed = 0,
    as_json: JsonFlag = False,
) -> None:
    """Run both sites as separate processes over gRPC, and show Dice before and after adaptation."""
    from segbridge.demo.run import DemoDatasets, DemoOptions, run_demo

    if bool(source_datasets) != bool(target_dataset):
        given_flag = "--source" if source_datasets else "--target"
        raise BadParameter(f"expected both --source and --target, or neither, got only {given_flag}.")
    datasets = DemoDatasets(source_datasets, target_dataset) if source_datasets and target_dataset else None
    options = DemoOptions(method, preset, training_step_count, adaptation_step_count, seed)
    result = run_demo(output_directory, datasets, options, print_to_stderr)
    print_result(result, render.render_demo, as_json)
