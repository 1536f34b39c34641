"""Readers' decisions and corrections in the report."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from typer.testing import CliRunner

import segbridge
from segbridge.cli.app import app
from target_site.corrections.schema import Coverage
from target_site.jobs.migration import open_job_store
from target_site.report.writer import read_report, write_report
from target_site.service.destinations.outbox import Outbox
from tests.dicom_files import build_classic_series, save_series
from tests.helpers import save_nifti
from tests.target_site.report.helpers import find_case, read_csv_rows


@pytest.mark.parametrize(
    ("statuses", "model_number", "expected_status", "needs_review"),
    [
        (["accepted"], 2, "accepted", False),
        (["accepted"], 1, "corrected", False),  # The accepted mask is not the result that the report shows.
        (["accepted", "edited"], 2, "accepted", False),
        (["edited"], 2, "draft", True),
        (["pending"], 2, "pending", True),
        (["accepted", "rejected"], 2, "rejected", True),
        (["rejected"], 1, None, True),
        (["pending", "rejected"], 2, None, True),
    ],
)
def test_status_follows_the_history(results, statuses, model_number, expected_status, needs_review):
    for status in statuses:
        results.add_revision("noise", status, model_number=model_number)
    case = find_case(results.refresh_report(), "noise")
    assert (case.review and case.review.status, case.needs_review) == (expected_status, needs_review)


def test_partial_correction_has_volumes_only_for_whole_structures(results):
    labels = results.read_labels("labels", "b9")
    results.add_revision("b9", "accepted", labels, Coverage(structures=("label_2",)))
    expected_volumes_ml = {"label_2": results.compute_volume_ml(labels == 2)}
    assert find_case(results.refresh_report(), "b9").review.volumes_ml == pytest.approx(expected_volumes_ml, abs=0.01)
    results.add_revision("b9", "accepted", labels, Coverage(slice_indices=(5,)))
    review = find_case(results.refresh_report(), "b9").review
    assert (review.is_partial, review.volumes_ml) == (True, {})


def test_file_edited_in_place_stays_in_the_report_with_its_own_volumes(results):
    path = results.output_directory / "b9.nii.gz"
    labels = results.read_labels("labels", "b9")
    labels[:10] = 0
    affine = nibabel.load(path).affine
    nibabel.save(nibabel.Nifti1Image(labels, affine).as_reoriented([[1, -1], [0, 1], [2, -1]]), path)
    save_nifti(results.output_directory / "foreign.nii.gz", labels, affine)
    save_nifti(results.output_directory / "b10.nii.gz", labels[1:], affine)
    (results.output_directory / "noise.nii.gz").write_bytes(b"damaged")
    arguments = ["target", "report", str(results.site.root), str(results.output_directory), "--json"]
    assert json.loads(CliRunner().invoke(app, arguments).stdout) == {"report": str(path.with_name("report.html"))}
    report = read_report(results.output_directory)
    rows = {row["case"]: row for row in read_csv_rows(results.output_directory)}
    assert "foreign" not in rows
    assert float(rows["b9"]["label_1_ml_corrected"]) == pytest.approx(results.compute_volume_ml(labels == 1), abs=0.01)
    assert [rows[name]["review_status"] for name in ("b9", "b10", "noise")] == ["edited"] * 3
    assert rows["b10"]["label_1_ml_corrected"] == rows["noise"]["label_1_ml_corrected"] == ""
    assert all(plane.corrected_overlay_uri for plane in find_case(report, "b9").planes)
    assert not (results.output_directory / "earlier").exists()


@pytest.mark.parametrize("output_format", ["dicom-seg", "rtstruct"])
def test_dicom_result_is_scored_before_adaptation_and_measured_after_an_edit(results, output_format):
    scan = nibabel.load(results.root / "images/b9.nii.gz")
    series_path = save_series(results.root / "series/b9", build_classic_series(np.asarray(scan.dataobj), scan.affine))
    path = results.target.predict(series_path, results.root / "dicom", format=output_format).files["b9"]
    (results.root / "references").mkdir()
    (results.root / "labels/b9.nii.gz").rename(results.root / "references/b9.nii.gz")
    for directory in (results.output_directory, path.parent):
        segbridge.evaluate(directory, results.root / "references", report=True)
    path.write_bytes(path.read_bytes().replace(b"segbridge", b"my editor"))
    results.target.refresh_report(path.parent)
    (case,) = read_report(path.parent).cases
    expected_dice = find_case(read_report(results.output_directory), "b9").baseline_dice
    assert len(expected_dice) == 4
    assert case.baseline_dice == pytest.approx(expected_dice)
    assert case.review.volumes_ml == pytest.approx(case.quality.volumes_ml, abs=0.01)


def test_report_of_another_site_is_not_refreshed(results):
    report = read_report(results.output_directory)
    provenance = replace(report.provenance, job_id="0" * 32)
    write_report(report.model_copy(update={"provenance": provenance}), results.output_directory)
    with pytest.raises(segbridge.InputError, match="another site"):
        results.refresh_report()


def test_report_is_rewritten_when_the_viewer_closes(results):
    with results.target.review(results.output_directory):
        results.add_revision("b9", "rejected")
    assert find_case(read_report(results.output_directory), "b9").review.status == "rejected"


def test_outbox_report_is_rewritten_after_a_decision(results):
    with open_job_store(results.site) as store:
        outbox = Outbox(results.site, store, results.output_directory)
        outbox.prepare_directory(results.site.models.get_model(2))
        results.add_revision("b9", "rejected")
        outbox.update_report(force=True)
    assert find_case(read_report(results.output_directory), "b9").review.status == "rejected"
