"""The sites, bundles and models of each released format must open completely.

An archive in tests/stored is never changed.
To add one for a new format: python -m tests.segbridge.test_stored_formats NAME
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest

import segbridge
from shared.models.format import WEIGHTS_FILENAME
from tests.helpers import read_voxels, save_nifti

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def extract_sites(archive_path, directory):
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="data")
    return segbridge.Source(directory / "source"), segbridge.Target(directory / "target")


@pytest.mark.parametrize("archive_path", sorted(STORED_DIRECTORY.glob("*.tar.xz")), ids=lambda path: path.name)
def test_stored_sites_bundles_and_models_open_and_predict_as_released(archive_path, tmp_path):
    source, target = extract_sites(archive_path, tmp_path)
    assert [entry.event for entry in source.log().entries] == ["trusted", "released"]
    assert source.models()[0].read_metadata().cohort.patient_count == 10
    (release,) = source.releases()
    assert segbridge.inspect(release.path).terms.approvals[0].approver_name == "officer"
    assert not target.fetch(release.path).is_new
    assert [model.provenance.method for model in target.models()] == ["fetched", "auto", "ddfp"]
    for model_number in (1, 2, 3):
        result = target.predict(tmp_path / "data", tmp_path / f"actual-{model_number}", model=model_number)
        for path in result.files.values():
            expected_label_map = read_voxels(tmp_path / f"then-{model_number}" / path.name)
            assert expected_label_map.any()
            assert (read_voxels(path) == expected_label_map).mean() > 0.99
    assert segbridge.evaluate(tmp_path / "then-3", tmp_path / "data/labels", report=True).mean.dice > 50


def test_retraining_format_1_model_updates_statistics_and_reuses_weights(tmp_path):
    source, _ = extract_sites(STORED_DIRECTORY / "format-1.tar.xz", tmp_path)
    source.train(tmp_path / "data", preset="plain", steps=150)
    old_model, new_model = source.models()
    assert not old_model.read_metadata().cohort.structures[0].is_air_free
    assert new_model.read_metadata().cohort.structures[0].is_air_free
    assert new_model.read_files()[WEIGHTS_FILENAME] == old_model.read_files()[WEIGHTS_FILENAME]


def create_archive(name):
    """Write tests/stored/NAME.tar.xz with the installed version of segbridge."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        for case_index in range(10):
            label_map = np.zeros((12, 12, 4), np.uint8)
            label_map[2 + case_index % 3 : 9, 3:8] = 1
            image = np.random.default_rng(case_index).normal(100 + 80 * label_map, 9).astype(np.int16)
            save_nifti(root / f"data/images/{case_index}.nii.gz", image)
            save_nifti(root / f"data/labels/{case_index}.nii.gz", label_map)
        source = segbridge.Source.init(root / "source", name="north")
        target = segbridge.Target.init(root / "target", name="south")
        settings_path = root / "source/site.toml"
        settings_path.write_text(settings_path.read_text().replace("release_days = 90", "release_days = 3650"))
        source.trust(target.card_path)
        target.trust(source.card_path)
        source.train(root / "data", preset="plain", steps=150)
        target.fetch(source.release(to="south", approved_by="officer").path)
        for method in ("auto", "ddfp"):
            target.adapt(root / "data", method=method, steps=6)
        for model_number in (1, 2, 3):
            target.predict(root / "data", root / f"then-{model_number}", model=model_number)
        for excluded_directory in (*root.glob("*/keys"), *root.glob("*/cache")):
            shutil.rmtree(excluded_directory)
        with tarfile.open(STORED_DIRECTORY / f"{name}.tar.xz", "x:xz") as archive:
            archive.add(root, ".")


if __name__ == "__main__":
    create_archive(sys.argv[1])
