"""Case names, dataset.json and the problems that discovery reports."""

import json

import nibabel
import numpy as np
import pytest

import segbridge
from shared.datasets.discovery import find_dataset, find_images
from shared.errors import InputError
from tests.helpers import ORIENTATIONS, save_nifti


def add_case(root, name, seed=0, image_directory="imagesTr", label_directory="labelsTr", label_shape=(6, 6, 4)):
    voxels = np.random.default_rng(seed).random((6, 6, 4), np.float32)
    save_nifti(root / label_directory / f"{name}.nii.gz", np.full(label_shape, 3, np.uint8))
    return save_nifti(root / image_directory / f"{name}_0000.nii.gz", voxels)


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).touch()


def test_case_names_are_preserved_and_system_files_are_ignored(tmp_path):
    create_empty_files(tmp_path, "a.b c.nii", "Müller_0000.NII.GZ", "Müller_0001.nii", "scan_0007.nii.gz")
    create_empty_files(tmp_path, "._a.nii.gz", ".DS_Store", "Thumbs.db", "README.txt")
    dataset = find_images(tmp_path)
    assert {case.name: len(case.images) for case in dataset.cases} == {"a.b c": 1, "Müller": 2, "scan_0007": 1}
    assert not dataset.problems


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        (("a.nii", "a.nii.gz"), "name the same case"),
        (("a.nii", "a_0000.nii"), "name the same case"),
        (("a_0000.nii", "a_0002.nii"), "channel 0001 is missing"),
    ],
)
def test_ambiguous_file_names_are_reported(tmp_path, names, expected_message):
    create_empty_files(tmp_path, *names)
    dataset = find_images(tmp_path)
    assert not dataset.cases
    assert expected_message in dataset.problems[0]


@pytest.mark.parametrize("labels", [{"background": 0, "Niere ä": 3}, {"0": "background", "3": "Niere ä"}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_label_names_are_read_from_both_dataset_json_styles(tmp_path, labels, encoding):
    add_case(tmp_path, "a", image_directory="images", label_directory="labels")
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}, ensure_ascii=False), encoding)
    assert find_dataset(tmp_path).labels.names[3] == "Niere ä"


def test_invalid_dataset_json_error_names_the_file(tmp_path):
    add_case(tmp_path, "a")
    (tmp_path / "dataset.json").write_text('{"labels": ')
    with pytest.raises(InputError, match=r"dataset\.json is not valid"):
        find_dataset(tmp_path)


def test_check_lists_every_problem_in_one_pass(tmp_path):
    add_case(tmp_path, "good")
    add_case(tmp_path, "short", label_shape=(6, 6, 3))
    add_case(tmp_path, "broken").write_bytes(b"not a scan")
    add_case(tmp_path, "unlabeled")
    (tmp_path / "labelsTr/unlabeled.nii.gz").unlink()
    summary = segbridge.check(tmp_path)
    assert summary.cases == 1
    assert sorted(problem.split(":")[0] for problem in summary.problems) == [
        "case broken",
        "case short",
        "case unlabeled",
    ]
    assert any("the label is 6×6×3 but the image is 6×6×4" in problem for problem in summary.problems)


def test_duplicate_scans_count_as_one_patient(tmp_path):
    original = nibabel.load(add_case(tmp_path, "a"))
    add_case(tmp_path, "b", seed=1)
    nibabel.save(original.as_reoriented(ORIENTATIONS[29]), add_case(tmp_path, "copy"))
    summary = segbridge.check(tmp_path)
    assert (summary.cases, summary.patients, summary.problems) == (3, 2, ())


@pytest.mark.parametrize("case_count", [20, 25])
def test_numbered_files_above_channel_limit_are_cases(tmp_path, case_count):
    names = [f"case_{index:04d}" for index in range(case_count)]
    create_empty_files(tmp_path, *(f"{name}.nii" for name in names))
    assert [case.name for case in find_images(tmp_path).cases] == names


def test_numbered_files_with_colocated_labels_are_cases(tmp_path):
    create_empty_files(tmp_path, "case_0000.nii", "case_0000_seg.nii", "case_0001.nii", "case_0001_seg.nii")
    assert [case.name for case in find_dataset(tmp_path).cases] == ["case_0000", "case_0001"]


def test_check_warns_when_cases_may_be_read_as_channels(tmp_path):
    for index in range(6):
        save_nifti(tmp_path / f"case_{index:04d}.nii", np.arange(8.0).reshape(2, 2, 2))
    assert "If they are separate cases, rename them" in segbridge.check(tmp_path).warnings[0]
