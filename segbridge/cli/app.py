"""The `segbridge` command tree and its entry point."""

import atexit
import gc
import io
import sys
from typing import Annotated

from typer import Exit, Option, Typer

import segbridge
from segbridge.cli import analysis, demo, doctor, export, federation, site, source, target, tools
from segbridge.cli.service import show_device_warnings
from segbridge.cli.terminal import print_to_stderr
from segbridge.cli.typer_patches import patch_typer_help
from shared.errors import SegbridgeError

patch_typer_help()

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("demo")(demo.show_demo)
app.command("doctor")(doctor.run_doctor)
app.command("export")(export.export_model)
app.add_typer(tools.app)
app.add_typer(site.app)
app.add_typer(source.app, name="source")
app.add_typer(target.app, name="target")
app.add_typer(federation.app, name="federation")
app.add_typer(analysis.app, name="analyse")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"segbridge {segbridge.__version__}")
        raise Exit


@app.callback()
def declare_global_flags(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Source-free domain adaptation: train a segmentation model at one hospital, and adapt it at another.

    No scan leaves either hospital. Research software, not a medical device.
    """


def main() -> None:
    """Run the command line. An expected failure prints one message, without a traceback, and exits with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # At exit, the interpreter would otherwise search all of torch's objects for reference cycles, several times.
    atexit.register(gc.freeze)
    show_device_warnings()
    try:
        app(prog_name="segbridge")
    except (SegbridgeError, OSError) as error:
        print_to_stderr(f"Error: {error}")
        sys.exit(1)
