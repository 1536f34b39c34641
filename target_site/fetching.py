"""`target fetch`: get a bundle, verify and decrypt it, and install its model. A rejected bundle changes nothing."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from protocol.bundle.file import memory_map_bundle
from protocol.bundle.manifest import MANIFEST_FILENAME, Manifest, ReleaseMetadata
from protocol.bundle.verification import VerificationContext, decrypt_model_files, verify_bundle
from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from protocol.site.encryption_keys import read_decryption_key
from protocol.site.trust import list_trusted_cards
from protocol.transport.address import Address
from protocol.transport.client import download_release, get_latest_release, open_channel
from shared.errors import BundleError, InputError, SiteError
from shared.models.provenance import Provenance
from shared.models.store import StoredModel
from shared.runtime.progress import Progress
from shared.storage.schemas import read_json

FETCHED_METHOD = "fetched"
FETCH_HINT = "Get one with `segbridge target fetch`."


@dataclass(frozen=True)
class FetchResult:
    """The installed model and its release. The attribute names are the `--json` keys."""

    model: StoredModel
    terms: ReleaseMetadata
    is_new: bool
    """False if this bundle was already the site's latest."""


def fetch_model(
    site: Site, location: str | Path, *, allow_older: bool, progress: Progress, standby: bool = False
) -> FetchResult:
    """Install a verified bundle's model.

    Args:
        site: The target site.
        location: A bundle file, or the HOST:PORT of a source. An interrupted download resumes.
        allow_older: Accept a release that precedes an installed release of the same source.
        progress: Receives the download's progress.
        standby: Store the model without activating it.
    """
    if isinstance(location, Path) or Path(location).exists():
        return _install_bundle(site, Path(location), allow_older=allow_older, standby=standby)
    address = Address.match(location)
    trusted_sources = list_trusted_cards(site)
    if address is None:
        raise InputError(f"{location!r} is neither a file nor HOST:PORT.")
    if not trusted_sources:
        raise SiteError("This site trusts no source yet. Pin the source's card with `segbridge trust`.")
    with site.acquire_lock("downloading"):
        with open_channel(site, address, trusted_sources) as channel:
            release = get_latest_release(channel)
            if installed := _find_installed_release(site, release.sha256.hex()):
                return installed
            download_path = site.root / f".download-{release.sha256.hex()}"
            for stale_path in set(site.root.glob(".download-*")) - {download_path}:
                stale_path.unlink()
            download_release(channel, release, download_path, progress)
        try:
            result = _install_bundle(site, download_path, allow_older=allow_older, standby=standby)
        except BundleError:
            download_path.unlink()
            raise
        download_path.unlink()
        return result


def list_fetched_models(site: Site) -> list[StoredModel]:
    """Return the models that were installed from bundles, oldest first."""
    return [model for model in site.models.list_models() if model.provenance.method == FETCHED_METHOD]


def read_release_metadata(model: StoredModel) -> ReleaseMetadata:
    """Read the manifest that is stored with a fetched model."""
    return read_json(model.folder / MANIFEST_FILENAME, Manifest, SiteError).release_metadata


def _install_bundle(site: Site, bundle_path: Path, *, allow_older: bool, standby: bool) -> FetchResult:
    sequence_numbers = {} if allow_older else _get_latest_sequence_numbers(site)
    with memory_map_bundle(bundle_path) as bundle_bytes:
        context = VerificationContext(site.card, list_trusted_cards(site), datetime.now(UTC), sequence_numbers)
        bundle = verify_bundle(bundle_bytes, context)
    if installed := _find_installed_release(site, bundle.sha256):
        return installed
    if encryption := bundle.release_metadata.encryption:
        decrypt_model_files(bundle, read_decryption_key(site, encryption.key_number))
    append_audit_event(
        site,
        "fetched",
        release=bundle.release_metadata.sequence_number,
        site_name=bundle.signer.name,
        sha256=bundle.sha256,
    )
    model = site.models.add_model(bundle.members, Provenance(FETCHED_METHOD, bundle.sha256), standby=standby)
    return FetchResult(model, bundle.release_metadata, is_new=True)


def _get_latest_sequence_numbers(site: Site) -> dict[str, int]:
    """Return the highest installed sequence number of each source, by its fingerprint."""
    releases = [read_release_metadata(model) for model in list_fetched_models(site)]
    releases.sort(key=lambda release: release.sequence_number)
    return {release.issuer.fingerprint: release.sequence_number for release in releases}


def _find_installed_release(site: Site, bundle_sha256: str) -> FetchResult | None:
    """Return the latest fetched model if it came from the bundle with this digest."""
    models = list_fetched_models(site)
    if not models or models[-1].provenance.job_id != bundle_sha256:
        return None
    return FetchResult(models[-1], read_release_metadata(models[-1]), is_new=False)
