"""The flags and output that the `init` and `renew` commands share."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from protocol.site.creation import HospitalCertificates
from segbridge.api.site import AnySite
from segbridge.cli import render_site
from segbridge.cli.terminal import print_result

SiteName = Annotated[str, Option("--name", help="The name by which other sites refer to this one.")]
CardExportPath = Annotated[Path | None, Option("--card", help="Also write the public card to this file.")]
CertificatePath = Annotated[
    Path | None, Option("--certificate", help="A TLS certificate that the hospital issued for this site, in PEM.")
]
KeyPath = Annotated[Path | None, Option("--key", help="The private key of the hospital's TLS certificate.")]
AuthorityPath = Annotated[
    Path | None, Option("--authority", help="The CA chain of the hospital's TLS certificate, up to the root.")
]


def parse_tls_options(
    certificate_path: Path | None, key_path: Path | None, authority_path: Path | None
) -> HospitalCertificates | None:
    """Return the hospital's TLS files if all three are given, or None if none is."""
    if certificate_path and key_path and authority_path:
        return HospitalCertificates(certificate_path, key_path, authority_path)
    paths_by_flag = {"--certificate": certificate_path, "--key": key_path, "--authority": authority_path}
    if given_flags := [flag for flag, path in paths_by_flag.items() if path]:
        raise BadParameter(f"expected --certificate, --key and --authority together, got {' and '.join(given_flags)}.")
    return None


def print_card(site: AnySite, export_path: Path | None, as_json: bool) -> None:
    """Print the site's identity, after copying its card to `export_path` if that is given."""
    card = site.card
    card_path = site.export_card(export_path) if export_path else site.card_path
    identity = {"name": card.name, "role": card.role, "fingerprint": card.fingerprint, "card": str(card_path)}
    print_result(identity, render_site.render_site_card, as_json)
