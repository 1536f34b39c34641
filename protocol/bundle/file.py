"""Access to a bundle file."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from protocol.bundle.archive import Blob
from shared.errors import BundleError


@contextmanager
def memory_map_bundle(path: Path) -> Iterator[Blob]:
    """Map the file read-only, so that data that the verifier rejects is never loaded."""
    if not path.is_file():
        raise BundleError(f"{path} is not a file.")
    if not path.stat().st_size:
        raise BundleError(f"{path} is empty. Copy the bundle again.")
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as blob:
        yield blob
