"""The directory layouts of public datasets, and the selection of their labels and channels."""

import json

import numpy as np
import pytest

import segbridge
from segbridge import InputError
from shared.datasets.discovery import find_dataset, find_images
from shared.datasets.reading import read_labels, read_scan
from tests.helpers import run_cli, save_nifti

IMAGE = np.random.default_rng(0).random((6, 5, 4), np.float32)
VALUES = (0, 2, 3, 6, 205, 420)
LABELS = np.broadcast_to(np.array(VALUES, np.int16)[:, None, None], IMAGE.shape)


@pytest.mark.parametrize(
    ("image", "label", "name"),
    [
        ("imagesTr/liver_{}_0000.nii.gz", "labelsTr/liver_{}.nii.gz", "liver_0"),
        ("imagesTr/liver_{}.nii.gz", "labelsTr/liver_{}.nii.gz", "liver_0"),
        ("images/scan_000{}.nii", "labels/scan_000{}.nii.gz", "scan_0000"),
        ("img/img000{}.nii.gz", "label/label000{}.nii.gz", "img0000"),
        ("ct_train_100{}_image.nii.gz", "ct_train_100{}_label.nii.gz", "ct_train_1000_image"),
        ("HGG/Brats18_{0}_1/Brats18_{0}_1_t2.nii.gz", "HGG/Brats18_{0}_1/Brats18_{0}_1_seg.nii.gz", "Brats18_0_1"),
        ("GLI-0{0}/GLI-0{0}-t2w.nii.gz", "GLI-0{0}/GLI-0{0}-seg.nii.gz", "GLI-00"),
        ("case_0000{}/imaging.nii.gz", "case_0000{}/segmentation.nii.gz", "case_00000"),
    ],
)
def test_layout_pairs_each_image_with_its_label(tmp_path, image, label, name):
    for index in range(3):
        save_nifti(tmp_path / image.format(index), IMAGE + index)
        save_nifti(tmp_path / label.format(index), np.full(IMAGE.shape, index + 1, np.uint8))
    dataset = find_dataset(tmp_path)
    assert (dataset.problems, dataset.cases[0].name) == ((), name)
    assert [(int(read_scan(case).voxels.min()), read_labels(case.label).list_values()) for case in dataset.cases] == [
        (0, [1]),
        (1, [2]),
        (2, [3]),
    ]


def test_colocated_labels_are_not_listed_as_scans(tmp_path):
    save_nifti(tmp_path / "mr_1_image.nii", IMAGE)
    (tmp_path / "mr_1_label.nii").write_bytes(b"never opened")
    assert [case.name for case in find_images(tmp_path).cases] == ["mr_1_image"]


def test_results_in_subdirectory_are_not_listed_as_scans(tmp_path):
    for name in ("a.nii", "out/a.nii.gz"):
        save_nifti(tmp_path / name, IMAGE)
    dataset = find_images(tmp_path)
    assert (len(dataset.cases), dataset.problems, len(dataset.skipped)) == (1, (), 1)


@pytest.fixture
def brats_directory(tmp_path):
    for index, channel in enumerate(("flair", "t1", "t2")):
        save_nifti(tmp_path / f"data/B_1/B_1_{channel}.nii.gz", IMAGE + index)
    save_nifti(tmp_path / "data/B_1/B_1_seg.nii.gz", LABELS)
    return tmp_path / "data"


def read_channel_indices(dataset):
    return read_scan(dataset.cases[0]).voxels.min(axis=(1, 2, 3)).astype(int).tolist()


def test_channel_order_follows_selection_then_model(brats_directory):
    assert read_channel_indices(find_images(brats_directory)) == [0, 1, 2]
    assert read_channel_indices(find_images(brats_directory, model_channels=("t2", "flair", "t1"))) == [2, 0, 1]
    assert read_channel_indices(find_images(brats_directory, channels=("t2",), model_channels=("flair",))) == [2]
    assert "It has: flair, t1, t2" in find_images(brats_directory, channels=("adc",)).problems[0]


def test_channels_of_4d_file_are_selected_by_index_or_name(tmp_path):
    save_nifti(tmp_path / "imagesTr/a.nii", np.stack([IMAGE, IMAGE + 1, IMAGE + 2], -1))
    (tmp_path / "dataset.json").write_text(json.dumps({"modality": {"0": "FLAIR", "1": "T1w", "2": "T2w"}}))
    assert read_channel_indices(find_images(tmp_path, channels=("T2w", "0"))) == [2, 0]
    assert "no channel 3" in segbridge.check(tmp_path, channels=3).problems[0]


def test_label_selection_filters_merges_and_renames(brats_directory):
    dataset = find_dataset(brats_directory, labels={"kidney": [3, 2], "myocardium": 205})
    assert read_labels(dataset.cases[0].label).voxels[:, 0, 0].tolist() == [0, 3, 3, 0, 205, 0]
    result = run_cli(
        "check", brats_directory, "--label", "kidney=3, 2", "--label", "myocardium=205", "--no-sheet", "--json"
    )
    assert [(label["name"], label["value"]) for label in json.loads(result.stdout)["labels"]] == [
        ("kidney", 3),
        ("myocardium", 205),
    ]


@pytest.mark.parametrize("labels", [{"a": 2, "b": [3, 2]}, {"a": 0}, {"a": "pancreas"}, {"": 2}, {"a": []}])
def test_invalid_label_selection_is_rejected(brats_directory, labels):
    with pytest.raises(InputError):
        segbridge.check(brats_directory, labels=labels)


def test_selected_label_absent_from_all_cases_is_reported(brats_directory):
    assert (
        "No case has the label 'aorta'"
        in segbridge.check(brats_directory, labels={"kidney": 2, "aorta": 820}).problems[0]
    )


def test_evaluate_applies_selection_to_colocated_labels(brats_directory, tmp_path):
    save_nifti(tmp_path / "out/B_1.nii.gz", np.isin(LABELS, (2, 3)).astype(np.uint8) * 2)
    result = segbridge.evaluate(tmp_path / "out", brats_directory, labels={"tumor": [2, 3]})
    assert {name: score.dice for name, score in result.structures.items()} == {"tumor": 100}


def test_scan_named_like_a_structure_mask_is_a_case_among_other_scans(tmp_path):
    for index, name in enumerate(("first", "second", "mask_fitting")):
        save_nifti(tmp_path / f"{name}.nii.gz", np.random.default_rng(index).random(LABELS.shape, np.float32))
    result = segbridge.check(tmp_path)
    assert (result.cases, result.labels, result.problems) == (3, (), ())
