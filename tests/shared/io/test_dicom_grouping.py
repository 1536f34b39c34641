"""Grouping DICOM images into cases."""

from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from shared.datasets.discovery import find_images
from shared.datasets.reading import read_scan
from tests.dicom_files import AFFINE, VOXELS, build_classic_series, build_enhanced_series, build_radiograph, save_series
from tests.helpers import assert_equal_in_world_coordinates, read_single_scan

DATA_DIRECTORY = Path(__file__).parents[4] / "shared/data"
SERIES_ATTRIBUTES = {"SeriesInstanceUID": "1.2.3", "PatientID": "a"}
CAPTURE_ATTRIBUTES = {"SOPClassUID": uid.SecondaryCaptureImageStorage}


def get_case_names(path):
    dataset = find_images(path)
    assert not dataset.problems
    return [case.name for case in dataset.cases]


@pytest.mark.parametrize(
    "attributes",
    [
        CAPTURE_ATTRIBUTES,
        CAPTURE_ATTRIBUTES | SERIES_ATTRIBUTES,
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
    ],
)
def test_capture_with_a_position_is_skipped_and_listed(tmp_path, attributes):
    save_series(
        tmp_path / "a",
        build_classic_series(**SERIES_ATTRIBUTES) + build_classic_series(VOXELS[:9, :9, :1], **attributes),
    )
    assert get_case_names(tmp_path) == ["a"]
    assert "secondary capture" in find_images(tmp_path).skipped[0]
    assert_equal_in_world_coordinates(read_single_scan(tmp_path), VOXELS, AFFINE)


def test_stack_of_secondary_captures_is_a_scan(tmp_path):
    assert_equal_in_world_coordinates(
        read_single_scan(save_series(tmp_path, build_classic_series(**CAPTURE_ATTRIBUTES))), VOXELS, AFFINE
    )


def test_image_in_another_orientation_is_skipped_and_listed(tmp_path):
    save_series(
        tmp_path,
        build_classic_series(VOXELS[:9, :9, :1], np.eye(4), **SERIES_ATTRIBUTES)
        + build_classic_series(**SERIES_ATTRIBUTES),
    )
    assert "1 DICOM file(s) in .: an image in another orientation" in find_images(tmp_path).skipped[0]
    assert_equal_in_world_coordinates(read_single_scan(tmp_path), VOXELS, AFFINE)


@pytest.mark.parametrize("variant", ["one directory", "directory per slice", "number per slice", "study per slice"])
def test_slices_with_distinct_series_uids_are_one_case(tmp_path, variant):
    voxels = np.tile(VOXELS[:4, :4], 2)
    for index, dataset in enumerate(build_classic_series(voxels)):
        dataset.SeriesInstanceUID = uid.generate_uid()
        if variant == "number per slice":
            dataset.SeriesNumber = index
        if variant == "study per slice":
            dataset.StudyInstanceUID = uid.generate_uid()
        save_series(tmp_path / (str(index) if variant == "directory per slice" else "a"), [dataset])
    assert_equal_in_world_coordinates(read_single_scan(tmp_path), voxels, AFFINE)


@pytest.mark.parametrize("keyword", ["PatientID", "SeriesNumber"])
def test_single_slice_series_of_different_patients_or_acquisitions_stay_separate(tmp_path, keyword):
    slices = build_classic_series()
    for index, dataset in enumerate(slices):
        dataset.update({"SeriesInstanceUID": uid.generate_uid(), keyword: str(index)})
    assert len(get_case_names(save_series(tmp_path, slices))) == len(slices)


@pytest.mark.parametrize(
    ("convert_slices", "keyword", "values", "expected_names"),
    [
        (list, "EchoNumbers", [1, 2], ["a_s2e1", "a_s2e2"]),
        (list, "EchoTime", [2.4, 4.8], ["a_s2e1", "a_s2e2"]),
        (list, "ImageType", [["ORIGINAL", "PRIMARY", part] for part in "MP"], ["a_s2_magnitude", "a_s2_phase"]),
        (build_enhanced_series, "EffectiveEchoTime", [2.4, 4.8], ["a_s0e1", "a_s0e2"]),
        (build_enhanced_series, "ComplexImageComponent", ["MAGNITUDE", "PHASE"], ["a_s0_magnitude", "a_s0_phase"]),
    ],
)
def test_echoes_and_components_of_one_series_are_separate_cases(
    tmp_path, convert_slices, keyword, values, expected_names
):
    volumes = [
        build_classic_series(VOXELS + index, **SERIES_ATTRIBUTES, **{keyword: value})
        for index, value in enumerate(values)
    ]
    save_series(tmp_path / "a", convert_slices([dataset for pair in zip(*volumes, strict=True) for dataset in pair]))
    assert get_case_names(tmp_path) == expected_names
    cases = find_images(tmp_path).cases
    assert cases[0].compute_digest() != cases[1].compute_digest()
    for index, case in enumerate(cases):
        assert_equal_in_world_coordinates(read_scan(case), VOXELS + index, AFFINE)


def test_echo_time_that_varies_by_slice_does_not_split_a_series(tmp_path):
    slices = build_classic_series()
    for index, dataset in enumerate(slices):
        dataset.EchoTime = 80 + index
    assert_equal_in_world_coordinates(read_single_scan(save_series(tmp_path, [*slices, slices[0]])), VOXELS, AFFINE)


@pytest.mark.parametrize("attributes", [{}, CAPTURE_ATTRIBUTES | {"Modality": "CR"}])
def test_radiograph_is_one_2d_case(tmp_path, attributes):
    scan = read_single_scan(save_series(tmp_path, [build_radiograph(**attributes)]))
    np.testing.assert_array_equal(scan.voxels, VOXELS[None, ..., :1])
    assert not scan.geometry.has_physical_spacing


def test_each_view_of_a_radiograph_series_is_a_case(tmp_path):
    save_series(tmp_path / "a", [build_radiograph(**SERIES_ATTRIBUTES), build_radiograph(**SERIES_ATTRIBUTES)])
    build_radiograph().save_as(tmp_path / "b.dcm", enforce_file_format=True)
    assert get_case_names(tmp_path) == ["a_s2i1", "a_s2i2", "b"]


def test_radiograph_beside_a_volume_is_skipped_and_listed(tmp_path):
    save_series(tmp_path / "a", [*build_classic_series(Modality="MR"), build_radiograph()])
    dataset = find_images(tmp_path)
    assert [(case.name, case.images[0].modality) for case in dataset.cases] == [("a", "MR")]
    assert "radiograph" in dataset.skipped[0]


@pytest.mark.skipif(not DATA_DIRECTORY.exists(), reason="needs ../shared/data")
@pytest.mark.parametrize(
    ("name", "expected_shapes"),
    [
        ("faults/study_with_summary_capture", [(32, 40, 24)]),
        ("faults/series_with_uid_per_slice", [(32, 40, 24)]),
        ("faults/series_in_12_bit_jpeg", [(32, 40, 24)]),
        ("faults/enhanced_mr_with_two_volumes", [(32, 40, 24)] * 4),
        ("faults/radiograph_as_dicom", [(32, 40, 1)]),
        ("formats/highdicom", [(211, 169, 1)]),
    ],
)
def test_reference_inputs_give_the_expected_cases(name, expected_shapes):
    dataset = find_images(DATA_DIRECTORY / name)
    assert not dataset.problems
    assert [read_scan(case).geometry.shape for case in dataset.cases] == expected_shapes
