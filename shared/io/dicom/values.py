"""Decoding a DICOM file's pixel data, and converting its stored values to modality values."""

from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut, get_decoder, pixel_array
from pydicom.uid import JPEGExtended12Bit
from scipy import ndimage

from shared.errors import InputError
from shared.io.dicom.frames import get_frame_attribute

_TRANSFORM_GROUP = "PixelValueTransformationSequence"


def decode_frames(dataset: Dataset, path: Path) -> np.ndarray:
    """Return the stored values of the monochrome `dataset` read from `path`, as (frame_count, columns, rows)."""
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        is_supported = get_decoder(syntax).is_available
    except NotImplementedError:
        is_supported = False
    if not is_supported:
        raise InputError(
            f"its transfer syntax, {syntax.name}, is not supported. "
            "Export it uncompressed, or as JPEG, JPEG-LS, JPEG 2000 or RLE."
        )
    try:
        is_12_bit_jpeg = syntax == JPEGExtended12Bit and dataset.BitsStored > 8
        pixels = _decode_with_gdcm(dataset, path) if is_12_bit_jpeg else pixel_array(dataset)
    except (ValueError, RuntimeError) as error:
        raise OSError(f"its {syntax.name} pixel data does not decode: {error}") from error
    return pixels.reshape(-1, dataset.Rows, dataset.Columns).transpose(0, 2, 1)


def compute_modality_values(stored: np.ndarray, dataset: Dataset, frame_index: int) -> np.ndarray:
    """Apply the modality LUT or the rescale of one frame to its stored values."""
    if sequence := get_frame_attribute(dataset, frame_index, _TRANSFORM_GROUP, "ModalityLUTSequence"):
        lut_dataset = Dataset()
        lut_dataset.file_meta = dataset.file_meta
        lut_dataset.ModalityLUTSequence = sequence
        # pydicom subtracts the first mapped value in the array's own type, which can overflow 16 bits.
        return apply_modality_lut(stored.astype(np.int64), lut_dataset).astype(np.float32)
    slope = get_frame_attribute(dataset, frame_index, _TRANSFORM_GROUP, "RescaleSlope")
    intercept = get_frame_attribute(dataset, frame_index, _TRANSFORM_GROUP, "RescaleIntercept")
    return (stored * float(1 if slope is None else slope) + float(intercept or 0)).astype(np.float32)


def compute_inversion_offset(dataset: Dataset) -> float:
    """Return the sum of the minimum and maximum possible modality values. Inverting about it preserves their range."""
    if "BitsStored" not in dataset:  # Floating-point pixel data.
        return 0.0
    value_count = 1 << dataset.BitsStored
    min_value = -(value_count // 2) if dataset.PixelRepresentation else 0
    return float(compute_modality_values(np.array([min_value, min_value + value_count - 1]), dataset, 0).sum())


def find_padding_pixels(stored: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    """Return the mask of one frame's padding, or None if `dataset` declares no padding value."""
    prefix = "Float" if stored.dtype.kind == "f" else ""
    value = dataset.get(f"{prefix}PixelPaddingValue")
    if not isinstance(value, int | float):
        return None
    range_limit = dataset.get(f"{prefix}PixelPaddingRangeLimit")
    limits = np.array([value, range_limit if isinstance(range_limit, int | float) else value])
    if not prefix:  # Some writers interchange US and SS, so the 16 bits are interpreted as the pixels are.
        limits = limits.astype(np.int16 if dataset.PixelRepresentation else np.uint16)
    is_below = stored < limits.min()
    is_above = stored > limits.max()
    is_padding = ~(is_below | is_above)
    if is_below.any() and is_above.any():
        # Tissue can have this value too, such as 0 HU. Only regions that reach the frame's edge are padding.
        regions, _ = ndimage.label(is_padding)
        is_padding &= np.isin(regions, np.r_[regions[0], regions[-1], regions[:, 0], regions[:, -1]])
    return is_padding


def _decode_with_gdcm(dataset: Dataset, path: Path) -> np.ndarray:
    """Decode 12-bit JPEG, which GDCM supports but pydicom's GDCM plugin rejects."""
    import gdcm  # type: ignore[import-untyped]

    reader = gdcm.ImageReader()
    reader.SetFileName(str(path))
    if not reader.Read() or (buffer := reader.GetImage().GetBuffer()) is None:
        raise ValueError("the JPEG stream is invalid")
    pixels = np.frombuffer(buffer.encode("utf-8", "surrogateescape"), "i2" if dataset.PixelRepresentation else "u2")
    unused_bit_count = 16 - dataset.BitsStored
    return (pixels << unused_bit_count) >> unused_bit_count  # Extends the sign.
