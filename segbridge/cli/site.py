"""The commands that both roles use to manage a site's models, trusted sites and audit log."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from protocol.bundle.manifest import SiteReference
from segbridge.api.site import AnySite
from segbridge.cli import render, render_site
from segbridge.cli.cards import AuthorityPath, CardExportPath, print_card
from segbridge.cli.parameters import JsonFlag, SiteDirectory
from segbridge.cli.terminal import print_message, print_result

app = Typer()


@app.command("models")
def list_models(site_directory: SiteDirectory, as_json: JsonFlag = False) -> None:
    """List a site's models."""
    site = AnySite(site_directory)
    active_model = site.model_in_use()
    listing = {"in_use": active_model.number if active_model else None, "models": site.models()}
    print_result(listing, render.render_models, as_json)


@app.command("use")
def activate_model(
    site_directory: SiteDirectory,
    model_number: Annotated[int, Argument(metavar="MODEL", help="A model number from `segbridge models`.")],
    as_json: JsonFlag = False,
) -> None:
    """Activate a stored model, until a newer one is trained, adapted or fetched."""
    model = AnySite(site_directory).use(model_number)
    print_message(model, f"Model {model.number} is in use.", as_json)


@app.command("trust")
def trust_site(
    site_directory: SiteDirectory,
    card_path: Annotated[Path, Argument(metavar="CARD", help="The other site's card.json.")],
    fingerprint: Annotated[str | None, Option(help="Reject the card unless it has this fingerprint.")] = None,
    replace: Annotated[bool, Option("--replace", help="Replace a trusted card with the same site name.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Pin the other site's card, and print its fingerprint."""
    card = AnySite(site_directory).trust(card_path, fingerprint=fingerprint, replace=replace)
    print_result(SiteReference.from_card(card), render_site.render_trusted_site, as_json)


@app.command("revoke")
def revoke_site(
    site_directory: SiteDirectory,
    site_name: Annotated[str, Argument(metavar="NAME", help="The name of a trusted site.")],
    as_json: JsonFlag = False,
) -> None:
    """Stop trusting a site, with immediate effect."""
    card = AnySite(site_directory).revoke(site_name)
    print_message(SiteReference.from_card(card), f"{card.name} is no longer trusted.", as_json)


@app.command("renew")
def renew_card(
    site_directory: SiteDirectory,
    authority_path: AuthorityPath = None,
    renew_encryption_key: Annotated[
        bool, Option("--encryption-key", help="Make a new encryption key for a target instead. Earlier keys are kept.")
    ] = False,
    export_path: CardExportPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Renew the CA certificate or the encryption key on this site's card. The fingerprint does not change."""
    site = AnySite(site_directory)
    site.renew(authority=authority_path, encryption_key=renew_encryption_key)
    print_card(site, export_path, as_json)


@app.command("log")
def show_audit_log(
    site_directory: SiteDirectory,
    head: Annotated[str | None, Option(help="A head hash printed earlier, which the log must still contain.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Verify and show the site's hash-chained audit log."""
    print_result(AnySite(site_directory).log(head=head), render_site.render_audit_log, as_json)
