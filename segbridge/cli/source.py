"""The `segbridge source` commands."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from protocol.bundle.manifest import DEFAULT_INTENDED_USE, DEFAULT_LIMITS
from segbridge.api.source import Source
from segbridge.cli import cards, render, render_release
from segbridge.cli.option_flags import add_option_flags
from segbridge.cli.parameters import (
    ApproverName,
    Images,
    JsonFlag,
    LabeledDataset,
    ListenAddress,
    ModelNumber,
    PredictionDirectory,
    SiteDirectory,
)
from segbridge.cli.render_validation import render_validation
from segbridge.cli.service import install_signal_handlers
from segbridge.cli.startup import import_without_collection
from segbridge.cli.terminal import create_progress_display, exit_on_errors, print_message, print_result, print_warnings
from shared.config.options import PredictionOptions, TrainingOptions, ValidationOptions
from shared.errors import SegbridgeError
from shared.runtime.events import emit_event

_CERTIFICATE_CHECK_INTERVAL_SECONDS = 24 * 60 * 60

app = Typer(help="The source site, which has labeled scans: train, validate, release and serve.", no_args_is_help=True)


@app.command("init")
def create_site(
    site_directory: SiteDirectory,
    site_name: cards.SiteName,
    hosts: Annotated[
        list[str] | None, Option("--host", help="A host name or IP address that targets connect to. Repeatable.")
    ] = None,
    export_path: cards.CardExportPath = None,
    certificate_path: cards.CertificatePath = None,
    key_path: cards.KeyPath = None,
    authority_path: cards.AuthorityPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Create a source site, its keys and its public card."""
    tls = cards.parse_tls_options(certificate_path, key_path, authority_path)
    source = Source.init(site_directory, name=site_name, hosts=hosts or (), tls=tls)
    cards.print_card(source, export_path, as_json)


@app.command("train")
@add_option_flags(TrainingOptions)
def train_model(
    site_directory: SiteDirectory, dataset_path: LabeledDataset, as_json: JsonFlag = False, **keywords: Any
) -> None:
    """Train a model on labeled scans. Repeat the command to resume it."""
    with create_progress_display() as progress:
        model = Source(site_directory).train(dataset_path, progress=progress, **keywords)
    print_result(model, render.render_trained_model, as_json)


@app.command("validate")
@add_option_flags(ValidationOptions)
def validate_recipe(
    site_directory: SiteDirectory, dataset_path: LabeledDataset, as_json: JsonFlag = False, **keywords: Any
) -> None:
    """Cross-validate and audit the model that `train` builds with the same options. Repeat the command to resume it."""
    with create_progress_display() as progress:
        result = Source(site_directory).validate(dataset_path, progress=progress, **keywords)
    print_result(result, render_validation, as_json)


@app.command("predict")
@add_option_flags(PredictionOptions)
def predict_images(
    site_directory: SiteDirectory,
    images: Images,
    output_directory: PredictionDirectory,
    as_json: JsonFlag = False,
    **keywords: Any,
) -> None:
    """Segment scans with this site's own model. Each segmentation is on its scan's native voxel grid."""
    source = Source(site_directory)
    import_without_collection("target_site.prediction.pipeline")
    with create_progress_display() as progress:
        result = source.predict(images, output_directory, progress=progress, **keywords)
    print_result(result, render.render_predictions, as_json)
    exit_on_errors(result.problems)


@app.command("release")
def release_model(
    site_directory: SiteDirectory,
    recipient_name: Annotated[str, Option("--to", help="The name of a trusted target site.")],
    approver_name: ApproverName,
    output_path: Annotated[Path | None, Option("--out", help="Also write the bundle to this file.")] = None,
    model_number: ModelNumber = None,
    intended_use: Annotated[
        str, Option(help="The model card's intended use. It leaves the site.")
    ] = DEFAULT_INTENDED_USE,
    limits: Annotated[str, Option(help="The model card's limitations. They leave the site.")] = DEFAULT_LIMITS,
    approval_paths: Annotated[
        list[Path] | None, Option("--approval", help="A federation member's approval file. Repeatable.")
    ] = None,
    encrypt: Annotated[bool, Option(help="Encrypt the weights and the bank to the target.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Sign a bundle of a model for one target."""
    release = Source(site_directory).release(
        to=recipient_name,
        approved_by=approver_name,
        out=output_path,
        model=model_number,
        intended_use=intended_use,
        limits=limits,
        approvals=approval_paths or (),
        encrypt=encrypt,
    )
    print_result(release, render_release.render_release, as_json)


@app.command("serve")
def serve_releases(site_directory: SiteDirectory, listen_address: ListenAddress, as_json: JsonFlag = False) -> None:
    """Serve releases to their targets, over gRPC with mutual TLS, until stopped."""
    source = Source(site_directory)
    stop_event = install_signal_handlers()
    with source.serve(listen_address) as address:
        print_message({"listening": address}, f"Listening on {address}. Stop with Ctrl-C.", as_json)
        while not stop_event.is_set():
            with suppress(SegbridgeError, OSError):  # The server reports an invalid setting on each connection.
                for warning in source.certificate_warnings():
                    emit_event("certificate-expiring", logging.WARNING, reason=warning)
            stop_event.wait(_CERTIFICATE_CHECK_INTERVAL_SECONDS)


@app.command("releases")
def list_releases(site_directory: SiteDirectory, as_json: JsonFlag = False) -> None:
    """List each release, its recipient, and whether it is still served."""
    print_result(Source(site_directory).releases(), render_release.render_releases, as_json)


@app.command("withdraw")
def withdraw_release(
    site_directory: SiteDirectory,
    release_number: Annotated[
        int, Argument(metavar="RELEASE", help="A release number from `segbridge source releases`.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Stop serving a release, with immediate effect."""
    release = Source(site_directory).withdraw(release_number)
    message = f"Release {release_number} is withdrawn. Copies that were already fetched are not recalled."
    print_message(release, message, as_json)


@app.command("health")
def check_health(
    site_directory: SiteDirectory,
    address: Annotated[str, Argument(metavar="HOST:PORT", help="The address of this site's server.")],
    as_json: JsonFlag = False,
) -> None:
    """Exit with status 0 if this site's server responds."""
    source = Source(site_directory)
    print_warnings(source.certificate_warnings())
    source.check_health(address)
    print_message({"serving": address}, f"Serving on {address}.", as_json)
