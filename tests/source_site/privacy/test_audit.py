import json
import os

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import segbridge
from segbridge import InputError, PolicyError, SiteError
from shared.metrics.auc import compute_auc, compute_auc_interval
from shared.mixtures.bank import MixtureBank
from source_site.perturbation import perturb_mixture_bank
from source_site.privacy.membership_attacks import compute_likelihood_ratio_scores
from source_site.validation.hold_out import select_held_out_patients
from tests.helpers import run_cli, write_dataset


def test_auc_matches_sklearn_with_ties():
    member_scores, held_out_scores = np.random.default_rng(0).integers(6, size=(2, 30))
    assert compute_auc(member_scores + 1, held_out_scores) == pytest.approx(
        roc_auc_score([1] * 30 + [0] * 30, [*member_scores + 1, *held_out_scores])
    )


def test_auc_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    true_auc = 0.7602  # The AUC of two unit normal distributions whose means differ by 1.
    intervals = [
        compute_auc_interval(compute_auc(rng.normal(1, 1, 40), rng.normal(0, 1, 10)), 40, 10) for _ in range(1000)
    ]
    assert 930 <= sum(lower_bound <= true_auc <= upper_bound for lower_bound, upper_bound in intervals) <= 985
    assert compute_auc_interval(1.0, 24, 6)[0] < 0.9


def test_perturbation_reduces_likelihood_ratio_attack_auc():
    """Patient means vary by 0.2 voxel standard deviations, in 16 features of 3 classes."""
    rng = np.random.default_rng(0)
    exact_aucs = []
    perturbed_aucs = []
    for _ in range(40):
        patient_means = rng.normal(0, 0.2, (60, 3, 16))
        covariances = np.tile(np.eye(16), (1, 3, 1, 1))
        bank = MixtureBank(
            np.zeros((1, 3)), np.full((1, 3), 1 / 3), patient_means[None, :30].mean(1), covariances, np.full((1, 3), 30)
        )
        for aucs, released_bank in ((exact_aucs, bank), (perturbed_aucs, perturb_mixture_bank(bank))):
            scores = compute_likelihood_ratio_scores(patient_means.reshape(60, -1), released_bank.means.ravel())
            aucs.append(compute_auc(scores[:30], scores[30:]))
    assert np.mean(exact_aucs) > 0.8
    assert np.mean(perturbed_aucs) < 0.62


def test_default_hold_out_is_20_percent_from_30_patients():
    case_names = [f"case{index}" for index in range(35)]
    assert len(select_held_out_patients(case_names, [str(index % 30) for index in range(35)], (), seed=0)) == 6
    assert not select_held_out_patients(case_names, [str(index % 29) for index in range(35)], (), seed=0)
    assert select_held_out_patients(["a", "b", "c"], ["1", "1", "2"], ["b"], seed=0) == {"1"}
    with pytest.raises(InputError, match="no case 'z'"):
        select_held_out_patients(["a", "b"], ["1", "2"], ["z"], seed=0)


def test_release_and_inspect_report_missing_audit(sites):
    release_result = run_cli("source", "release", sites.source_directory, "--to", "south", "--approved-by", "officer")
    for result in (release_result, run_cli("inspect", sites.bundle)):
        assert "No membership audit was possible" in result.stdout
        assert "Privacy verdict: not audited." in result.stdout
        assert "source validate" in result.stdout


@pytest.fixture(scope="module")
def thirty_patient_data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("thirty"), "ct", 30)


def test_release_contains_audit_and_site_retains_patient_record(sites, thirty_patient_data):
    assert sites.source.train(thirty_patient_data, steps=10).provenance.case_count == 24
    (sites.source_directory / "site.toml").write_text("[policy]\nmax_audit_auc = 0.99\n")
    release = sites.source.release(to="south", approved_by="officer")
    inspection = segbridge.inspect(release.path)
    assert inspection.verdict == release.verdict
    assert inspection.verdict.max_audit_auc == 0.99
    assert sites.source.log().entries[-1].details["verdict"] == release.verdict.outcome
    network_attacks = ("weights", "auxiliary-a", "auxiliary-b", "all-networks", "network-contrast")
    assert [(result.attack, result.member_count, result.held_out_count) for result in inspection.terms.audit] == [
        (attack, 24, 6) for attack in (*network_attacks, "bank-means", "bank-nearest", "statistics")
    ]
    assert inspection.model.cohort.patient_count == 24
    patients = json.loads((release.path.parent / "patients.json").read_text())["patients"]
    assert sum(not patient["held_out"] for patient in patients) == 24
    assert "95% interval" in run_cli("inspect", release.path).stdout
    assert inspection.model.held_out_dice is None  # Six patients are too few to pool.


def test_model_card_dice_matches_evaluation_of_held_out_cases(sites, thirty_patient_data, tmp_path):
    case_names = [f"case{index}" for index in range(20, 30)]
    sites.source.train(thirty_patient_data, preset="plain", steps=150, hold_out=case_names)
    (sites.source_directory / "site.toml").write_text("[policy]\nmax_audit_auc = 1\n")
    bundle = sites.source.release(to="south", approved_by="officer", intended_use="Volumes,\nfor a study.").path
    sites.target.fetch(bundle)
    sites.target.predict(thirty_patient_data, tmp_path / "predictions")
    scores = segbridge.evaluate(tmp_path / "predictions", thirty_patient_data / "labelsTr").cases
    inspection = segbridge.inspect(bundle)
    expected_dice = np.mean([scores[name]["label_1"].dice for name in case_names])
    assert inspection.model.held_out_dice.structure_dice[0] == pytest.approx(expected_dice, abs=1.5)
    assert inspection.model_card.held_out_dice.startswith(
        f"label_1 {inspection.model.held_out_dice.structure_dice[0]}, "
    )
    assert inspection.model_card.cohort == "20 patients. Approved by north."
    assert inspection.model_card.intended_use == "Volumes, for a study."
    with pytest.raises(InputError, match="limits"):
        sites.source.release(to="south", approved_by="officer", limits="\x1b[2J")


def test_per_crop_bank_is_rejected_by_policy_and_audit_and_highlighted_by_inspect(sites, thirty_patient_data):
    sites.source.train(thirty_patient_data, preset="plain", steps=30, bank="per-crop")
    with pytest.raises(PolicyError, match="allow_per_crop_bank"):
        sites.source.release(to="south", approved_by="officer")
    (sites.source_directory / "site.toml").write_text("[policy]\nallow_per_crop_bank = true\n")
    with pytest.raises(PolicyError, match=r"bank-nearest \(AUC 1\.00"):
        sites.source.release(to="south", approved_by="officer")
    assert len(sites.source.releases()) == 1

    (sites.source_directory / "site.toml").write_text("[policy]\nallow_per_crop_bank = true\nmax_audit_auc = 1\n")
    bundle = sites.source.release(to="south", approved_by="officer").path
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment |= {"FORCE_COLOR": "1", "TERM": "xterm"}
    assert "\x1b[1;31mPER-CROP BANK" in run_cli("inspect", bundle, env=environment).stdout


def test_release_rejects_files_modified_after_audit(sites):
    metadata_path = sites.source_directory / "models/0001/model.json"
    metadata_path.write_text(metadata_path.read_text().replace("label_1", "a patient's name"))
    with pytest.raises(SiteError, match="changed since they were trained"):
        sites.source.release(to="south", approved_by="officer")
