"""2D PNG and TIFF, such as X-rays."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, IMAGEDESCRIPTION, PHOTOMETRIC_INTERPRETATION, TiffImageFile

from shared.errors import InputError
from shared.io.formats.base import VolumeReader
from shared.io.scan import Geometry
from shared.io.validation import check_volume_size

# A raster image has no reliable pixel spacing. With one nominal length for the longer side, two hospitals'
# images of one body part have the same scale for a model, regardless of their resolution.
_NOMINAL_LENGTH_MM = 400.0
_FORMATS = ("PNG", "TIFF")


class RasterReader(VolumeReader):
    """Reads single-page PNG and TIFF files."""

    suffixes = (".png", ".tif", ".tiff")
    is_raster_format = True

    def read_volume(self, path: Path, *, as_labels: bool) -> tuple[np.ndarray, Geometry]:
        """Return (channel_count, column_count, row_count, 1) as displayed, and a nominal geometry.

        A palette's indices are a label map's values, and its colors are a scan's.
        """
        with Image.open(path, formats=_FORMATS) as image:
            image.verify()  # Decoding alone skips a PNG's checksums.
        with Image.open(path, formats=_FORMATS) as image:
            check_volume_size((*image.size, 1))
            if (page_count := getattr(image, "n_frames", 1)) > 1:
                raise InputError(
                    f"it has several pages ({page_count}), and no slice spacing; expected 1 page. "
                    "Convert the volume to NIfTI."
                )
            if _is_16_bit_color(image):
                pixels = _read_16_bit_color(image, path)
            else:
                oriented = ImageOps.exif_transpose(image)
                if len(oriented.getbands()) > 1 or (oriented.mode == "P" and not as_labels):
                    oriented = oriented.convert("RGB")
                pixels = np.asarray(oriented, np.float32)
            if _needs_inversion(image) and not as_labels:
                pixels = (0 if image.mode == "F" else np.iinfo(np.uint16).max) - pixels
        channels = np.atleast_3d(pixels).T[..., None]
        if (channels == channels[0]).all():  # A grayscale image that was saved as RGB.
            channels = channels[:1]
        return channels, build_nominal_geometry(*channels.shape[1:3])

    def read_description(self, path: Path) -> str:
        """Return a TIFF's ImageDescription, or a PNG's Description."""
        with Image.open(path, formats=_FORMATS) as image:
            if isinstance(image, TiffImageFile):
                return str(image.tag_v2.get(IMAGEDESCRIPTION, ""))
            return str(image.info.get("Description", ""))

    def read_decoding_revision(self, path: Path) -> int:
        """Return 1 for an image whose values Pillow alone decodes incorrectly, and 0 otherwise."""
        with Image.open(path, formats=_FORMATS) as image:
            return int(_is_16_bit_color(image) or _needs_inversion(image))


def build_nominal_geometry(column_count: int, row_count: int) -> Geometry:
    """Return the geometry of a 2D image that has no reliable scale."""
    spacing = _NOMINAL_LENGTH_MM / max(column_count, row_count)
    affine = np.diag([-spacing, -spacing, _NOMINAL_LENGTH_MM, 1])
    return Geometry((column_count, row_count, 1), affine, has_physical_spacing=False)


def _needs_inversion(image: Image.Image) -> bool:
    """Return whether `image` is a WhiteIsZero TIFF of more than 8 bits, which Pillow does not invert."""
    is_white_zero = isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0
    return is_white_zero and image.mode not in ("1", "L")


def _is_16_bit_color(image: ImageFile) -> bool:
    """Return whether Pillow would keep only the high byte of each sample. `image` must not be loaded yet."""
    if len(image.getbands()) == 1:
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2[BITSPERSAMPLE]
    return ";16" in str(image.tile[0].args)


def _read_16_bit_color(image: ImageFile, path: Path) -> np.ndarray:
    """Return (rows, columns, channels) without alpha."""
    if image.tile[0].args == "LA;16B":  # ITK rejects gray with alpha. Its four bytes decode unchanged as RGBA.
        image.tile = [image.tile[0]._replace(args="RGBA")]
        return np.asarray(ImageOps.exif_transpose(image)).view(">u2")[..., :1].astype(np.float32)
    import SimpleITK  # Slow to import.

    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.format == "TIFF" and orientation != 1:
        raise InputError(f"it is a 16-bit color TIFF with Orientation {orientation}; only 1 is read. Save it as a PNG.")
    samples = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path), imageIO=f"{image.format}ImageIO"))
    channels = []
    for index in range(3):
        channel = Image.fromarray(samples[..., index].astype(np.float32))
        channel.getexif()[ExifTags.Base.Orientation] = orientation
        channels.append(np.asarray(ImageOps.exif_transpose(channel)))
    return np.stack(channels, axis=-1)


def encode_image(values: np.ndarray, suffix: str, description: str) -> bytes:
    """Return the contents of a PNG or TIFF of label `values`, (i, j, 1)."""
    stream = io.BytesIO()
    image = Image.fromarray(np.ascontiguousarray(values[..., 0].T))
    if suffix == ".png":
        png_info = PngImagePlugin.PngInfo()
        png_info.add_text("Description", description)
        image.save(stream, "PNG", pnginfo=png_info)
    else:
        image.save(stream, "TIFF", compression="tiff_adobe_deflate", description=description)
    return stream.getvalue()
