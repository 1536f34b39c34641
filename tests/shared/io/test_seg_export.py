"""A SEG is valid for dciodvfy, and has the same voxels and names for dcmqi, highdicom and segbridge."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from shared.config.structure import Structure
from shared.datasets.discovery import find_dataset, find_images
from shared.datasets.reading import read_labels, read_scan
from shared.io.dicom import seg_writing
from shared.io.formats import nifti
from shared.io.result_summary import ResultSummary
from tests.dicom_files import (
    AFFINE,
    VOXELS,
    build_classic_series,
    build_enhanced_series,
    build_irregular_series,
    save_series,
)
from tests.helpers import ORIENTATIONS

pytestmark = pytest.mark.filterwarnings("ignore:.*(VR|value length)")

DATA_DIRECTORY = Path(__file__).parents[4] / "shared/data"
DCMQI = shutil.which("segimage2itkimage") or shutil.which("segimage2itkimage", path=Path(sys.executable).parent)
STRUCTURES = (Structure("liver", 205), Structure("rein gauche é", 2), Structure("spleen", 850))
NAMES = {structure.value: structure.name for structure in STRUCTURES}
SUMMARY = ResultSummary(model_number=1, colors=dict.fromkeys(NAMES.values(), "#E69F00"))
needs_tools = pytest.mark.skipif(not (DCMQI and shutil.which("dciodvfy")), reason="needs dcmqi and dicom3tools")


def export_seg(series_path, seg_path, values=(205, 2, 850)):
    """Write a SEG of random labels for the first case, and return the labels and their geometry."""
    (series,) = find_images(series_path).cases[0].images
    assert series.find_export_error() is None
    geometry = series.read()[1]
    labels = np.random.default_rng(0).choice([0, *values], geometry.shape).astype(np.uint16)
    seg_path.write_bytes(seg_writing.encode_seg(labels, series, STRUCTURES, SUMMARY))
    return labels, geometry


def assert_passes_dciodvfy(path):
    result = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace")
    assert "Segmentation" in result.stderr
    assert [line for line in result.stderr.splitlines() if "Error" in line] == []


def assert_dcmqi_output_equal(path, labels, geometry):
    """Convert as Slicer does, which assigns the names in order to the non-empty labels of the merged image."""
    arguments = ["--inputDICOM", path, "--outputDirectory", path.parent, "--mergeSegments", "-p", "dcmqi"]
    subprocess.run([DCMQI, *arguments], check=True, capture_output=True)
    (segments,) = json.loads((path.parent / "dcmqi-meta.json").read_bytes())["segmentAttributes"]
    image = SimpleITK.ReadImage(path.parent / "dcmqi-1.nrrd")
    numbers = SimpleITK.GetArrayFromImage(image).T
    to_lps = from_matvec(np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin())
    np.testing.assert_allclose(np.diag([-1, -1, 1, 1]) @ to_lps, geometry.affine, atol=2e-3)
    values_by_name = {name: value for value, name in NAMES.items()}
    converted = np.zeros_like(labels)
    for number, segment in zip(np.unique(numbers[numbers > 0]), segments, strict=False):
        converted[numbers == number] = values_by_name[segment["SegmentLabel"]]
    np.testing.assert_array_equal(converted, labels)


def build_series_with_rounded_orientations():
    slices = build_classic_series()
    slices[2].ImageOrientationPatient = [round(value + 1e-6, 6) for value in slices[2].ImageOrientationPatient]
    return slices


def build_series_with_uid_per_slice():
    slices = build_classic_series()
    for dataset in slices:
        dataset.SeriesInstanceUID = pydicom.uid.generate_uid()
    return slices


def build_enhanced_echoes():
    return build_enhanced_series(
        build_classic_series(EffectiveEchoTime=9.0) + build_classic_series(EffectiveEchoTime=3.0)
    )


SERIES_BUILDERS = {
    "unaligned frames": lambda: build_classic_series(VOXELS[:7, :5]),
    "one slice": lambda: build_classic_series(VOXELS[..., :1]),
    "no thickness": lambda: build_classic_series(SliceThickness=None),
    "wrong spacing": lambda: build_classic_series(SpacingBetweenSlices=-9, SliceThickness=7),
    "rounded orientations": build_series_with_rounded_orientations,
    "UID per slice": build_series_with_uid_per_slice,
    "enhanced echoes": build_enhanced_echoes,
    "file per frame": lambda: [build_enhanced_series([dataset])[0] for dataset in build_classic_series()],
}


@needs_tools
@pytest.mark.parametrize("name", SERIES_BUILDERS)
def test_seg_is_valid_and_dcmqi_reads_it(tmp_path, name):
    labels, geometry = export_seg(save_series(tmp_path / "in", SERIES_BUILDERS[name]()), tmp_path / "seg.dcm")
    assert_passes_dciodvfy(tmp_path / "seg.dcm")
    assert_dcmqi_output_equal(tmp_path / "seg.dcm", labels, geometry)


@needs_tools
@pytest.mark.parametrize("values", [(2, 850), (205, 850), ()])
def test_segment_names_match_when_structures_are_absent(tmp_path, values):
    labels, geometry = export_seg(save_series(tmp_path / "in", build_classic_series()), tmp_path / "seg.dcm", values)
    assert_passes_dciodvfy(tmp_path / "seg.dcm")
    assert_dcmqi_output_equal(tmp_path / "seg.dcm", labels, geometry)


@needs_tools
def test_invalid_demographics_are_not_copied(tmp_path):
    invalid_attributes = {
        "PatientBirthDate": "00000000",
        "StudyDate": "20200231",
        "StudyTime": "12:00:00",
        "PatientSex": "U",
        "PatientAge": "45",
        "StudyID": "x" * 17,
        "AccessionNumber": ["1", "2"],
        "ReferringPhysicianName": "a^b^c^d^e^f",
        "StudyDescription": "two\nlines",
    }
    valid_attributes = {"PatientName": "Müller^Test", "PatientID": "12345", "PatientWeight": 70.5}
    export_seg(
        save_series(
            tmp_path / "in",
            build_classic_series(SpecificCharacterSet="ISO_IR 100", **invalid_attributes, **valid_attributes),
        ),
        tmp_path / "seg",
    )
    assert_passes_dciodvfy(tmp_path / "seg")
    seg = pydicom.dcmread(tmp_path / "seg")
    assert [keyword for keyword in invalid_attributes if seg.get(keyword)] == []
    assert {keyword: seg.get(keyword) for keyword in valid_attributes} == valid_attributes


@needs_tools
@pytest.mark.parametrize(
    ("positions", "tilt_degrees"), [(np.arange(-16, 17, 2.0), 20), (np.r_[np.arange(-16, 0), 0:17:2], -12)]
)
def test_seg_of_a_resampled_series_lies_on_its_slices_and_preserves_volume(tmp_path, positions, tilt_degrees):
    slices, points = build_irregular_series(lambda points: points[..., 0], positions, tilt_degrees)
    (series,) = find_images(save_series(tmp_path / "in", slices)).cases[0].images
    geometry = series.read()[1]
    grid_points = apply_affine(geometry.affine, np.moveaxis(np.indices(geometry.shape), 0, -1))
    labels = 2 * (np.linalg.norm(grid_points, axis=-1) < 12)
    (tmp_path / "seg.dcm").write_bytes(seg_writing.encode_seg(labels, series, STRUCTURES, SUMMARY))
    assert_passes_dciodvfy(tmp_path / "seg.dcm")

    seg = pydicom.dcmread(tmp_path / "seg.dcm")
    uids = [dataset.SOPInstanceUID for dataset in slices]
    volume = 0
    for groups, mask in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        index = uids.index(groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID)
        assert groups.PlanePositionSequence[0].ImagePositionPatient == slices[index].ImagePositionPatient
        radii = np.linalg.norm(points[:, :, index], axis=-1).T
        assert mask[radii < 11].all()
        assert not mask[radii > 13].any()
        measures = groups.get("PixelMeasuresSequence") or seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
        volume += mask.sum() * measures[0].SliceThickness
    assert volume == pytest.approx(4 / 3 * np.pi * 12**3, rel=0.025)


@needs_tools
def test_dcmqi_positions_each_frame_of_an_unevenly_spaced_series(tmp_path):
    slices, _ = build_irregular_series(lambda points: points[..., 0], [0, 5, 10, 20], shape=(8, 6))
    labels, geometry = export_seg(save_series(tmp_path / "in", slices), tmp_path / "seg.dcm")
    labels[..., 3] = 0  # No slice was acquired at 15 mm, and dcmqi does not interpolate.
    assert_dcmqi_output_equal(tmp_path / "seg.dcm", labels, geometry)


def test_missing_uid_is_reported_before_export(tmp_path):
    (series,) = find_images(save_series(tmp_path, build_classic_series(StudyInstanceUID=None))).cases[0].images
    assert "StudyInstanceUID" in series.find_export_error()


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(2, 19), st.integers(2, 19), st.integers(2, 5)),
    orientation=st.sampled_from(ORIENTATIONS),
    values=st.sets(st.sampled_from(sorted(NAMES)), min_size=1),
    seed=st.integers(0, 1000),
)
def test_random_label_maps_round_trip_as_seg_and_nifti(tmp_path_factory, shape, orientation, values, seed):
    root = tmp_path_factory.mktemp("round_trip")
    rng = np.random.default_rng(seed)
    affine = from_matvec(Rotation.random(rng=rng).as_matrix()) @ AFFINE
    affine = affine @ nibabel.orientations.inv_ornt_aff(orientation, shape)
    slices = build_classic_series(np.arange(np.prod(shape), dtype=np.int16).reshape(shape), affine)
    labels, geometry = export_seg(save_series(root / "images/a", slices), root / "seg.dcm", sorted(values))
    expected_names = np.vectorize(NAMES.get, otypes=[object])(labels)

    seg = highdicom.seg.segread(root / "seg.dcm")
    names = np.array([None, *(segment.SegmentLabel for segment in seg.SegmentSequence)])
    slices.sort(key=lambda dataset: np.multiply(dataset.ImagePositionPatient, [-1, -1, 1]) @ geometry.directions[2])
    numbers = seg.get_pixels_by_source_instance([dataset.SOPInstanceUID for dataset in slices], combine_segments=True)
    np.testing.assert_array_equal(names[numbers.T], expected_names)

    (root / "labels").mkdir()
    seg_path = root / "labels/a.dcm"
    seg.SegmentSequence[0].SegmentAlgorithmType = "SEMIAUTOMATIC"  # An unedited result is not a label.
    seg.save_as(seg_path)
    dataset = find_dataset(root)
    actual = read_labels(dataset.cases[0].label, reference_geometry=read_scan(dataset.cases[0]).geometry).voxels
    np.testing.assert_array_equal(np.vectorize(dataset.labels.names.get, otypes=[object])(actual), expected_names)

    seg_path.unlink()
    (root / "labels/a.nii.gz").write_bytes(nifti.encode_volume(labels, geometry))
    np.testing.assert_array_equal(
        read_labels(find_dataset(root).cases[0].label, reference_geometry=geometry).voxels, labels
    )


@needs_tools
@pytest.mark.parametrize(
    "directory",
    [
        *sorted(
            {path.parent for path in DATA_DIRECTORY.glob("dicom/**/*.dcm") if "sliceorientation" not in path.parts}
        ),
        *sorted(DATA_DIRECTORY.glob("faults/series_with_placeholder_demographics/*")),
    ],
    ids=lambda directory: "/".join(directory.parts[-3:]),
)
def test_seg_of_a_real_series_is_valid_and_dcmqi_reads_it(tmp_path, directory):
    labels, geometry = export_seg(directory, tmp_path / "seg.dcm", values=(205, 850))
    assert_passes_dciodvfy(tmp_path / "seg.dcm")
    if geometry.slice_stack is None:  # dcmqi converts only to a regular grid of the frames' size.
        assert_dcmqi_output_equal(tmp_path / "seg.dcm", labels, geometry)
