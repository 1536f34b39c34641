"""The `segbridge federation` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from segbridge.api.federation import Coordinator, Member
from segbridge.cli import render_release
from segbridge.cli.option_flags import add_option_flags
from segbridge.cli.parameters import ApproverName, JsonFlag, LabeledDataset, ListenAddress, ModelNumber, SiteDirectory
from segbridge.cli.service import enable_event_logging
from segbridge.cli.terminal import create_progress_display, print_message, print_result
from shared.config.options import FederationOptions, MemberOptions

app = Typer(help="Federated learning: several source sites train one model.", no_args_is_help=True)


@app.command("coordinate")
@add_option_flags(FederationOptions)
def coordinate_federation(
    site_directory: SiteDirectory, listen_address: ListenAddress, as_json: JsonFlag = False, **keywords: Any
) -> None:
    """Train one model with the members, which connect to this site. Repeat the command to resume it.

    --steps is the number of steps at each member.
    """
    enable_event_logging()
    with create_progress_display() as progress:
        result = Coordinator(site_directory).coordinate(listen_address, progress=progress, **keywords)
    print_result(result, render_release.render_federation, as_json)


@app.command("join")
@add_option_flags(MemberOptions)
def join_federation(
    site_directory: SiteDirectory,
    dataset_path: LabeledDataset,
    coordinator: Annotated[str, Option(metavar="NAME", help="The name of the trusted coordinator site.")],
    address: Annotated[str, Option("--at", metavar="HOST:PORT", help="The coordinator's address.")],
    as_json: JsonFlag = False,
    **keywords: Any,
) -> None:
    """Train on this site's scans for a coordinator, until it delivers the model. Repeat the command to rejoin."""
    enable_event_logging()
    with create_progress_display() as progress:
        model = Member(site_directory).join(
            dataset_path, coordinator=coordinator, at=address, progress=progress, **keywords
        )
    message = f"Model {model.number} is the federated model. Its release requires `segbridge federation approve` here."
    print_message(model, message, as_json)


@app.command("approve")
def approve_release(
    site_directory: SiteDirectory,
    card_path: Annotated[Path, Option("--to", metavar="CARD", help="The target's card.json.")],
    approver_name: ApproverName,
    output_path: Annotated[Path, Option("--out", help="The signed approval file to write, for the coordinator.")],
    model_number: ModelNumber = None,
    as_json: JsonFlag = False,
) -> None:
    """Apply this site's release policy to the federated model, and approve it for one target."""
    member = Member(site_directory)
    result = member.approve(to=card_path, approved_by=approver_name, out=output_path, model=model_number)
    print_result(result, render_release.render_approval, as_json)
