"""A target's encryption keys. They are numbered from 1, and renewal keeps the earlier ones for earlier bundles.

A card that predates encryption has none. Key number 0 then stands for the key in its `signing_key`, with which a
target signs no bundle and no approval, so paired sites need not exchange cards again.
"""

from itertools import count

from protocol.site import keys
from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from shared.errors import SiteError
from shared.storage.atomic import write_atomically

KEY_RENEWAL_HINT = (
    "Run `segbridge renew SITE --encryption-key` at the target, pin its card again at the source with "
    "`segbridge trust`, and release again."
)


def format_key_purpose(key_number: int) -> str:
    """Return the name in `keys/`, without its suffix, of the encryption key with this number."""
    return f"encryption-{key_number}" if key_number else "signing"


def read_decryption_key(site: Site, key_number: int) -> keys.PrivateKey:
    """Read the private encryption key with this number. Raises SiteError if it is missing or damaged."""
    purpose = format_key_purpose(key_number)
    if not (path := site.get_key_path(purpose)).exists():
        raise SiteError(
            f"The bundle is encrypted to the key {path}, which is missing. Restore it from a backup if there is one. "
            f"{KEY_RENEWAL_HINT}"
        )
    return site.read_private_key(purpose)


def renew_encryption_key(site: Site) -> SiteIdentity:
    """Put a new encryption key on a target's card. The fingerprint is unchanged, and no private key is replaced."""
    if site.card.role != "target":
        raise SiteError(f"{site.root} is a {site.card.role} site. Only a target has an encryption key.")
    with site.acquire_lock("renewing its encryption key", "renewal"):
        card = Site.open(site.root).card
        key_number = next(
            number
            for number in count(card.encryption_key_number + 1)
            if not site.get_key_path(format_key_purpose(number)).exists()
        )
        key = keys.generate_private_key()
        card = card.certify_encryption_key(key.public_key(), key_number, site.read_private_key("signing"))
        append_audit_event(site, "renewed", encryption_key=key_number)
        write_atomically(site.get_key_path(format_key_purpose(key_number)), keys.encode_private_key(key), private=True)
        write_atomically(site.card_path, card.to_bytes())
    return card
