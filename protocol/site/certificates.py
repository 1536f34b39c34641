"""A site's TLS certificate: issued on demand by the site's own CA, or read from the hospital's files."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from protocol.site import keys
from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from shared.errors import SiteError
from shared.storage.atomic import write_atomically

EXPIRY_WARNING_PERIOD = timedelta(days=30)


def get_tls_identity(site: Site) -> keys.TlsIdentity:
    """Read or issue the site's certificate. Nothing is cached, so a renewal needs no restart."""
    settings = site.read_settings()
    if settings.tls is None:
        if site.card.subject is not None:
            raise SiteError(f"{site.settings_path} must name this site's certificate and key under [tls].")
        return keys.issue_tls_certificate(
            site.card.get_ca_certificates_pem(), site.read_private_key("authority"), settings.hosts, datetime.now(UTC)
        )
    return read_tls_identity(site.root / settings.tls.certificate, site.root / settings.tls.key, site.card)


def read_tls_identity(certificate_path: Path, key_path: Path, card: SiteIdentity) -> keys.TlsIdentity:
    """Read a certificate and its private key. Raises SiteError unless they match each other and `card`."""
    identity = keys.TlsIdentity(key_path.read_bytes(), certificate_path.read_bytes())
    try:
        certificate = identity.parse_certificate()
        key = serialization.load_pem_private_key(identity.key, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise SiteError(
            f"{certificate_path} and {key_path} must be a certificate and its unencrypted key, in PEM."
        ) from None
    if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
        raise SiteError(f"{key_path} holds a key of type {type(key).__name__}, expected an RSA or ECDSA key.")
    if key.public_key() != certificate.public_key():
        raise SiteError(f"{key_path} must be the private key of {certificate_path}, but the public keys differ.")
    if not card.is_issuer_of(certificate):
        raise SiteError(f"{certificate_path} must be issued by the authority on this site's card, to {card.subject!r}.")
    return identity


def collect_expiry_warnings(site: Site, peers: Sequence[SiteIdentity]) -> list[str]:
    """Return a warning for each certificate of the site or its `peers` that expires within 30 days."""
    certificates = [
        (f"The authority of {card.name!r}", certificate)
        for card in (site.card, *peers)
        for certificate in card.load_ca_certificates()
    ]
    if site.card.subject is not None:
        certificates.append(("This site's certificate", get_tls_identity(site).parse_certificate()))
    return [
        f"{description} is valid only until {certificate.not_valid_after_utc:%Y-%m-%d}. Renew it."
        for description, certificate in certificates
        if certificate.not_valid_after_utc < datetime.now(UTC) + EXPIRY_WARNING_PERIOD
    ]


def renew_ca_certificate(site: Site, authority_path: Path | None) -> SiteIdentity:
    """Update the CA certificate's validity period. The fingerprint is unchanged, so trust and releases stay valid."""
    if site.card.subject is None:
        subject = site.card.load_ca_certificates()[0].subject
        ca_pem = keys.create_ca_certificate(site.read_private_key("authority"), datetime.now(UTC), subject)
    elif authority_path is None:
        raise SiteError(
            "This site uses its hospital's certificates. Replace their files, or give a renewed --authority."
        )
    else:
        ca_pem = keys.read_certificates(authority_path)
    card = site.card.model_copy(update={"authority": ca_pem.decode()})
    if card.fingerprint != site.card.fingerprint:
        raise SiteError(f"{authority_path} has other keys or names than this site's card. That needs a new site.")
    append_audit_event(site, "renewed")
    write_atomically(site.card_path, card.to_bytes())
    return card
