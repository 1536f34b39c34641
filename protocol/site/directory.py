"""The site directory, which holds one hospital's keys, settings, trusted cards, models and audit log."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from filelock import FileLock, Timeout

from protocol.site.identity import Role, SiteIdentity
from protocol.site.keys import PrivateKey
from protocol.site.settings import SiteSettings
from shared.errors import InputError, SiteError
from shared.models.store import ModelStore
from shared.storage.atomic import write_atomically
from shared.storage.schemas import read_json, read_toml

CARD_FILENAME = "card.json"
SETTINGS_FILENAME = "site.toml"


@dataclass(frozen=True)
class Site:
    """A site directory and the identity stored in it."""

    root: Path
    card: SiteIdentity

    @classmethod
    def open(cls, root: Path, role: Role | None = None) -> "Site":
        """Load the site in `root`. Raises SiteError if its card or settings are invalid, or it lacks `role`."""
        if not (root / CARD_FILENAME).is_file():
            raise SiteError(f"{root} is not a site. Make one with `segbridge {role or 'source|target'} init`.")
        site = cls(root, read_json(root / CARD_FILENAME, SiteIdentity, SiteError))
        if role and site.card.role != role:
            raise SiteError(f"{root} is a {site.card.role} site, and this command needs a {role} site.")
        site.read_settings()
        return site

    @property
    def card_path(self) -> Path:
        """The path of the site's public card."""
        return self.root / CARD_FILENAME

    @property
    def settings_path(self) -> Path:
        """The path of site.toml."""
        return self.root / SETTINGS_FILENAME

    @property
    def models(self) -> ModelStore:
        """The site's model store."""
        return ModelStore(self.root / "models")

    def export_card(self, path: Path) -> Path:
        """Write the public card to `path`. Raises InputError rather than overwrite a different file."""
        if path.exists() and path.read_bytes() != self.card.to_bytes():
            raise InputError(f"{path} already exists. Choose another name, or remove it.")
        write_atomically(path, self.card.to_bytes())
        return path

    def read_settings(self) -> SiteSettings:
        """Read and validate site.toml. It is not cached, so edits apply without a restart."""
        settings = read_toml(self.settings_path, SiteSettings, SiteError)
        if not settings.model_fields_set:  # A truncated file must not select the default policy.
            raise SiteError(f"{self.settings_path} is empty. Restore it, or write `format = 1` in it for the defaults.")
        return settings

    def get_key_path(self, purpose: str) -> Path:
        """Return the path of a private key. `purpose` is "signing", "authority" or "encryption-N"."""
        return self.root / "keys" / f"{purpose}.pem"

    def read_private_key(self, purpose: str) -> PrivateKey:
        """Read the key at `get_key_path(purpose)`. Raises SiteError if the file is invalid."""
        path = self.get_key_path(purpose)
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, PrivateKey):
            raise SiteError(f"{path} is damaged. Restore it from a backup.")
        return key

    @contextmanager
    def acquire_lock(self, activity: str, lock_name: str | None = None) -> Iterator[None]:
        """Hold an inter-process lock, which the operating system releases if the process dies.

        Args:
            activity: Completes "Another command is ..." in the SiteError raised if the lock is already held.
            lock_name: Identifies the lock. Defaults to `activity`.
        """
        try:
            lock = FileLock(self.root / f".{lock_name or activity}.lock").acquire(blocking=False)
        except Timeout:
            raise SiteError(f"Another command on {self.root} is {activity}. Try again when it has finished.") from None
        with lock:
            yield
