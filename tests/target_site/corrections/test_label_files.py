"""Reading label files as corrections."""

import numpy as np
import pytest

from shared.config.structure import Structure
from shared.datasets.dataset_json import DatasetMetadata
from shared.datasets.label_discovery import combine_label_files, list_separate_labels
from shared.datasets.listing import list_volumes
from shared.errors import InputError
from shared.io.formats.raster import encode_image
from shared.io.labels.label_map_file import LabelMapFile
from shared.io.labels.model_outputs import describe_label_map, is_unedited_label_map
from shared.io.scan import Geometry
from shared.io.volume_file import VolumeFile
from target_site.corrections.label_files import AnnotationReader
from tests.helpers import save_nifti
from tests.label_files import write_nrrd

STRUCTURES = (Structure("liver", 3), Structure("left kidney", 7))
GEOMETRY = Geometry((8, 8, 6), np.diag([-1.0, -1.0, 1.0, 1.0]))


def build_voxels(first_value, second_value):
    voxels = np.zeros(GEOMETRY.shape, np.uint8)
    voxels[:4, :4, 1:5:2] = first_value
    voxels[5:, 4:, 1:5:2] = second_value
    return voxels


def read_annotation(directory, **keywords):
    source = combine_label_files(list_separate_labels(list_volumes(directory), {"case"}))
    return AnnotationReader(STRUCTURES, **keywords).read_annotation(source, GEOMETRY)


@pytest.mark.parametrize(
    ("stored_values", "keywords", "expected_values", "expected_structures"),
    [
        ((3, 7), {}, (3, 7), None),
        ((3, 0), {}, (3, 0), ("liver",)),
        ((0, 0), {}, (0, 0), None),
        ((3, 0), {"selection": {"liver": 3, "left kidney": 7}}, (3, 0), None),
        ((1, 2), {"selection": {"Liver": 2}}, (0, 3), ("liver",)),
        ((1, 2), {"metadata": DatasetMetadata({1: "kidney_left", 2: "liver"})}, (7, 3), None),
    ],
)
def test_label_map_covers_what_it_contains(tmp_path, stored_values, keywords, expected_values, expected_structures):
    save_nifti(tmp_path / "case.nii.gz", build_voxels(*stored_values), GEOMETRY.affine)
    annotation, _ = read_annotation(tmp_path, **keywords)
    np.testing.assert_array_equal(annotation.label_map.voxels, build_voxels(*expected_values))
    assert annotation.coverage.structures == expected_structures


def test_structure_files_are_matched_by_name(tmp_path):
    save_nifti(tmp_path / "case/kidney_left.nii.gz", build_voxels(0, 1), GEOMETRY.affine)
    save_nifti(tmp_path / "case/body.nii.gz", build_voxels(1, 1), GEOMETRY.affine)
    annotation, omitted_names = read_annotation(tmp_path, has_sparse_slices=True)
    np.testing.assert_array_equal(annotation.label_map.voxels, build_voxels(0, 7))
    assert (annotation.coverage.structures, omitted_names) == (("left kidney",), ["body"])
    assert (annotation.coverage.slice_axis, annotation.coverage.slice_indices) == (2, (1, 3))


def test_slicer_segments_are_matched_by_name_and_not_by_value(tmp_path):
    segments = [{"Name": "Left Kidney", "LabelValue": 3}, {"Name": "Liver", "LabelValue": 1}]
    write_nrrd(tmp_path / "case.seg.nrrd", build_voxels(1, 3), segments=segments)
    np.testing.assert_array_equal(read_annotation(tmp_path)[0].label_map.voxels, build_voxels(3, 7))


def test_ignore_label_marks_voxels_without_annotation(tmp_path):
    save_nifti(tmp_path / "case.nii.gz", build_voxels(3, 9), GEOMETRY.affine)
    annotation, _ = read_annotation(tmp_path, metadata=DatasetMetadata({3: "liver"}, ignored_value=9))
    np.testing.assert_array_equal(annotation.ignored_mask, build_voxels(0, 1))
    np.testing.assert_array_equal(annotation.label_map.voxels, build_voxels(3, 0))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "has the value 4, expected only"),
        ({"metadata": DatasetMetadata({3: "heart", 4: "lung"})}, "labels heart, lung, expected"),
        ({"selection": {"heart": 3}}, "--label names 'heart'"),
    ],
)
def test_labels_of_other_structures_are_an_error(tmp_path, keywords, message):
    save_nifti(tmp_path / "case.nii.gz", build_voxels(3, 4), GEOMETRY.affine)
    with pytest.raises(InputError, match=message):
        read_annotation(tmp_path, **keywords)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_2d_result_is_recognized_until_a_pixel_changes(tmp_path, suffix):
    voxels = build_voxels(3, 7)[:, :6, 1:2]
    path = tmp_path / f"case{suffix}"
    for stored_voxels, expected in ((voxels, True), (voxels[::-1], False)):
        path.write_bytes(encode_image(stored_voxels, suffix, describe_label_map("segbridge model 1", voxels)))
        assert is_unedited_label_map(LabelMapFile.from_volume(VolumeFile.from_path(path))) == expected
