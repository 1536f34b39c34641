"""`source serve`: serve each trusted target only the releases that were approved for it."""

from contextlib import AbstractContextManager

from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from protocol.transport.address import Address
from protocol.transport.release_server import ReleaseInfo, run_release_server
from source_site.release.releases import list_current_releases


def serve_releases(site: Site, listen_address: Address) -> AbstractContextManager[Address]:
    """Return a context manager that serves the site's current releases and yields the bound address."""

    def list_downloadable_releases(recipient: SiteIdentity) -> list[ReleaseInfo]:
        return [
            ReleaseInfo(release.terms.sequence_number, release.sha256, release.path)
            for release in list_current_releases(site, recipient)
        ]

    return run_release_server(site, listen_address, list_downloadable_releases)
