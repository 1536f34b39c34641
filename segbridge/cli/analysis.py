"""The `segbridge analyse` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from segbridge.api import tools
from segbridge.api.target import Target
from segbridge.cli.option_flags import parse_label_selection
from segbridge.cli.parameters import Channels, Images, JsonFlag, Labels, ModelNumber, ReferenceLabels, SiteDirectory
from segbridge.cli.render_comparison import render_comparison
from segbridge.cli.terminal import create_progress_display, print_message, print_result

FigurePath = Annotated[Path, Argument(metavar="OUT", help="The PNG file to write.")]

app = Typer(help="Reproduce the papers' figures and statistical comparison.", no_args_is_help=True)


@app.command("prompt")
def draw_prompt(
    site_directory: SiteDirectory,
    images: Images,
    output_path: FigurePath,
    model_number: ModelNumber = None,
    channels: Channels = None,
    as_json: JsonFlag = False,
) -> None:
    """Draw DDFP's frequency prompt, and sample patches with and without it."""
    with create_progress_display() as progress:
        Target(site_directory).draw_prompt(
            images, output_path, model=model_number, channels=channels or (), progress=progress
        )
    print_message({"picture": output_path}, f"Wrote {output_path}. It contains patient images.", as_json)


@app.command("latents")
def draw_latents(
    site_directory: SiteDirectory,
    images: Images,
    output_path: FigurePath,
    source_images: Annotated[Path | None, Option(help="Source-domain scans to plot too, if available.")] = None,
    model_number: ModelNumber = None,
    channels: Channels = None,
    as_json: JsonFlag = False,
) -> None:
    """Plot the Gaussian mixtures, and the scans' latent features before and after adaptation."""
    with create_progress_display() as progress:
        Target(site_directory).draw_latents(
            images,
            output_path,
            source_images=source_images,
            model=model_number,
            channels=channels or (),
            progress=progress,
        )
    print_message({"picture": output_path}, f"Wrote {output_path}.", as_json)


@app.command("compare")
def compare_predictions(
    first_directory: Annotated[Path, Argument(metavar="FIRST", help="The first directory of predictions.")],
    other_directories: Annotated[
        list[Path],
        Argument(metavar="SECOND...", help="One or more other directories of predictions of the same cases."),
    ],
    reference_directory: ReferenceLabels,
    labels: Labels = None,
    plot_path: Annotated[Path | None, Option("--plot", help="Write box plots to this PNG file.")] = None,
    against_first: Annotated[
        bool, Option("--against-first", help="Test only FIRST against each other directory, instead of every pair.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare the Dice of directories of predictions, with paired Wilcoxon tests and Holm's correction."""
    with create_progress_display() as progress:
        comparison = tools.compare(
            first_directory,
            other_directories,
            reference_directory,
            labels=parse_label_selection(labels),
            plot=plot_path,
            against_first=against_first,
            progress=progress,
        )
    print_result(comparison, render_comparison, as_json)
