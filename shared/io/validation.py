"""Validating a header before its voxels are allocated, and translating read errors into InputError."""

import math
import os
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shared.config.plan import MAX_CHANNELS
from shared.errors import InputError
from shared.io.scan import Geometry, Shape, format_shape

MAX_VOXELS = 1 << 30
_MISSING_DICOM_ATTRIBUTE = re.compile(r"Dataset' object has no attribute '(\w+)'|Missing required element: (.*')")


def check_volume_size(shape: Shape, channel_count: int = 1) -> None:
    """Raise InputError if a header declares an empty volume, or exceeds MAX_VOXELS or MAX_CHANNELS."""
    declared_size = f"its header declares {format_shape(shape)} voxels in {channel_count} channel(s)"
    if min(*shape, channel_count) < 1:
        raise InputError(f"{declared_size}; expected at least 1 along every axis. Export it again.")
    if math.prod(shape) * channel_count > MAX_VOXELS:
        raise InputError(
            f"{declared_size}; the limit is {MAX_VOXELS:,}. Crop the scan, or export it again if the header is damaged."
        )
    if channel_count > MAX_CHANNELS:
        raise InputError(f"it holds {channel_count} volumes; the limit is {MAX_CHANNELS}. Export the ones to segment.")


def create_validated_geometry(shape: Shape, affine: np.ndarray) -> Geometry:
    """Return the geometry, or raise InputError if `affine` is not finite and invertible."""
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(
            f"its spacing or orientation is not a valid geometry: got the affine {affine[:3].round(3).tolist()}, "
            "expected a finite, invertible matrix. Export it again."
        )
    return Geometry(shape, affine)


@contextmanager
def translate_read_errors(title: str) -> Iterator[None]:
    """Convert any error from reading the input called `title` into an InputError that names it and the cause."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError as error:
        raise InputError(f"{title}: {error}") from None
    except MemoryError:
        raise InputError(f"{title} does not fit in this machine's memory. Crop it.") from None
    except Exception as error:
        raise InputError(f"{title} cannot be read: {_describe_read_error(error)}") from error


def _describe_read_error(error: Exception) -> str:
    detail = " ".join(str(error).split())[-200:] or type(error).__name__
    if isinstance(error, PermissionError):
        return f"permission denied for {error.filename}. Give this user read access to it."
    if isinstance(error, FileNotFoundError) and error.filename:
        path = Path(os.fsdecode(error.filename))
        if path.is_symlink():
            return f"{path} is a link to {path.readlink()}, which does not exist. Restore its target, or remove it."
        return f"{path} does not exist. Restore it."
    if isinstance(error, OSError) and error.errno:
        return f"the operating system reports {detail}. Check the path and its file system."
    # Parsers report invalid data as an OSError without an errno, and Pillow also as a SyntaxError.
    if isinstance(error, OSError | EOFError | SyntaxError | struct.error | zlib.error):
        return f"it is truncated or damaged ({detail}). Copy or export it again."
    if missing := _MISSING_DICOM_ATTRIBUTE.search(detail):
        return f"it lacks the attribute {missing[1] or missing[2]}. Export it with that attribute."
    return f"its contents are invalid or not supported ({detail}). If other programs open it, convert it to NIfTI."
