"""A scan format, a label format and an output format each need one registry entry."""

import io
import json
import subprocess
import sys
from dataclasses import dataclass
from threading import Event

import numpy as np
import pytest

from segbridge import InputError, Target
from shared.datasets.discovery import find_dataset
from shared.datasets.reading import read_labels, read_scan
from shared.io.formats.base import VolumeReader
from shared.io.formats.registry import VOLUME_READERS
from shared.io.labels.registry import LABEL_READERS, LabelReader
from shared.io.labels.segments import Segment, SegmentMask
from shared.io.labels.source import LabelSource
from shared.io.scan import Geometry
from shared.io.volume_file import VolumeFile
from shared.io.writers.base import SegmentationWriter
from shared.io.writers.registry import WRITERS
from tests.dicom_files import AFFINE, VOXELS
from tests.helpers import read_single_scan, save_nifti


class NpzReader(VolumeReader):
    suffixes = (".npz",)

    def read_volume(self, path, *, as_labels):
        with np.load(path) as arrays:
            voxels = arrays["voxels"].astype(np.float32)
            return voxels[None], Geometry(voxels.shape, arrays["affine"])

    def read_decoding_revision(self, path):
        return 7


class NpzWriter(SegmentationWriter):
    suffixes = (".npz",)

    def encode_labels(self, labels, image, structures, summary):
        stream = io.BytesIO()
        np.savez(stream, voxels=labels.voxels, affine=labels.geometry.affine)
        return stream.getvalue()


@dataclass(frozen=True, kw_only=True)
class BoundingBoxLabels(LabelSource):
    """A JSON file with the name, start index and shape of one box."""

    @classmethod
    def from_path(cls, path):
        segment = Segment(1, json.loads(path.read_text())["name"])
        return cls(name=path.stem, files=(path,), segments=(segment,))

    def read_masks(self, geometry, numbers):
        box = json.loads(self.files[0].read_text())
        yield SegmentMask(1, np.array(box["start"]), np.ones(box["shape"], bool))

    def read_geometries(self):
        return []


@pytest.fixture(autouse=True)
def registered_formats(monkeypatch):
    monkeypatch.setitem(VOLUME_READERS, "npz", NpzReader())
    monkeypatch.setitem(LABEL_READERS, "box", LabelReader((".box",), BoundingBoxLabels.from_path))
    monkeypatch.setitem(WRITERS, "npz", NpzWriter())


def test_registered_volume_reader_reads_scans_and_label_maps(tmp_path):
    for directory, voxels in (("images", VOXELS), ("labels", VOXELS % 3)):
        (tmp_path / directory).mkdir()
        np.savez(tmp_path / directory / "a.npz", voxels=voxels, affine=AFFINE)
    (case,) = find_dataset(tmp_path).cases
    scan = read_scan(case)
    np.testing.assert_array_equal(scan.voxels[0], VOXELS)
    np.testing.assert_array_equal(read_labels(case.label, reference_geometry=scan.geometry).voxels, VOXELS % 3)
    assert case.read_decoding_revision() == 7
    assert VolumeFile.get_volume_name(tmp_path / "b.NPZ") == "b"


def test_exception_in_a_registered_reader_names_the_file(tmp_path):
    (tmp_path / "a.npz").touch()
    with pytest.raises(InputError, match=r"a\.npz cannot be read"):
        read_single_scan(tmp_path)


def test_registered_label_reader_labels_a_case(tmp_path):
    save_nifti(tmp_path / "images/a.nii", VOXELS, AFFINE)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.box").write_text(json.dumps({"name": "liver", "start": [3, 2, 1], "shape": [4, 5, 2]}))
    dataset = find_dataset(tmp_path)
    (case,) = dataset.cases
    expected = np.zeros(VOXELS.shape)
    expected[3:7, 2:7, 1:3] = 1
    assert dataset.labels.names == {1: "liver"}
    np.testing.assert_array_equal(read_labels(case.label, reference_geometry=read_scan(case).geometry).voxels, expected)


def test_registered_writer_is_an_output_format_of_predict(target, ct_data, tmp_path):
    scan_path = min((ct_data / "imagesTr").iterdir())
    (expected_path,) = target.predict(scan_path, tmp_path / "nifti").files.values()
    (actual_path,) = target.predict(scan_path, tmp_path / "npz", format="npz").files.values()
    assert actual_path.suffix == ".npz"
    np.testing.assert_array_equal(read_single_scan(actual_path).voxels, read_single_scan(expected_path).voxels)

    (tmp_path / "npz/report.html").unlink()
    (tmp_path / "npz/labels.ctbl").write_text("99 other 0 0 0 255\n")
    with pytest.raises(InputError, match="other=99"):
        target.predict(scan_path, tmp_path / "npz", format="npz")
    with pytest.raises(InputError, match=r"no format 'stl'.*npz"):
        target.predict(scan_path, tmp_path / "stl", format="stl")


def test_service_rejects_an_unregistered_format_at_startup(tmp_path):
    site = Target.init(tmp_path / "site", name="south")
    stop = Event()
    stop.set()
    with pytest.raises(InputError, match="no format 'stl'"):
        site.serve("localhost:1", inbox=tmp_path / "inbox", outbox=tmp_path / "outbox", format="stl", stop=stop)


def test_importing_the_registries_imports_no_slow_library():
    script = """
import sys
import shared.io.writers.registry
assert not {"nibabel", "PIL", "pydicom"} & sys.modules.keys()
import shared.io.formats.registry, shared.io.labels.registry
assert not {"SimpleITK", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
