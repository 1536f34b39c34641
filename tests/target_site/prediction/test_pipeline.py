import shutil

import nibabel
import numpy as np
import pytest

from segbridge import InputError
from tests.helpers import ORIENTATIONS, read_voxels, save_nifti, write_dataset


@pytest.fixture
def scan(ct_data):
    return sorted((ct_data / "imagesTr").iterdir())[0]


def test_segmentation_is_invariant_to_all_48_orientations(target, scan, tmp_path):
    (tmp_path / "in").mkdir()
    for index, orientation in enumerate(ORIENTATIONS):
        nibabel.save(nibabel.load(scan).as_reoriented(orientation), tmp_path / f"in/{index}.nii")
    files = target.predict(tmp_path / "in", tmp_path / "out").files
    expected = read_voxels(files["0"])
    assert len(files) == 48
    assert np.nonzero(expected == 2)[0].mean() > np.nonzero(expected == 3)[0].mean()  # The right kidney, in RAS+.
    for name, path in files.items():
        np.testing.assert_allclose(nibabel.load(path).affine, nibabel.load(tmp_path / f"in/{name}.nii").affine)
        np.testing.assert_array_equal(read_voxels(path), expected)


def test_output_has_the_source_label_values(sites, tmp_path):
    dataset_directory = write_dataset(tmp_path / "data", "ct", 10)
    for path in (dataset_directory / "labelsTr").iterdir():
        label = nibabel.load(path)
        save_nifti(path, np.array([0, 850, 205, 205, 0], np.float32)[np.asarray(label.dataobj)], label.affine)
    sites.source.train(dataset_directory, preset="plain", steps=120)
    sites.target.fetch(sites.source.release(to="south", approved_by="officer").path)
    result = read_voxels(sites.target.predict(dataset_directory, tmp_path / "out").files["case00"])
    assert np.unique(result).tolist() == [0, 205, 850]
    assert (result == read_voxels(dataset_directory / "labelsTr/case00.nii.gz")).mean() > 0.97


def test_failed_cases_do_not_stop_the_others(target, scan, tmp_path):
    image = nibabel.load(scan)
    save_nifti(tmp_path / "in/a two-channel.nii", np.stack([image.dataobj] * 2, -1), image.affine)
    (tmp_path / "in/b broken.nii.gz").write_bytes(scan.read_bytes()[:2000])
    nibabel.save(image.slicer[10:20, 10:15, 7:8], tmp_path / "in/one small slice.nii")
    result = target.predict(tmp_path / "in", tmp_path / "out")
    assert nibabel.load(result.files["one small slice"]).shape == (10, 5, 1)
    assert [path.name for path in (tmp_path / "out").glob("*.gz")] == ["one small slice.nii.gz"]
    assert "2 channel(s) but the model takes 1" in result.problems[0]
    assert "cannot be read" in result.problems[1]


def test_finished_cases_are_reused_until_the_model_changes(target, scan, mr_data, tmp_path):
    (path,) = target.predict(scan, tmp_path / "out").files.values()
    modification_time = path.stat().st_mtime_ns
    assert not target.predict(scan, tmp_path / "out").problems
    assert path.stat().st_mtime_ns == modification_time
    target.adapt(mr_data, method="bn", steps=5)
    assert not target.predict(scan, tmp_path / "out").problems
    assert nibabel.load(path).header["descrip"].item().startswith(b"segbridge model 2, crc32 ")


def test_edited_segmentation_is_replaced_only_with_overwrite(target, scan, tmp_path):
    (path,) = target.predict(scan, tmp_path / "out").files.values()
    prediction = nibabel.load(path)
    original = np.asarray(prediction.dataobj)
    corrected = original.copy()
    corrected[0, 0, 0] = 4
    nibabel.save(nibabel.Nifti1Image(corrected, prediction.affine, prediction.header), path)
    assert "--overwrite" in target.predict(scan, tmp_path / "out").problems[0]
    np.testing.assert_array_equal(nibabel.load(path).dataobj, corrected)
    target.predict(scan, tmp_path / "out", overwrite=True)
    np.testing.assert_array_equal(nibabel.load(path).dataobj, original)


def test_scan_directory_is_rejected_as_output_directory(target, scan, tmp_path):
    shutil.copy(scan, tmp_path / "case.nii.gz")
    with pytest.raises(InputError, match="holds the scans"):
        target.predict(tmp_path, tmp_path, overwrite=True)


def test_result_of_another_scan_with_the_same_name_is_not_overwritten(target, ct_data, tmp_path):
    problems = []
    for index, scan in enumerate(sorted((ct_data / "imagesTr").iterdir())[:2]):
        (tmp_path / str(index)).mkdir()
        problems += target.predict(shutil.copy(scan, tmp_path / f"{index}/scan.nii.gz"), tmp_path / "out").problems
    assert len(problems) == 1
    assert "another scan of that name" in problems[0]
