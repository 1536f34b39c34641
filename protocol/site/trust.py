"""The trust store: the cards that a site has pinned."""

from pathlib import Path

from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from protocol.site.identity import Role, SiteIdentity
from shared.errors import InputError, SiteError
from shared.storage.atomic import write_atomically
from shared.storage.schemas import read_json


def list_trusted_cards(site: Site) -> list[SiteIdentity]:
    """Read the pinned cards, ordered by fingerprint."""
    return [read_json(path, SiteIdentity, SiteError) for path in sorted((site.root / "trusted").glob("*.json"))]


def get_trusted_card(site: Site, name: str, role: Role | None = None) -> SiteIdentity:
    """Return the pinned card named `name`. Raises SiteError if there is none, or its role is not `role`."""
    cards = {card.name: card for card in list_trusted_cards(site)}
    if name not in cards:
        trusted_names = ", ".join(map(repr, cards)) or "no site yet"
        raise SiteError(
            f"No trusted site is named {name!r}; this site trusts {trusted_names}. Pin a card with `segbridge trust`."
        )
    if role not in (None, cards[name].role):
        raise SiteError(f"{name!r} is a {cards[name].role} site, and this needs a {role} site.")
    return cards[name]


def pin_card(site: Site, card_path: Path, *, fingerprint: str | None = None, replace: bool = False) -> SiteIdentity:
    """Add the card at `card_path` to the trust store.

    Args:
        site: The site that will trust the card.
        card_path: The other site's card.json.
        fingerprint: The expected fingerprint. Case and whitespace are ignored.
        replace: Whether to revoke a different card that has the same name, or go back to an earlier encryption key.
    """
    card = read_json(card_path, SiteIdentity, InputError)
    if card.name == site.card.name and card.role == site.card.role:
        raise InputError(f"{card_path} has this site's own name and role. Give the other side's card.")
    if card.role == site.card.role == "target":  # Sources pin each other to federate.
        raise InputError(f"{card_path} is the card of a target, as this site is. Give the other side's card.")
    if fingerprint is not None and "".join(fingerprint.split()).lower() != card.fingerprint:
        raise InputError(f"{card_path} has the fingerprint {card.fingerprint}, not the one given. Do not trust it.")
    trusted_cards = list_trusted_cards(site)
    if any(other.name == card.name and other.fingerprint != card.fingerprint for other in trusted_cards):
        if not replace:
            raise SiteError(
                f"A different card named {card.name!r} is already trusted. If that site has made new keys, "
                "confirm the fingerprint with its operator and add --replace."
            )
        revoke_card(site, card.name)
    for other in trusted_cards:
        is_rollback = other.fingerprint == card.fingerprint and other.encryption_key_number > card.encryption_key_number
        if is_rollback and not replace:
            raise SiteError(
                f"{card_path} is older than the trusted card of {card.name!r}: its encryption key has the number "
                f"{card.encryption_key_number}, expected {other.encryption_key_number} or more. Get the current card, "
                "or add --replace to go back on purpose."
            )
    if card not in trusted_cards:
        append_audit_event(site, "trusted", site_name=card.name, fingerprint=card.fingerprint)
        write_atomically(_get_card_path(site, card), card.to_bytes())
    return card


def revoke_card(site: Site, name: str) -> SiteIdentity:
    """Remove a card from the trust store. This applies to the peer's next call, even on an open connection."""
    card = get_trusted_card(site, name)
    # Revoke before logging, so that a logging failure cannot leave the card trusted.
    _get_card_path(site, card).unlink()
    append_audit_event(site, "revoked", site_name=card.name, fingerprint=card.fingerprint)
    return card


def _get_card_path(site: Site, card: SiteIdentity) -> Path:
    return site.root / "trusted" / f"{card.fingerprint}.json"
