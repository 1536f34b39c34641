"""`predict` into a directory that holds the results of another task or site."""

import shutil
import tarfile
from pathlib import Path

import pytest

import segbridge
from segbridge import InputError
from tests.helpers import hash_directory


@pytest.fixture
def stored_site(tmp_path):
    """A directory with a target site of one structure, its scans in data/, and its results in then-1/."""
    with tarfile.open(Path(__file__).parents[2] / "stored/format-2.tar.xz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


@pytest.fixture
def scan(ct_data):
    return ct_data / "imagesTr/PLANTED-ID-00_0000.nii.gz"


@pytest.mark.parametrize("has_report", [True, False])
def test_results_with_other_labels_are_left_unchanged(target, scan, stored_site, tmp_path, has_report):
    output_directory = tmp_path / "out"
    target.predict(scan, output_directory)
    if not has_report:
        (output_directory / "report.html").unlink()
    before = hash_directory(output_directory)
    with pytest.raises(InputError, match=r"label_4=4, but this model has label_1=1\."):
        segbridge.Target(stored_site / "target").predict(stored_site / "data", output_directory)
    assert hash_directory(output_directory) == before


def test_report_of_another_site_is_left_unchanged(target, scan, stored_site):
    before = hash_directory(stored_site / "then-1")
    with pytest.raises(InputError, match="of another site"):
        target.predict(scan, stored_site / "then-1")
    assert hash_directory(stored_site / "then-1") == before


def test_overwrite_archives_conflicting_results_with_their_label_tables(target, scan, stored_site):
    output_directory = stored_site / "then-1"
    before = hash_directory(output_directory)
    result = target.predict(scan, output_directory, overwrite=True)
    (archive_directory,) = (output_directory / "earlier").iterdir()
    assert hash_directory(archive_directory) == before
    assert list(output_directory.glob("*.nii.gz")) == list(result.files.values())


def test_results_of_an_earlier_release_are_recomputed_and_nothing_is_archived(stored_site):
    output_directory = shutil.copytree(stored_site / "then-1", stored_site / "out")
    result = segbridge.Target(stored_site / "target").predict(stored_site / "data", output_directory, model=1)
    assert not result.problems
    assert all("label_1" in quality.removed_ml for quality in result.quality.values())
    assert not (output_directory / "earlier").exists()
