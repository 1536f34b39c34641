"""Recognizing the label map files that segbridge wrote, and that nobody has edited since."""

import re
import zlib

import numpy as np

from shared.io.labels.label_map_file import LabelMapFile
from shared.io.labels.source import LabelSource
from shared.io.volume_file import VolumeFile

_DESCRIPTION_PATTERN = re.compile(r"segbridge model \d+(?:, crc32 ([0-9a-f]{8}))?")


def describe_label_map(model_description: str, voxels: np.ndarray) -> str:
    """Return the header text of a result. An editor can preserve the text, so it includes a checksum of `voxels`."""
    return f"{model_description}, crc32 {_compute_checksum(voxels)}"


def is_unedited_label_map(source: LabelSource) -> bool:
    """Return whether the header of `source` names a segbridge model, and the voxels are those that the model gave.

    A file of an earlier version has no checksum, and counts as unedited.
    """
    if not (isinstance(source, LabelMapFile) and isinstance(source.volume, VolumeFile)):
        return False
    if not (match := _DESCRIPTION_PATTERN.fullmatch(source.volume.read_description())):
        return False
    return match[1] is None or match[1] == _compute_checksum(source.volume.read(as_labels=True)[0][0])


def _compute_checksum(voxels: np.ndarray) -> str:
    """The result depends on the (i, j, k) values, and not on their dtype or memory order."""
    checksum = 0
    for plane in voxels.T:
        checksum = zlib.crc32(plane.astype("<u2").tobytes(), checksum)
    return f"{checksum:08x}"
