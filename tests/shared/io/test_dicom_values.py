"""Converting stored DICOM pixel values to modality values."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import openjpeg
import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from shared.datasets.discovery import find_images
from shared.preprocessing.cache import preprocess_cases
from shared.preprocessing.intensity import create_normalizer
from shared.runtime.progress import ignore_progress
from shared.storage.digests import compute_cache_key, compute_file_sha256
from tests.dicom_files import AFFINE, VOXELS, build_classic_series, save_series
from tests.helpers import assert_equal_in_world_coordinates, create_tiny_plan, read_single_scan

DATA_DIRECTORY = Path(__file__).parents[4] / "shared/data"


def normalize_volume(volume):
    return create_normalizer(volume, "percentiles")(volume)


def build_12_bit_series(voxels, photometric_interpretation="MONOCHROME2", **attributes):
    slices = build_classic_series(voxels, **attributes)
    for dataset in slices:
        dataset.set_pixel_data(dataset.pixel_array.astype(np.uint16), photometric_interpretation, 12)
    return slices


def test_monochrome1_is_inverted_within_its_value_range(tmp_path):
    slices = build_12_bit_series(4095 - VOXELS, "MONOCHROME1", RescaleSlope=1, RescaleIntercept=-1024)
    assert_equal_in_world_coordinates(read_single_scan(save_series(tmp_path, slices)), VOXELS - 1024, AFFINE)


@pytest.mark.parametrize("vr", ["US", "OW"])
def test_modality_lut_is_applied_and_clamped(tmp_path, vr):
    table = np.random.default_rng(0).permutation(1500).astype("<u2")
    lut = Dataset()
    lut.add_new("LUTDescriptor", "SS", [len(table), -400, 16])
    lut.add_new("LUTData", vr, table.tolist() if vr == "US" else table.tobytes())
    scan = read_single_scan(save_series(tmp_path, build_classic_series(VOXELS - 500, ModalityLUTSequence=[lut])))
    assert_equal_in_world_coordinates(scan, table[(VOXELS - 100).clip(0, 1499)], AFFINE)


@pytest.mark.parametrize(
    ("vr", "value", "range_limit", "stored"),
    [("SS", 30000, None, 30000), ("US", 63536, None, -2000), ("SS", -10, -50, [-50, -30, -20, -11, -10])],
)
def test_declared_padding_is_excluded(tmp_path, vr, value, range_limit, stored):
    padded = VOXELS.copy()
    padded[:8] = stored
    slices = build_classic_series(padded)
    for dataset in slices:
        dataset.add_new("PixelPaddingValue", vr, value)
        dataset.add_new("PixelPaddingRangeLimit", vr, range_limit)
    normalized = normalize_volume(read_single_scan(save_series(tmp_path, slices)).voxels[0])
    np.testing.assert_array_equal(normalized[8:], normalize_volume(VOXELS[8:].astype(np.float32)))
    assert not normalized[:8].any()


def test_tissue_with_the_padding_value_is_kept(tmp_path):
    voxels = np.where(VOXELS < 1000, -500, 500).astype(np.int16)
    voxels[:4] = 0
    voxels[20, 20] = 0
    slices = build_classic_series(voxels)
    for dataset in slices:
        dataset.add_new("PixelPaddingValue", "SS", 0)
    volume = read_single_scan(save_series(tmp_path, slices)).voxels[0]
    assert np.isnan(volume[:4]).all()
    np.testing.assert_array_equal(volume[4:], voxels[4:])


@pytest.mark.skipif(not shutil.which("dcmcjpeg"), reason="needs DCMTK")
def test_12_bit_jpeg_matches_the_dcmtk_decoder(tmp_path):
    (path,) = save_series(tmp_path / "in", build_12_bit_series(VOXELS[..., :1] * 2)).iterdir()
    subprocess.run(["dcmcjpeg", "+ee", "+un", path, tmp_path / "jpeg.dcm"], check=True)
    subprocess.run(["dcmdjpeg", tmp_path / "jpeg.dcm", path], check=True)
    assert pydicom.dcmread(tmp_path / "jpeg.dcm").BitsStored == 12
    np.testing.assert_allclose(read_single_scan(tmp_path / "jpeg.dcm").voxels, read_single_scan(path).voxels, atol=1)


@pytest.mark.parametrize("syntax", [uid.HTJ2KLossless, uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_less_common_transfer_syntaxes_are_decoded(tmp_path, syntax):
    slices = build_classic_series()
    for dataset in slices:
        if syntax == uid.HTJ2KLossless:  # OpenJPEG decodes HT code blocks but writes only classic ones.
            dataset.PixelData = encapsulate([openjpeg.encode(dataset.pixel_array, bits_stored=16, use_mct=False)])
            dataset["PixelData"].VR = "OB"
        elif syntax == uid.ExplicitVRBigEndian:
            dataset.PixelData = dataset.pixel_array.astype(">i2").tobytes()
        dataset.file_meta.TransferSyntaxUID = syntax
    assert_equal_in_world_coordinates(read_single_scan(save_series(tmp_path, slices)), VOXELS, AFFINE)


@pytest.mark.parametrize(("interpretation", "is_reused"), [("MONOCHROME2", True), ("MONOCHROME1", False)])
def test_cache_entry_of_an_earlier_release_is_reused_only_if_decoding_is_unchanged(tmp_path, interpretation, is_reused):
    (case,) = find_images(save_series(tmp_path / "in", build_12_bit_series(VOXELS, interpretation))).cases
    plan = create_tiny_plan()
    released_digest = compute_cache_key(
        [[compute_file_sha256(path) for path in sorted((tmp_path / "in").iterdir())]], None, None
    )
    released_key = compute_cache_key(1, plan.preprocessing, 1, plan.label_values, released_digest)
    (preprocessed,) = preprocess_cases([case], plan, tmp_path / "cache", ignore_progress)
    assert case.compute_digest() == released_digest
    assert preprocessed.image_file.name.startswith(released_key) == is_reused


@pytest.mark.skipif(not DATA_DIRECTORY.exists(), reason="needs ../shared/data")
def test_reference_monochrome1_series_matches_its_monochrome2_copy():
    directory = DATA_DIRECTORY / "faults/series_in_monochrome1"
    inverted = normalize_volume(read_single_scan(directory / "inverted").voxels[0])
    expected = normalize_volume(read_single_scan(directory / "plain").voxels[0])
    np.testing.assert_allclose(inverted, expected, atol=1e-4)
