"""The frames of a DICOM file, classic or enhanced, and the position of each."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.errors import BytesLengthException
from pydicom.multival import MultiValue
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ImplicitVRLittleEndian, MediaStorageDirectoryStorage

from shared.errors import InputError
from shared.io.validation import check_volume_size


@dataclass(frozen=True, eq=False)
class Frame:
    """The image plane of one frame, in LPS+ mm.

    Attributes:
        origin: The center of the first pixel.
        pixel_steps: (2, 3) vectors from one column to the next, and from one row to the next.
        shape: (column_count, row_count).
        thickness: SpacingBetweenSlices, or else SliceThickness, or else 1.
        segment_number: The ReferencedSegmentNumber of a SEG frame.
        slice_number: InstanceNumber, or the frame's number in the stack of an enhanced file.
    """

    origin: np.ndarray
    pixel_steps: np.ndarray
    shape: tuple[int, int]
    thickness: float
    segment_number: int | None
    slice_number: int | None = None

    @property
    def normal(self) -> np.ndarray:
        """The unit vector perpendicular to the frame."""
        normal = np.cross(*self.pixel_steps)
        return normal / np.linalg.norm(normal)


def open_dicom(path: Path, *, with_pixels: bool) -> Dataset:
    """Read a DICOM file, with its pixel data if `with_pixels` is set.

    Raises:
        EOFError: The file ends inside its header.
    """
    with path.open("rb") as stream:
        try:
            dataset = pydicom.dcmread(stream, stop_before_pixels=not with_pixels, force=True)
        except BytesLengthException as error:
            raise EOFError("a header element is incomplete") from error
        is_at_end = not stream.read(1)
    if "TransferSyntaxUID" not in dataset.file_meta:  # The standard's default, for files saved without a preamble.
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    if with_pixels:
        has_pixel_data = any(keyword in dataset for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData"))
    else:  # pydicom reads a deflated file to its end in any case.
        has_pixel_data = not is_at_end or dataset.file_meta.TransferSyntaxUID == DeflatedExplicitVRLittleEndian
    sop_class = UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or "")
    has_series = "SeriesInstanceUID" in dataset or sop_class == MediaStorageDirectoryStorage
    if not has_pixel_data and (not has_series or "Image Storage" in sop_class.name):
        raise EOFError("it ends before its pixel data")
    return dataset


def get_values(value: Any) -> list[Any]:
    """Return an attribute's values as a list. pydicom gives a list only if there are several."""
    if isinstance(value, MultiValue | list):
        return list(value)
    return [] if value is None or value == "" else [value]


def has_position(header: Dataset) -> bool:
    """Return whether the first frame has an ImagePositionPatient."""
    return get_frame_attribute(header, 0, "PlanePositionSequence", "ImagePositionPatient") is not None


def parse_frames(header: Dataset) -> list[Frame]:
    """Return the image plane of each frame, in stored order.

    Raises:
        InputError: The frames are too large, or one lacks its position, orientation or pixel spacing.
    """
    frame_count = int(header.get("NumberOfFrames") or 1)
    shape = (int(header.Columns), int(header.Rows))
    check_volume_size((*shape, 1 if header.get("Modality") == "SEG" else frame_count))
    position_count = len(header.get("PerFrameFunctionalGroupsSequence") or [None])
    if frame_count != position_count:
        raise InputError(
            f"it has {frame_count} frame(s) and {position_count} position(s); expected a position for each frame. "
            "Export it as a series of slices."
        )
    return [_parse_frame(header, index, shape) for index in range(frame_count)]


def _parse_frame(header: Dataset, index: int, shape: tuple[int, int]) -> Frame:
    get_attribute = partial(get_frame_attribute, header, index)

    def get_required_array(group: str, keyword: str) -> np.ndarray:
        value = get_attribute(group, keyword)
        if value is None:
            raise InputError(f"it lacks the attribute {keyword}. Export the original series.")
        return np.array(value, float)

    origin = get_required_array("PlanePositionSequence", "ImagePositionPatient")
    directions = get_required_array("PlaneOrientationSequence", "ImageOrientationPatient")
    pixel_spacing = get_required_array("PixelMeasuresSequence", "PixelSpacing")
    slice_spacing = get_attribute("PixelMeasuresSequence", "SpacingBetweenSlices")
    thickness = slice_spacing or get_attribute("PixelMeasuresSequence", "SliceThickness")
    return Frame(
        origin=origin,
        # PixelSpacing gives the distance between rows first.
        pixel_steps=directions.reshape(2, 3) * pixel_spacing[::-1, None],
        shape=shape,
        thickness=abs(float(thickness or 1)),
        segment_number=get_attribute("SegmentIdentificationSequence", "ReferencedSegmentNumber"),
        slice_number=_get_slice_number(header, index),
    )


def _get_slice_number(header: Dataset, index: int) -> int | None:
    if len(header.get("PerFrameFunctionalGroupsSequence") or ()) > 1:
        return int(get_frame_attribute(header, index, "FrameContentSequence", "InStackPositionNumber") or index + 1)
    try:
        return int(header.InstanceNumber)
    except (AttributeError, TypeError, ValueError):  # The attribute is absent, empty or not a number.
        return None


def get_frame_attribute(header: Dataset, index: int, group: str, keyword: str) -> Any:
    """Return `keyword` from the frame's functional `group`, else from the shared one, else from the top level."""
    locations = (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0))
    for sequence_keyword, item_index in locations:
        sequence = header.get(sequence_keyword)
        group_items = sequence[item_index].get(group) if sequence else None
        if group_items and keyword in group_items[0]:
            return group_items[0].get(keyword)
    return header.get(keyword)
