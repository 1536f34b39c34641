"""The loop through the API: suggest, import, fine-tune, predict, and a new release."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from segbridge import InputError, SiteError
from shared.datasets.discovery import find_dataset
from shared.metrics.evaluation import evaluate_predictions
from shared.models.patient_count import read_patient_count
from shared.runtime.progress import ignore_progress
from target_site.corrections.store import CorrectionStore, Prediction
from target_site.jobs.store import JobStore
from target_site.prediction.output_registry import parse_output_record
from tests.helpers import invoke_cli, write_dataset
from tests.target_site.corrections.test_recalibration import QUALITY
from tests.target_site.corrections.test_store import ReviewedScan

STEP_COUNT = 10


def copy_labels(dataset, directory, names):
    directory.mkdir(exist_ok=True)
    for name in names:
        shutil.copy(dataset / f"labelsTr/{name}.nii.gz", directory)
    return directory


def test_suggested_corrections_improve_other_cases_and_are_applied_to_a_new_release(sites, target, tmp_path):
    dataset = write_dataset(tmp_path / "mr", "mr", 5)
    site = sites.target_directory

    def score_other_cases(output_name):
        target.predict(dataset, tmp_path / output_name)
        cases = evaluate_predictions(tmp_path / output_name, dataset / "labelsTr", None, ignore_progress).cases
        return np.mean([metrics.dice for name in cases.keys() - names for metrics in cases[name].values()])

    names = [case["name"] for case in json.loads(invoke_cli("target", "suggest", site, dataset, "--json"))["cases"]]
    dice_before = score_other_cases("before")
    labels = copy_labels(dataset, tmp_path / "labels", names)

    output = invoke_cli("target", "finetune", site, "--corrections", labels, "--reader", "A", "--steps", STEP_COUNT)

    model = target.models()[-1]
    assert "Model 2 is in use: model 1, fine-tuned on 3 corrected case(s) of 3 patient(s)" in " ".join(output.split())
    assert score_other_cases("after") > dice_before + 5
    assert (model.provenance.corrected_patient_count, read_patient_count(model)) == (3, 3)
    assert target.finetune(corrections=labels, steps=STEP_COUNT).model == model
    assert {case.name for case in target.suggest(count=9).cases}.isdisjoint(names)
    reference = evaluate_predictions(tmp_path / "before", labels, None, ignore_progress)
    accuracy = target.get_status().verified_accuracy
    assert (accuracy.model_number, accuracy.selection_counts) == (1, {"suggested": 3})
    assert accuracy.mean_dice == pytest.approx(reference.mean.dice, abs=0.01)
    assert "Verified accuracy: Model 1 has a Dice of" in invoke_cli("target", "status", site)

    target.reject_correction(names[0], reader="A")
    sites.source.release(to="south", approved_by="privacy officer", out=tmp_path / "second.bundle")
    release = target.fetch(tmp_path / "second.bundle").model
    reapplied = target.adapt(dataset, method="none", steps=STEP_COUNT)
    assert reapplied.provenance.parent_model_number == release.number
    assert reapplied.provenance.corrected_patient_count == 2
    assert target.adapt(dataset, method="none", steps=STEP_COUNT) == reapplied == target.models()[-1]


def test_corrections_that_contradict_each_other_are_rejected(target, ct_data, tmp_path):
    labels = copy_labels(ct_data, tmp_path / "labels", ["PLANTED-ID-00", "PLANTED-ID-01"])
    image = nibabel.load(labels / "PLANTED-ID-01.nii.gz")
    voxels = np.asarray(image.dataobj)
    swapped = np.where(voxels > 0, voxels % voxels.max() + 1, 0).astype(np.uint8)
    target.import_corrections(labels, ct_data)
    nibabel.save(nibabel.Nifti1Image(swapped, image.affine), labels / "PLANTED-ID-01.nii.gz")

    result = target.finetune(
        corrections=labels / "PLANTED-ID-01.nii.gz",
        images=ct_data / "imagesTr/PLANTED-ID-01_0000.nii.gz",
        steps=STEP_COUNT,
    )

    assert result.model is None
    assert result.held_out_dice["corrections-only"] < result.held_out_dice["base"] + 0.1
    assert len(target.models()) == 1


def test_one_case_with_some_slices_of_one_structure_is_enough_to_run(target, mr_data, tmp_path):
    image = nibabel.load(mr_data / "labelsTr/case00.nii.gz")
    voxels = (np.asarray(image.dataobj) == 1).astype(np.uint8)
    voxels[..., ::2] = 0
    nibabel.save(nibabel.Nifti1Image(voxels, image.affine), tmp_path / "case00.nii.gz")

    result = target.finetune(mr_data, corrections=tmp_path / "case00.nii.gz", sparse_slices=True, steps=STEP_COUNT)

    (summary,) = target.list_corrections()
    assert len(summary.structures) == len(summary.dice) == 1
    assert result.held_out_dice["consensus"] > result.held_out_dice["base"]
    assert result.model.provenance.corrected_patient_count == 1


def test_unedited_results_are_never_reference_labels(target, mr_data, tmp_path):
    output_directory = tmp_path / "data/labelsTr"
    shutil.copytree(mr_data / "imagesTr", tmp_path / "data/imagesTr")
    target.predict(mr_data, output_directory)
    with pytest.raises(InputError, match="own unedited results"):
        target.finetune(corrections=output_directory)
    image = nibabel.load(output_directory / "case01.nii.gz")
    voxels = np.asarray(image.dataobj).copy()
    nibabel.save(
        nibabel.Nifti1Image(voxels.astype(np.float32), image.affine, image.header), output_directory / "case01.nii.gz"
    )
    assert len(find_dataset(tmp_path / "data").problems) == 4
    voxels[0, 0, 0] = 1
    nibabel.save(nibabel.Nifti1Image(voxels, image.affine, image.header), output_directory / "case01.nii.gz")

    result = target.import_corrections(output_directory, reader="A")

    assert [summary.case for summary in result.corrections] == ["case01"]
    assert "3 file(s) such as case00.nii.gz" in result.skipped[0]
    assert [case.name for case in find_dataset(tmp_path / "data").cases] == ["case01"]


def test_decisions_by_command_and_purge(sites, target, mr_data, tmp_path):
    site = sites.target_directory
    with pytest.raises(InputError, match="no accepted correction"):
        target.finetune(mr_data)
    labels = copy_labels(mr_data, tmp_path / "labels", ["case00", "case01"])
    shutil.copy(labels / "case00.nii.gz", labels / "unknown.nii.gz")
    result = target.import_corrections(labels, mr_data, reader="A")
    assert result.problems == ("unknown.nii.gz matches no scan. Name it after its case, or give IMAGES.",)

    invoke_cli("target", "corrections", "reject", site, "case00", "--reader", "B")
    assert [revision.case_name for revision in CorrectionStore(site).list_accepted_revisions()] == ["case01"]
    with pytest.raises(SiteError, match="at revision 2, expected 1"):
        target.accept_correction("case00", reader="C", revision=1)
    invoke_cli("target", "corrections", "accept", site, result.corrections[0].id, "--reader", "C")
    invoke_cli("target", "corrections", "delete", site, "case01")
    (summary,) = json.loads(invoke_cli("target", "corrections", "list", site, "--json"))["corrections"]
    assert (summary["case"], summary["status"], summary["reader"]) == ("case00", "accepted", "C")
    assert target.purge(older_than_days=1, include_corrections=True).correction_count == 0
    assert "Kept 1 scan(s)" in invoke_cli("target", "purge", site, "--older-than", 0)
    assert len(CorrectionStore(site).list_accepted_revisions()) == 1
    assert "1 corrected scan(s)" in invoke_cli("target", "purge", site, "--older-than", 0, "--include-corrections")
    assert not target.list_corrections()


def test_predict_recalibrates_the_expected_dice_of_an_existing_result(sites, target, mr_data, tmp_path):
    scan_path = mr_data / "imagesTr/case00_0000.nii.gz"
    target.predict(scan_path, tmp_path / "out")
    with JobStore(sites.target_directory) as jobs:
        (job,) = jobs.list_jobs()
        record = parse_output_record(job).model_copy(update={"quality": QUALITY})
        jobs.update_job(job.id, record=record.model_dump_json())
    reviewed = ReviewedScan(tmp_path, CorrectionStore(sites.target_directory))
    reviewed.add(liver_row_count=6, prediction=Prediction(reviewed.build_label_map(), 1, QUALITY))

    for _ in range(2):
        (quality,) = target.predict(scan_path, tmp_path / "out").quality.values()
        assert quality.expected_dice.value == 80 + (90 - 80) / 4
