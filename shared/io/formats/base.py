"""The interface that every volume file format implements."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from shared.io.scan import Geometry


class VolumeReader(ABC):
    """Reads the scans and label maps of one file format. Its module must import slow libraries lazily.

    Attributes:
        suffixes: The lowercase suffixes of the files to read.
        header_suffixes: Those of `suffixes` whose voxels are in a separate data file with the same stem.
        data_suffixes: The lowercase suffixes that such a data file can have.
        is_raster_format: Whether the files are 2D images without physical spacing.
    """

    suffixes: tuple[str, ...]
    header_suffixes: tuple[str, ...] = ()
    data_suffixes: tuple[str, ...] = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")
    is_raster_format: bool = False

    @abstractmethod
    def read_volume(self, path: Path, *, as_labels: bool) -> tuple[np.ndarray, Geometry]:
        """Return a writable float32 array, (channel_count, i, j, k), and its geometry in RAS+ mm.

        Call `check_volume_size` before allocating the array. The caller converts any exception to an InputError that
        names the file.

        Args:
            path: The file, or its detached header.
            as_labels: Return the stored values, without display transforms such as a palette or an inversion.
        """

    def read_description(self, path: Path) -> str:
        """Return the free text in the header, or an empty string."""
        return ""

    def read_decoding_revision(self, path: Path) -> int:
        """Return a number that increases whenever a release changes the voxels that `path` decodes to.

        It is part of the preprocessing cache key. See `Case.read_decoding_revision`.
        """
        return 0
