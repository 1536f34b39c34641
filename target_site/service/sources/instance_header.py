"""Read the header of an instance that a peer sent."""

import zlib
from io import BytesIO

from pydicom import Dataset, dcmread
from pydicom.filereader import read_dataset, read_preamble
from pydicom.uid import DeflatedExplicitVRLittleEndian

from shared.errors import InputError

_INFLATION_CHUNK_BYTES = 1 << 12


class InstanceTooLargeError(InputError):
    """An instance that exceeds `dicom.max_instance_megabytes`."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"the instance exceeds {max_bytes} bytes. Raise dicom.max_instance_megabytes to accept it.")


def read_instance_header(encoded: bytes, max_bytes: int) -> Dataset:
    """Return the attributes before the pixel data of the Part 10 file `encoded`.

    Raises:
        InstanceTooLargeError: The file is deflated, and inflates to more than `max_bytes`.
        InputError: The header is malformed. The message quotes nothing from it.
    """
    try:
        stream = BytesIO(encoded)
        read_preamble(stream, force=False)
        file_meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
        if file_meta.TransferSyntaxUID == DeflatedExplicitVRLittleEndian:
            _check_inflated_size(stream, max_bytes)
        stream.seek(0)
        return dcmread(stream, stop_before_pixels=True)
    except InputError:
        raise
    except Exception as error:  # pydicom raises many types for malformed data, including OSError.
        raise InputError(f"the instance is not a valid DICOM data set ({type(error).__name__}).") from error


def _check_inflated_size(stream: BytesIO, max_bytes: int) -> None:
    """Inflate in chunks, because pydicom inflates the whole data set in memory with no limit."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    byte_count = 0
    while not decompressor.eof and (chunk := stream.read(_INFLATION_CHUNK_BYTES)):
        byte_count += len(decompressor.decompress(chunk))
        if byte_count > max_bytes:
            raise InstanceTooLargeError(max_bytes)
