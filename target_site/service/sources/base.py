"""The interfaces between the service and its input sources."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pydicom import Dataset


class InstanceSink(Protocol):
    """Receives DICOM instances from the network. Its methods are thread-safe."""

    def store_instance(self, encoded: bytes, header: "Dataset") -> None:
        """Store a whole Part 10 file, and return once it is durably recorded. A repeated instance is ignored.

        Raises:
            InputError: `header` lacks a valid study, series or SOP instance UID.
            OSError: The instance was not stored, for example because the disk is full.
        """

    def get_instance_count(self, study_uid: str, series_uid: str) -> int:
        """Return how many instances of a series were stored, including those that were deleted since."""


class InputSource(AbstractContextManager[object]):
    """A route by which scans arrive. The service enters it at its start, and exits it when it stops."""

    def poll(self) -> None:
        """Do periodic work. It is called in each iteration of the main loop, so it must return quickly."""
