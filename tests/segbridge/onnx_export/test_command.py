"""`segbridge export`: the documented example, the file's contents, the release policy and the audit log."""

import hashlib
import importlib.util
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from protocol.site.directory import Site
from segbridge import InputError, PolicyError
from segbridge.cli.app import app
from segbridge.onnx_export.policy import enforce_target_policy, list_lineage
from tests.dicom_files import build_classic_series, save_series
from tests.helpers import save_nifti

REPOSITORY_ROOT = Path(__file__).parents[3]
APPROVER = "privacy officer"


@pytest.fixture
def run_example(tmp_path):
    """A function that runs the manual's script where only its three packages and their dependencies are importable."""
    package_directory = tmp_path / "packages"
    package_directory.mkdir()
    for name in ("onnxruntime", "numpy", "nibabel", "packaging", "typing_extensions", "importlib_resources"):
        if spec := importlib.util.find_spec(name):
            path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            (package_directory / path.name).symlink_to(path)

    def run_script(directory, scan_path):
        assert (directory / "segment.py").read_text() in (REPOSITORY_ROOT / "docs/export.md").read_text()
        command = [sys.executable, "-S", "segment.py", "model.onnx", scan_path, "labels.nii.gz"]
        environment = {"PYTHONPATH": str(package_directory)}
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=120)
        assert process.returncode == 0, process.stderr
        assert "constant_folding" not in process.stderr
        return nibabel.load(directory / "labels.nii.gz")

    return run_script


@pytest.fixture
def assert_example_matches_predict(run_example, ct_data, tmp_path, monkeypatch):
    """A function that compares both results for a flipped, transposed scan with three different spacings."""
    monkeypatch.setattr(
        "target_site.prediction.result_segmenter.keep_largest_components", lambda label_map, *_: label_map
    )
    scan = nibabel.load(min((ct_data / "imagesTr").iterdir())).as_reoriented([[2, -1], [0, 1], [1, -1]])
    voxels = np.asarray(scan.dataobj).repeat(2, axis=0)
    scan_path = save_nifti(tmp_path / "scans/flipped.nii.gz", voxels, scan.affine @ np.diag([0.5, 1, 1, 1]))

    def compare_results(target, directory):
        expected = nibabel.load(target.predict(scan_path, tmp_path / "predictions", device="cpu").files["flipped"])
        actual = run_example(directory, scan_path)
        np.testing.assert_allclose(actual.affine, expected.affine)
        for value in range(1, 5):
            mask, expected_mask = (np.asarray(image.dataobj) == value for image in (actual, expected))
            assert expected_mask.any()
            assert 200 * (mask & expected_mask).sum() / (mask.sum() + expected_mask.sum()) >= 99

    return compare_results


def test_source_exports_2d_model_without_identifiers(sites, target, tmp_path, assert_example_matches_predict):
    directory = tmp_path / "PLANTED-output"
    arguments = ["export", str(sites.source_directory), str(directory), "--approved-by", APPROVER, "--json"]
    result = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    data = (directory / "model.onnx").read_bytes()
    entry = sites.source.log().entries[-1]
    assert entry.event == "exported"
    assert entry.details == {
        "model": 1,
        "approved_by": APPROVER,
        "verdict": result["verdict"]["outcome"],
        "sha256": hashlib.sha256(data).hexdigest(),
    }
    for path in (tmp_path, REPOSITORY_ROOT, sys.prefix):
        assert str(path).encode() not in data
    assert not re.search(rb'(?i)planted|site-packages|\.py", line|stack_trace|pkg\.torch', data)

    model = onnx.load_from_string(data)
    onnx.checker.check_model(model)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert metadata["labels"] == (directory / "labels.json").read_text()
    assert json.loads(metadata["labels"])[4] == {"class": 4, "value": 4, "name": "label_4"}
    assert_example_matches_predict(target, directory)

    with pytest.raises(InputError, match=r"model\.onnx already exists"):
        sites.source.export(directory, approved_by=APPROVER)


def test_target_exports_adapted_3d_model(sites_3d, ct_data, tmp_path, assert_example_matches_predict):
    target = sites_3d.target
    target.fetch(sites_3d.bundle)
    target.adapt(ct_data, method=scale_classifier)
    result = target.export(tmp_path / "export", approved_by=APPROVER)
    assert (result.model, result.verdict.outcome) == (2, "not audited")
    assert "this site's patients" in result.verdict.reason
    assert target.log().entries[-1].details["sha256"] == result.sha256
    assert_example_matches_predict(target, result.path.parent)


def scale_classifier(task):
    network = task.source_network()
    network.classifier.weight.data *= 1.5
    return network


def assert_export_is_rejected(site, directory, message, error_type=PolicyError, approved_by=APPROVER):
    head = site.log().head
    with pytest.raises(error_type, match=message):
        site.export(directory / "export", approved_by=approved_by)
    assert not (directory / "export").exists()
    assert site.log().head == head


def test_export_requires_an_approver_and_the_minimum_cohort(sites, target, tmp_path):
    for site, directory in ((sites.source, sites.source_directory), (target, sites.target_directory)):
        assert_export_is_rejected(site, tmp_path, "name of the person", InputError, approved_by=" ")
        (directory / "site.toml").write_text("[policy]\nmin_patients = 11\n")
        assert_export_is_rejected(site, tmp_path, "only 10 patient")


def test_target_counts_patients_instead_of_scans(sites, target, ct_data, tmp_path):
    """Five scans: two series of one DICOM patient, a scan and its flipped copy, and one other scan."""
    scans = [nibabel.load(path) for path in sorted((ct_data / "imagesTr").iterdir())[:4]]
    images = tmp_path / "images"
    for index, scan in enumerate(scans[:2]):
        save_series(images / str(index), build_classic_series(np.asarray(scan.dataobj), scan.affine, PatientID="SAME"))
    for index, scan in enumerate([scans[2], scans[2].slicer[::-1], scans[3]]):
        nibabel.save(scan, images / f"scan{index}.nii.gz")
    model = target.adapt(images, method=scale_classifier)
    assert model.provenance.case_count == 5
    (sites.target_directory / "site.toml").write_text("[policy]\nmin_patients = 4\n")
    assert_export_is_rejected(target, tmp_path, "only 3 patient")
    (model.folder / "patient-count.json").unlink()  # As stored by an earlier version.
    assert_export_is_rejected(target, tmp_path, "no record of how many patients")

    unchanged_model = target.adapt(images, method="none")
    site = Site.open(sites.target_directory)
    assert "this site's patients" not in enforce_target_policy(site, list_lineage(site, unchanged_model)).reason


def test_fine_tuned_model_needs_enough_corrected_and_enough_adapted_patients(sites, target, ct_data, tmp_path):
    base_model = target.adapt(min((ct_data / "imagesTr").iterdir()), method=scale_classifier)
    for corrected_patient_count, message in ((3, "Model 3 .* only 3 patient"), (10, "Model 2 .* only 1 patient")):
        provenance = replace(
            base_model.provenance, base_model_number=base_model.number, corrected_patient_count=corrected_patient_count
        )
        files = base_model.read_files() | {"weights.safetensors": b"other weights"}
        Site.open(sites.target_directory).models.add_model(files, provenance)
        assert_export_is_rejected(target, tmp_path, message)


def test_target_applies_its_own_limit_to_the_source_audit(sites, target, tmp_path):
    manifest_path = target.model_in_use().folder / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    audit = {"attack": "weights", "auc": 0.65, "low": 0.6, "high": 0.69, "members": 400, "held_out": 100}
    manifest["terms"]["audit"] = [audit]
    manifest_path.write_text(json.dumps(manifest))
    (sites.target_directory / "site.toml").write_text("[policy]\nmax_audit_auc = 0.6\n")
    assert_export_is_rejected(target, tmp_path, "Privacy verdict: failed")


def test_one_member_cannot_export_a_federated_model(sites, tmp_path):
    record_path = sites.source.model_in_use().folder / "record.json"
    record_path.write_text(record_path.read_text().replace('"trained"', '"federated"'))
    assert_export_is_rejected(sites.source, tmp_path, "trained by a federation")
