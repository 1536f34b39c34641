"""Reading PNG and TIFF."""

import struct

import numpy as np
import pytest
import SimpleITK
from PIL import Image

from segbridge import InputError
from tests.dicom_files import VOXELS
from tests.helpers import create_case, read_single_scan

PIXELS = VOXELS[..., 0].T % 256


@pytest.mark.parametrize(
    ("name", "mode"),
    [*(("a.png", mode) for mode in ("L", "LA", "RGB", "RGBA", "P", "I;16")), ("a.TIF", "F"), ("a.tiff", "I;16")],
)
def test_grayscale_image_gives_equal_voxels_in_every_mode(tmp_path, name, mode):
    Image.fromarray(PIXELS.astype(np.uint8)).convert(mode).save(tmp_path / name)
    np.testing.assert_array_equal(read_single_scan(tmp_path).voxels, PIXELS.T[None, ..., None])


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 2  # Mirrored.
    Image.fromarray(PIXELS[:, ::-1].astype(np.uint8)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_single_scan(tmp_path).voxels[0, ..., 0], PIXELS.T)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
def test_white_is_zero_tiff_is_read_as_displayed(tmp_path, dtype):
    path = tmp_path / "a.tif"
    Image.fromarray((np.iinfo(dtype).max - PIXELS.astype(int)).astype(dtype)).save(path)
    entry_format = ">HHIH" if dtype == ">u2" else "<HHIH"
    black_is_zero, white_is_zero = (struct.pack(entry_format, 262, 3, 1, value) for value in (1, 0))
    path.write_bytes(path.read_bytes().replace(black_is_zero, white_is_zero))
    np.testing.assert_array_equal(read_single_scan(path).voxels[0, ..., 0], PIXELS.T)
    assert create_case(path).read_decoding_revision() == (dtype != "u1")


@pytest.mark.parametrize(("name", "sample_count"), [("a.png", 2), ("a.png", 3), ("a.png", 4), ("a.tif", 3)])
def test_16_bit_color_image_keeps_its_low_byte(tmp_path, name, sample_count):
    samples = np.repeat(VOXELS[..., :1].astype(np.uint16), sample_count, axis=2).transpose(1, 0, 2)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(samples, isVector=True), tmp_path / name)
    np.testing.assert_array_equal(read_single_scan(tmp_path).voxels, VOXELS[None, ..., :1])
    assert create_case(tmp_path / name).read_decoding_revision() == 1


def test_multipage_tiff_is_rejected(tmp_path):
    page = Image.fromarray(PIXELS.astype(np.uint8))
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    with pytest.raises(InputError, match="several pages"):
        read_single_scan(tmp_path)
