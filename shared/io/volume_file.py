"""A volume that is stored as one file, or as a detached header and a data file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shared.io.file_names import escape_file_name, match_suffix
from shared.io.formats.base import VolumeReader
from shared.io.formats.registry import find_volume_or_data_suffix, get_readers_by_suffix
from shared.io.scan import Geometry
from shared.io.validation import translate_read_errors


@dataclass(frozen=True)
class VolumeFile:
    """A file in a registered volume format.

    Attributes:
        path: The file, or its detached header.
        suffix: The lowercase suffix that selects the reader, such as ".nii.gz".
    """

    path: Path
    suffix: str

    @classmethod
    def from_path(cls, path: Path) -> "VolumeFile | None":
        """Return None if no reader is registered for the suffix of `path`. The file is not opened."""
        suffix = match_suffix(path, get_readers_by_suffix())
        return cls(path, suffix) if suffix else None

    @staticmethod
    def get_volume_name(path: Path) -> str | None:
        """Return the name of the volume that a volume file or a data file belongs to, and None for any other file."""
        suffix = find_volume_or_data_suffix(path)
        return path.name[: -len(suffix)] if suffix else None

    @property
    def name(self) -> str:
        """The file name without `suffix`, as valid UTF-8."""
        return escape_file_name(self.path.name[: -len(self.suffix)])

    @property
    def display_name(self) -> str:
        """How an error message names the volume."""
        return self.path.name

    @property
    def is_raster_image(self) -> bool:
        """Whether the file is a 2D image without physical spacing."""
        return self._reader.is_raster_format

    @property
    def files(self) -> tuple[Path, ...]:
        """`path`, followed by its data files if it is a detached header."""
        reader = self._reader
        if self.suffix not in reader.header_suffixes:
            return (self.path,)
        data_suffixes = (*reader.data_suffixes, *map(str.upper, reader.data_suffixes))
        data_paths = (self.path.with_name(self.path.stem + suffix) for suffix in data_suffixes)
        return (self.path, *filter(Path.exists, data_paths))

    def read(self, *, as_labels: bool = False) -> tuple[np.ndarray, Geometry]:
        """Return float32 voxels, (channel_count, i, j, k), and their geometry. See `VolumeReader.read_volume`."""
        with translate_read_errors(self.display_name):
            return self._reader.read_volume(self.path, as_labels=as_labels)

    def read_description(self) -> str:
        """Return the free text in the file's header, or an empty string."""
        with translate_read_errors(self.display_name):
            return self._reader.read_description(self.path)

    def read_decoding_revision(self) -> int:
        """Return the decoder's part of the cache key. See `VolumeReader.read_decoding_revision`."""
        with translate_read_errors(self.display_name):
            return self._reader.read_decoding_revision(self.path)

    @property
    def _reader(self) -> VolumeReader:
        return get_readers_by_suffix()[self.suffix]
