"""`segbridge target review`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from segbridge.api.target import DEFAULT_REVIEW_ADDRESS, Target
from segbridge.cli.parameters import JsonFlag, SiteDirectory
from segbridge.cli.service import install_signal_handlers
from segbridge.cli.terminal import print_message


def review_results(
    site_directory: SiteDirectory,
    output_directory: Annotated[
        Path | None,
        Argument(metavar="OUT", help="The directory that `predict` wrote. Omit it for the results of `serve`."),
    ] = None,
    listen_address: Annotated[
        str, Option("--listen", metavar="HOST:PORT", help="A loopback address. Port 0 selects a free port.")
    ] = DEFAULT_REVIEW_ADDRESS,
    as_json: JsonFlag = False,
) -> None:
    """Accept, reject or edit results in a browser, until stopped."""
    stop_event = install_signal_handlers()
    with Target(site_directory).review(output_directory, listen=listen_address) as server:
        message = f"Open this address in a browser, and keep it private. Ctrl+C stops the viewer.\n{server.url}"
        print_message({"url": server.url}, message, as_json)
        stop_event.wait()
