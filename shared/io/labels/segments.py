"""Segments: the metadata of each structure in a label file, and its voxel mask."""

import re
from dataclasses import dataclass

import numpy as np

from shared.errors import InputError
from shared.io.scan import Shape, format_shape

_PLACEHOLDER_NAME = re.compile(r"((segment|segmentation|seg|label|roi)[\s_-]*\d*|unnamed|unknown|none)?", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"label_(\d{1,5})", re.IGNORECASE)
# Default codes that tools give to any segment: tissue, anatomical structure (two codes), organ, body structure,
# morphologically altered structure and physical object.
_GENERIC_SNOMED_CODES = ("85756007", "91723000", "123037004", "113343008", "442083009", "49755003", "260787004")


@dataclass(frozen=True)
class Code:
    """A coded concept, such as ("SCT", "10200004", "Liver"). All fields are empty when the file has none."""

    scheme: str = ""
    value: str = ""
    meaning: str = ""

    @property
    def identifier(self) -> str:
        """A string that is equal for one concept in any file, or empty if the code does not name a structure."""
        value = self.value
        if self.scheme in ("SRT", "SNM3", "99SDM"):  # Retired SNOMED identifiers.
            from pydicom.sr.coding import snomed_mapping  # Slow to import.

            value = snomed_mapping["SRT"].get(value, value)
        elif self.scheme != "SCT":  # A private scheme may use one value for different concepts.
            return f"{self.scheme}:{value}:{self.meaning.casefold()}" if value else ""
        return "" if not value or value in _GENERIC_SNOMED_CODES else f"SCT:{value}"


@dataclass(frozen=True)
class Segment:
    """One structure as a label source describes it.

    Attributes:
        number: Unique within the source. It does not identify the structure in another source.
        label: The name that the file gives, which may be empty or a tool's default.
        code: The type of structure.
        modifier: The modifier of `code`, usually the laterality.
        description: Free text.
    """

    number: int
    label: str
    code: Code = Code()
    modifier: Code = Code()
    description: str = ""

    @property
    def name(self) -> str:
        """The label, or the meaning of a specific code where the label is a placeholder."""
        if is_placeholder_name(self.label) and self.code.identifier and self.code.meaning:
            return self.code.meaning
        return self.label or self.description or f"label_{self.number}"


@dataclass(frozen=True, eq=False)
class SegmentMask:
    """All or part of one segment: a boolean (i, j, k) `mask` whose first voxel has the index `start`."""

    number: int
    start: np.ndarray
    mask: np.ndarray

    @property
    def stop(self) -> np.ndarray:
        """The index after the last voxel."""
        return self.start + self.mask.shape


def crop_mask(number: int, start: np.ndarray, mask: np.ndarray, shape: Shape) -> SegmentMask | None:
    """Crop `mask` to its bounding box, or return None if it is empty.

    Raises:
        InputError: A voxel of the mask lies outside a grid of `shape`.
    """
    bounds = []
    for other_axes in ((1, 2), (0, 2), (0, 1)):
        indices = np.flatnonzero(mask.any(axis=other_axes))
        if not len(indices):
            return None
        bounds.append(slice(indices[0], indices[-1] + 1))
    cropped = SegmentMask(number, start + np.array([bound.start for bound in bounds]), mask[*bounds].copy(order="F"))
    if (cropped.start < 0).any() or (cropped.stop > shape).any():
        raise InputError(
            f"a segment lies outside the image of {format_shape(shape)} voxels: it spans the indices "
            f"{cropped.start.tolist()} to {(cropped.stop - 1).tolist()}. Check that it belongs to this scan."
        )
    return cropped


def is_placeholder_name(name: str) -> bool:
    """Return whether `name` is empty or a tool's default, such as Segment_1."""
    return _PLACEHOLDER_NAME.fullmatch(name) is not None


def parse_numbered_name(name: str) -> int | None:
    """Return VALUE for the default name label_VALUE, and None for any other name."""
    match = _NUMBERED_NAME.fullmatch(name)
    return int(match[1]) if match else None


def normalize_name(name: str) -> str:
    """Return a key that is equal for "Left Kidney", "left_kidney" and "kidney-left". Numbers keep their order."""
    words = re.split(r"[\s_-]+", name.strip().casefold().replace('"', "'"))
    numbers = [word for word in words if word.isdecimal()]
    return "_".join([*sorted(word for word in words if not word.isdecimal()), *numbers])
