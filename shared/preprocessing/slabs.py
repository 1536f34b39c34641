"""Splitting a volume into slabs, so that a large scan is never copied whole."""

import math

from shared.io.scan import Shape

_MAX_SLAB_VOXELS = 1 << 22


def split_into_slabs(shape: Shape, start: int = 0) -> list[slice]:
    """Return consecutive ranges of the first axis, from `start`, that each hold a bounded number of voxels."""
    thickness = max(1, _MAX_SLAB_VOXELS // math.prod(shape[1:]))
    return [slice(offset, min(offset + thickness, shape[0])) for offset in range(start, shape[0], thickness)]
