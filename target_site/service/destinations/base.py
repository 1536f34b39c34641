"""The interface between the delivery queue and a destination."""

from pathlib import Path
from typing import Protocol

from shared.errors import SegbridgeError


class DeliveryError(SegbridgeError):
    """A destination did not accept a file. The message is logged, so it must not identify a patient."""


class ResultDestination(Protocol):
    """A receiver of DICOM results. Each destination is called from one thread of its own."""

    @property
    def name(self) -> str:
        """The destination's key in the delivery queue, which must be the same after a restart."""

    def deliver(self, path: Path) -> None:
        """Send one Part 10 file. Raises DeliveryError or OSError unless the receiver has stored it."""
