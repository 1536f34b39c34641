"""Creation of a site. Its private keys are generated locally and never leave the site's directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from pydantic import ValidationError

from protocol.site import keys
from protocol.site.certificates import read_tls_identity
from protocol.site.directory import CARD_FILENAME, SETTINGS_FILENAME, Site
from protocol.site.encryption_keys import format_key_purpose
from protocol.site.identity import Role, SiteIdentity
from protocol.site.settings import SiteSettings, TlsFiles, format_settings_toml
from shared.errors import InputError, SiteError
from shared.storage.atomic import write_atomically
from shared.storage.schemas import format_validation_error


@dataclass(frozen=True)
class HospitalCertificates:
    """PEM files that replace the site's own certificate authority."""

    certificate: Path
    key: Path
    authority: Path
    """The certificate's issuer, and any above it up to the root."""


def create_site(
    root: Path, name: str, role: Role, hosts: Sequence[str], hospital_certificates: HospitalCertificates | None
) -> Site:
    """Create a site in `root`. The call is idempotent: existing keys are never replaced."""
    if (root / CARD_FILENAME).exists():
        return _validate_existing_site(Site.open(root, role), name, hosts, hospital_certificates)
    incomplete_marker = root / ".unfinished"  # Allows an interrupted `init` to be repeated.
    existing_names = {path.name for path in root.glob("[!.]*")} - {"lost+found"}
    if existing_names and not incomplete_marker.exists():
        raise SiteError(f"{root} is not empty. A site needs a directory of its own.")

    private_keys = {"signing": keys.generate_private_key()}
    if hospital_certificates is None:
        private_keys["authority"] = keys.generate_private_key()
        ca_pem = keys.create_ca_certificate(private_keys["authority"], datetime.now(UTC))
        subject = None
        tls_files = None
    else:
        ca_pem = keys.read_certificates(hospital_certificates.authority)
        certificate = x509.load_pem_x509_certificate(keys.read_certificates(hospital_certificates.certificate))
        subject = certificate.subject.rfc4514_string()
        tls_files = TlsFiles(
            certificate=str(hospital_certificates.certificate.absolute()), key=str(hospital_certificates.key.absolute())
        )
    signing_key = keys.encode_public_key(private_keys["signing"].public_key())
    try:
        settings = SiteSettings(hosts=tuple(hosts), tls=tls_files)
        card = SiteIdentity(
            name=name, role=role, signing_key=signing_key.decode(), authority=ca_pem.decode(), subject=subject
        )
    except ValidationError as error:
        raise InputError(f"The site cannot be created: {format_validation_error(error)}.") from error
    if role == "target":
        encryption_key = private_keys[format_key_purpose(1)] = keys.generate_private_key()
        card = card.certify_encryption_key(encryption_key.public_key(), 1, private_keys["signing"])
    if hospital_certificates is not None:
        from protocol.site.tls_compatibility import validate_tls_identity  # gRPC is slow to import.

        identity = read_tls_identity(hospital_certificates.certificate, hospital_certificates.key, card)
        validate_tls_identity(identity, card)

    site = Site(root, card)
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    incomplete_marker.touch()
    (root / "keys").mkdir(mode=0o700, exist_ok=True)
    for purpose, key in private_keys.items():
        write_atomically(site.get_key_path(purpose), keys.encode_private_key(key), private=True)
    write_atomically(root / SETTINGS_FILENAME, format_settings_toml(settings, role).encode())
    write_atomically(root / CARD_FILENAME, card.to_bytes())
    incomplete_marker.unlink()
    return site


def _validate_existing_site(
    site: Site, name: str, hosts: Sequence[str], hospital_certificates: HospitalCertificates | None
) -> Site:
    if site.card.name != name:
        raise SiteError(f"{site.root} is already the site {site.card.name!r}. Choose another directory.")
    if not set(hosts) <= set(site.read_settings().hosts):
        raise SiteError(f"{site.root} is already a site. To add a host name, edit `hosts` in {site.settings_path}.")
    if hospital_certificates is not None:
        read_tls_identity(hospital_certificates.certificate, hospital_certificates.key, site.card)
    return site
