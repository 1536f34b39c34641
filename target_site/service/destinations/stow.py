"""Delivery of results by STOW-RS."""

from pathlib import Path

from shared.errors import SegbridgeError
from target_site.service.destinations.base import DeliveryError
from target_site.service.dicomweb_client import DicomwebClient


class StowDestination:
    """A result destination that stores one file with each request."""

    name = "dicomweb"

    def __init__(self, client: DicomwebClient) -> None:
        self._client = client

    def deliver(self, path: Path) -> None:
        """Send the Part 10 file at `path`. Raises DeliveryError unless the archive reports it as stored."""
        try:
            self._client.store_instance(path.read_bytes())
        except SegbridgeError as error:
            raise DeliveryError(str(error)) from error
        finally:
            self._client.close()  # Results are minutes apart, and servers drop idle connections sooner.
