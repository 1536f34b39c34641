"""Content-addressed mask files. A mask is written once, and so is never overwritten."""

import gzip
import hashlib
import io
import zlib
from pathlib import Path

import numpy as np

from shared.errors import SiteError
from shared.storage.atomic import write_atomically


def compute_mask_digest(voxels: np.ndarray) -> str:
    """Return a digest of non-negative integer `voxels` that is independent of their dtype and memory order."""
    return hashlib.sha256(_encode_mask(voxels)).hexdigest()


def save_mask(directory: Path, voxels: np.ndarray) -> str:
    """Store `voxels`, and return their `compute_mask_digest`."""
    encoded = _encode_mask(voxels)
    digest = hashlib.sha256(encoded).hexdigest()
    if not (path := _get_mask_path(directory, digest)).exists():
        write_atomically(path, gzip.compress(encoded, compresslevel=1, mtime=0), private=True)
    return digest


def load_mask(directory: Path, digest: str) -> np.ndarray:
    """Return the (i, j, k) voxels that `save_mask` stored. Raises SiteError if the file is missing or damaged."""
    path = _get_mask_path(directory, digest)
    try:
        return np.load(io.BytesIO(gzip.decompress(path.read_bytes())))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SiteError(f"The mask {path} cannot be read: {error}. Restore it from a backup.") from error


def _encode_mask(voxels: np.ndarray) -> memoryview:
    stream = io.BytesIO()
    np.save(stream, np.asfortranarray(voxels, np.min_scalar_type(int(voxels.max()))))
    return stream.getbuffer()


def _get_mask_path(directory: Path, digest: str) -> Path:
    return directory / f"{digest}.npy.gz"
