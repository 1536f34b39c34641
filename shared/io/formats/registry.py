"""The volume file formats. To add one, implement `VolumeReader` in a new module and list it here.

DICOM has no entry, because its files are identified by content and grouped into series.
"""

from pathlib import Path

from shared.io.file_names import match_suffix
from shared.io.formats.base import VolumeReader
from shared.io.formats.itk import ItkReader
from shared.io.formats.nifti import NiftiReader
from shared.io.formats.raster import RasterReader

VOLUME_READERS: dict[str, VolumeReader] = {
    "nifti": NiftiReader(),
    "itk": ItkReader(),
    "raster": RasterReader(),
}


def get_readers_by_suffix() -> dict[str, VolumeReader]:
    """Return the reader of each registered suffix."""
    return {suffix: reader for reader in VOLUME_READERS.values() for suffix in reader.suffixes}


def find_volume_or_data_suffix(path: Path) -> str | None:
    """Return the suffix that makes `path` a volume file or a detached header's data file, or None."""
    data_suffixes = [suffix for reader in VOLUME_READERS.values() for suffix in reader.data_suffixes]
    return match_suffix(path, [*get_readers_by_suffix(), *data_suffixes])
