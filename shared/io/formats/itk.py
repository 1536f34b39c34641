"""NRRD and MetaImage, through SimpleITK."""

import glob
import math
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shared.errors import InputError
from shared.io.file_names import escape_file_name
from shared.io.formats.base import VolumeReader
from shared.io.scan import LPS_TO_RAS, Geometry
from shared.io.validation import check_volume_size, create_validated_geometry

if TYPE_CHECKING:
    import SimpleITK

_HEADER_BYTES = 1 << 16
# ITK assumes an orientation where a header states none. These are the lines that state one.
_NRRD_SPACE = re.compile(rb"^space: *(left|right|[LR][AP][SI])", re.MULTILINE | re.IGNORECASE)
_NRRD_DIRECTIONS = re.compile(rb"^space directions:", re.MULTILINE)
_META_DIRECTIONS = re.compile(rb"^(TransformMatrix|Orientation|Rotation) *=", re.MULTILINE)
_META_COMPRESSED = re.compile(rb"^CompressedData *= *T.*?^ElementDataFile *= *([^\r\n]*)\r?\n", re.M | re.S | re.I)


class ItkReader(VolumeReader):
    """Reads NRRD and MetaImage files that state their orientation."""

    suffixes = (".seg.nrrd", ".seg.nhdr", ".nrrd", ".nhdr", ".mha", ".mhd")
    header_suffixes = (".seg.nhdr", ".nhdr", ".mhd")

    def read_volume(self, path: Path, *, as_labels: bool) -> tuple[np.ndarray, Geometry]:
        """Return vector components and a fourth axis as channels."""
        with open_channels(path, is_scan=True) as (channels, geometry):
            return channels.astype(np.float32), geometry


@contextmanager
def open_channels(path: Path, *, is_scan: bool = False) -> Iterator[tuple[np.ndarray, Geometry]]:
    """Yield (channels, i, j, k) in the stored type, and the geometry. The array is valid only inside the block.

    Only a scan has a limit on its channel count. A segmentation may have a layer for each structure.
    """
    import SimpleITK  # Slow to import.

    with path.open("rb") as stream:
        header = stream.read(_HEADER_BYTES)
    with _link_with_utf8_path(path) as readable_path:
        reader = SimpleITK.ImageFileReader()
        reader.SetFileName(str(readable_path))
        reader.SetImageIO("NrrdImageIO" if header.startswith(b"NRRD") else "MetaImageIO")
        reader.ReadImageInformation()
        geometry = _parse_geometry(reader, header)
        channel_count = math.prod(reader.GetSize()[3:]) * reader.GetNumberOfComponents()
        if is_scan:
            check_volume_size(geometry.shape, channel_count)
        else:
            check_volume_size((*geometry.shape, channel_count))
        if compressed := _META_COMPRESSED.search(header):
            data_file_name = os.fsdecode(compressed[1]).strip()
            if data_file_name.upper() == "LOCAL":
                _check_compressed_data(path, compressed.end())
            else:
                _check_compressed_data(path.parent / data_file_name, 0)
        image = reader.Execute()
    reversed_shape = geometry.shape[::-1]
    stored = SimpleITK.GetArrayViewFromImage(image).reshape(-1, *reversed_shape, reader.GetNumberOfComponents())
    if stored.dtype.kind not in "uif":
        raise InputError(f"its voxels are {stored.dtype}; expected real numbers. Export it as a grayscale volume.")
    # (time, k, j, i, components) -> (channels, i, j, k)
    yield np.moveaxis(stored, -1, 0).reshape(-1, *reversed_shape).transpose(0, 3, 2, 1), geometry


def _parse_geometry(reader: "SimpleITK.ImageFileReader", header: bytes) -> Geometry:
    has_nrrd_orientation = _NRRD_SPACE.search(header) and _NRRD_DIRECTIONS.search(header)
    if not (has_nrrd_orientation or _META_DIRECTIONS.search(header)):
        raise InputError("its header has no orientation, so left and right are unknown. Convert it again from DICOM.")
    size = reader.GetSize()
    if len(size) < 3:
        raise InputError(f"it is {len(size)}D; expected at least 3 axes. Export it as a volume, a PNG or a TIFF.")
    affine = np.eye(4)
    affine[:3, :3] = (np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing())[:3, :3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    return create_validated_geometry(size[:3], LPS_TO_RAS @ affine)


@contextmanager
def _link_with_utf8_path(path: Path) -> Iterator[Path]:
    """Yield a path to the same file that SimpleITK accepts. It takes only UTF-8."""
    if escape_file_name(str(path)) == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        # A detached header refers to its data file by name.
        for sibling in path.absolute().parent.glob(f"{glob.escape(path.stem)}.*"):
            Path(directory, sibling.name).symlink_to(sibling)
        link = Path(directory, f"utf8-link{path.suffix}")
        link.symlink_to(path.absolute())
        yield link


def _check_compressed_data(path: Path, offset: int) -> None:
    """Verify the checksum of a compressed MetaImage. ITK returns partial data if decompression fails."""
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With a zlib or a gzip header.
    with path.open("rb") as stream:
        stream.seek(offset)
        while not decompressor.eof:
            if not (data := stream.read(_HEADER_BYTES)):
                raise EOFError("its compressed data ends before the checksum")
            decompressor.decompress(data)
