"""`source validate` and `source predict`, from a dataset to a released model card."""

import json
import shutil

import numpy as np
import pytest

import segbridge
from segbridge import InputError, PolicyError, SiteError, Source
from tests.conftest import Sites
from tests.helpers import invoke_cli, read_voxels, write_dataset

RECIPE = {"preset": "plain", "steps": 12, "dimensions": 2, "device": "cpu"}
RECIPE_FLAGS = [argument for name, value in RECIPE.items() for argument in (f"--{name}", str(value))]


@pytest.fixture(scope="module")
def dataset_path(session_directory_factory):
    """Four patients. The first has two cases, and one case name is markup."""

    def populate(root):
        write_dataset(root, "ct", 4, name="planted")
        shutil.copy(root / "imagesTr/planted00_0000.nii.gz", root / "imagesTr/<b>copy_0000.nii.gz")
        shutil.copy(root / "labelsTr/planted00.nii.gz", root / "labelsTr/<b>copy.nii.gz")

    return session_directory_factory("four-patients", populate)


@pytest.fixture(scope="module")
def original_validated_sites(session_directory_factory, dataset_path):
    """Paired sites. The source has validated `RECIPE` in two folds, and has then trained it."""

    def populate(root):
        source = Source.init(root / "source", name="north")
        target = segbridge.Target.init(root / "target", name="south")
        source.trust(target.card_path)
        target.trust(source.card_path)
        (root / "source/site.toml").write_text("[policy]\nmin_patients = 4\n")
        assert source.validate(dataset_path, folds=2, **RECIPE).models == ()
        source.train(dataset_path, **RECIPE)

    return session_directory_factory("validated-sites", populate)


@pytest.fixture
def validated_sites(original_validated_sites, tmp_path):
    return Sites(shutil.copytree(original_validated_sites, tmp_path / "sites"))


def test_fold_metrics_equal_those_of_train_predict_and_evaluate(validated_sites, dataset_path, tmp_path):
    source = validated_sites.source
    result = source.validate(dataset_path, folds=2, **RECIPE)
    assert sorted(len(patient.case_names) for patient in result.patients) == [1, 1, 1, 2]
    case_names = [name for patient in result.patients if patient.fold_number == 2 for name in patient.case_names]
    hold_out_flags = [argument for name in case_names for argument in ("--hold-out", name)]
    output = invoke_cli(
        "source", "train", validated_sites.source_directory, dataset_path, *RECIPE_FLAGS, *hold_out_flags
    )
    invoke_cli("source", "predict", validated_sites.source_directory, dataset_path, tmp_path / "out")
    evaluation = segbridge.evaluate(tmp_path / "out", dataset_path / "labelsTr", report=True)
    assert evaluation.mean.dice > 5
    for name in case_names:
        assert result.evaluation.cases[name] == evaluation.cases[name]
    assert "It was trained at this site." in (tmp_path / "out/report.html").read_text()
    liver_dice = round(source.model_in_use().provenance.metrics["held_out_dice/label_1"])
    assert "held-out Dice, 2 patient(s)" in output
    assert ["label_1", str(liver_dice)] in [line.split() for line in output.splitlines()]

    unmatched = segbridge.inspect(release_with_policy(validated_sites, "min_patients = 2\nmax_audit_auc = 1"))
    assert unmatched.terms.cross_validated_dice is None
    assert unmatched.terms.audit[0].fold_count is None


def release_with_policy(sites, policy):
    (sites.source_directory / "site.toml").write_text(f"[policy]\n{policy}\n")
    return sites.source.release(to="south", approved_by="officer").path


def test_release_states_the_pooled_dice_and_the_audit(validated_sites, dataset_path):
    result = validated_sites.source.validate(dataset_path, folds=2, **RECIPE)
    bundle = release_with_policy(validated_sites, "min_patients = 4\nmax_audit_auc = 1")
    inspection = segbridge.inspect(bundle)
    liver_dice = np.mean([result.evaluation.cases[f"planted0{index}"]["label_1"].dice for index in range(4)])
    assert inspection.model_card.held_out_dice.startswith(f"label_1 {round(liver_dice)}, ")
    assert "2-fold cross-validation on 4 " in inspection.model_card.held_out_dice
    assert result.models == (1,)
    assert inspection.terms.audit == result.audit
    assert {(entry.member_count, entry.held_out_count, entry.fold_count) for entry in result.audit} == {(4, 4, 2)}
    assert b"planted" not in bundle.read_bytes()
    assert validated_sites.target.fetch(bundle).terms == inspection.terms


def test_release_is_refused_if_the_validation_failed_or_is_damaged(validated_sites):
    (record_path,) = validated_sites.source_directory.glob("validations/*/*/validation.json")
    record = json.loads(record_path.read_text())
    record["audit"][0] |= {"auc": 0.9, "low": 0.6, "high": 1.0}
    record_path.write_text(json.dumps(record))
    with pytest.raises(PolicyError, match=r"weights \(AUC 0\.90"):
        validated_sites.source.release(to="south", approved_by="officer")
    record_path.write_text("{")
    with pytest.raises(SiteError, match=r"validation\.json is not valid"):
        validated_sites.source.release(to="south", approved_by="officer")


def test_interrupted_validation_resumes_with_the_same_result(validated_sites, dataset_path):
    source = validated_sites.source
    stages = []

    def interrupt_second_fold(stage, completed_count, total_count):
        if stage == "Fold 2/2: Scoring":
            raise KeyboardInterrupt

    expected = source.validate(dataset_path, folds=2, progress=lambda stage, *_: stages.append(stage), **RECIPE)
    assert not any(stage.startswith("Fold") for stage in stages)
    shutil.rmtree(validated_sites.source_directory / "validations")
    with pytest.raises(KeyboardInterrupt):
        source.validate(dataset_path, folds=2, progress=interrupt_second_fold, **RECIPE)
    reports = []
    assert source.validate(dataset_path, folds=2, progress=lambda *report: reports.append(report), **RECIPE) == expected
    assert not any(stage.startswith("Fold 1") for stage, _, _ in reports)
    assert {count for stage, count, _ in reports if stage == "Fold 2/2: Training"} == {RECIPE["steps"]}
    assert not list((validated_sites.source_directory / "work").iterdir())


def test_command_prints_the_result_and_its_page_shows_the_worst_cases(validated_sites, dataset_path):
    arguments = ("source", "validate", validated_sites.source_directory, dataset_path, "--folds", 2, *RECIPE_FLAGS)
    result = json.loads(invoke_cli(*arguments, "--json"))
    output = invoke_cli(*arguments)
    assert f"{result['evaluation']['mean']['nsd']:.1f} (" in output
    assert f"Privacy verdict: {result['verdict']['outcome']}." in output
    cases = result["evaluation"]["cases"]
    mean_dice = [np.mean([scores["dice"] for scores in cases[name].values()]) for name in result["worst_cases"]]
    assert len(mean_dice) == 5
    assert mean_dice == sorted(mean_dice)
    page = next(validated_sites.source_directory.rglob("validation.html")).read_text()
    assert page.count('src="data:image/png') == 5
    assert "&lt;b&gt;copy" in page
    assert "<b>" not in page


def test_invalid_requests_are_rejected(validated_sites, dataset_path, tmp_path):
    source = validated_sites.source
    with pytest.raises(InputError, match="folds must be 2 or more, got 1"):
        source.validate(dataset_path, folds=1)
    with pytest.raises(InputError, match="at most the number of patients, 3, got 4"):
        source.validate(dataset_path, folds=4, hold_out=["planted01"], **RECIPE)
    with pytest.raises(SiteError, match="segbridge source train"):
        Source.init(tmp_path / "empty", name="empty").predict(dataset_path, tmp_path / "out")


def test_source_and_target_predict_the_same_labels(sites, ct_data, tmp_path):
    scan_path = next((ct_data / "imagesTr").iterdir())
    sites.target.fetch(sites.bundle)
    (expected_path,) = sites.target.predict(scan_path, tmp_path / "target").files.values()
    (actual_path,) = sites.source.predict(scan_path, tmp_path / "source").files.values()
    assert read_voxels(expected_path).any()
    np.testing.assert_array_equal(read_voxels(actual_path), read_voxels(expected_path))
