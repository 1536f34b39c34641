"""`source train` from a dataset to a released bundle."""

import json
import shutil

import numpy as np
import pytest

import segbridge
from protocol.site.directory import Site
from segbridge import InputError, PolicyError, SiteError
from tests.helpers import read_voxels, write_dataset


@pytest.mark.parametrize("fixture_name", ["sites", "sites_3d"])
def test_trained_model_segments_source_domain(request, fixture_name, ct_data, tmp_path):
    sites = request.getfixturevalue(fixture_name)
    sites.target.fetch(sites.bundle)
    sites.target.predict(ct_data, tmp_path / "out")
    assert segbridge.evaluate(tmp_path / "out", ct_data / "labelsTr").mean.dice > 75


def test_cohort_volume_statistics_match_label_maps(sites, ct_data):
    cohort = segbridge.inspect(sites.bundle).model.cohort
    voxel_volume_ml = 7.5 * 7.5 * 14 / 1000
    liver_voxel_counts = np.array([(read_voxels(path) == 1).sum() for path in (ct_data / "labelsTr").iterdir()])
    log_volumes = np.log(liver_voxel_counts * voxel_volume_ml)
    assert cohort.structures[0].log_volume_mean == pytest.approx(log_volumes.mean(), abs=0.6 * log_volumes.std())
    assert cohort.structures[0].log_volume_std == pytest.approx(log_volumes.std(), rel=0.15)


def test_cohort_slice_positions_match_label_maps(sites, ct_data):
    def compute_relative_positions(label_map):
        slice_indices = label_map.nonzero()[2]
        centroids = np.array([(label_map == value).nonzero()[2].mean() for value in range(1, 5)])
        return (centroids + 0.5 - slice_indices.min()) / (np.ptp(slice_indices) + 1)

    expected = np.mean(
        [compute_relative_positions(read_voxels(path)) for path in (ct_data / "labelsTr").iterdir()], axis=0
    )
    structures = segbridge.inspect(sites.bundle).model.cohort.structures
    assert [structure.relative_slice_position for structure in structures] == pytest.approx(expected, abs=0.06)


def test_bundle_contains_no_case_name_path_or_header_text(sites):
    assert b"planted" not in sites.bundle.read_bytes().lower()


def test_training_ignores_test_split_and_reuses_finished_model(sites, tmp_path):
    dataset_path = write_dataset(tmp_path / "data", "ct", 2)
    for directory_name in ("imagesTs", "labelsTs"):
        (dataset_path / directory_name).mkdir()
        (dataset_path / directory_name / "case99_0000.nii.gz").write_bytes(b"unreadable")
    first_model = sites.source.train(dataset_path, steps=2)
    assert sites.source.train(dataset_path, steps=2) == first_model
    assert sites.source.train(dataset_path, steps=2, seed=1).number == first_model.number + 1


def test_added_code_reaches_the_model_file_without_retraining(sites, tmp_path):
    dataset_path = write_dataset(tmp_path / "data", "ct", 2)
    first_model = sites.source.train(dataset_path, steps=2)
    code = {"scheme": "SCT", "value": "64033007", "meaning": "Kidney", "laterality": "left"}
    (dataset_path / "dataset.json").write_text(json.dumps({"structure_codes": {"label_2": code}}))
    coded_model = sites.source.train(dataset_path, steps=2)
    assert coded_model.provenance.weights_job_id == first_model.provenance.weights_job_id
    assert b'"code"' not in first_model.read_files()["model.json"]
    structures = json.loads(coded_model.read_files()["model.json"])["plan"]["structures"]
    assert [structure.get("code") for structure in structures] == [None, code, None, None]


def test_invalid_case_is_rejected_before_training(sites, tmp_path):
    dataset_path = write_dataset(tmp_path / "data", "ct", 2)
    (dataset_path / "imagesTr/case01_0000.nii.gz").write_bytes(b"")
    with pytest.raises(InputError, match="case case01"):
        sites.source.train(dataset_path)
    assert len(sites.source.models()) == 1


def test_duplicate_scans_do_not_count_toward_min_patients(sites, tmp_path):
    dataset_path = write_dataset(tmp_path / "data", "ct", 3)
    for copy_index in range(8):
        shutil.copy(
            dataset_path / "imagesTr/case00_0000.nii.gz", dataset_path / f"imagesTr/copy{copy_index}_0000.nii.gz"
        )
        shutil.copy(dataset_path / "labelsTr/case00.nii.gz", dataset_path / f"labelsTr/copy{copy_index}.nii.gz")
    sites.source.train(dataset_path, preset="plain", steps=2)
    with pytest.raises(PolicyError, match="only 3 patient"):
        sites.source.release(to="south", approved_by="officer")
    settings_path = sites.source_directory / "site.toml"
    settings_path.write_text(settings_path.read_text().replace("min_patients = 10", "min_patients = 3"))
    assert segbridge.inspect(sites.source.release(to="south", approved_by="officer").path).smallest_pool == 3


def test_release_requires_trusted_recipient_approver_and_unused_output_path(sites):
    with pytest.raises(SiteError, match="No trusted site is named 'east'"):
        sites.source.release(to="east", approved_by="officer")
    with pytest.raises(InputError, match="who approved"):
        sites.source.release(to="south", approved_by=" ")
    with pytest.raises(InputError, match="already exists"):
        sites.source.release(to="south", approved_by="officer", out=sites.bundle)
    assert sites.source.release(to="south", approved_by="officer").terms.sequence_number == 2


def test_training_lock_rejects_concurrent_training(sites, ct_data):
    with Site.open(sites.source_directory).acquire_lock("training"), pytest.raises(SiteError, match="Another command"):
        sites.source.train(ct_data, steps=1)
