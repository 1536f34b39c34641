from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import segbridge
from shared.models.loading import load_model
from shared.training.loop import RunContext
from target_site.adaptation.evaluator import ModelEvaluator
from target_site.adaptation.methods import auto, self_training
from target_site.adaptation.task import AdaptationResult, Task
from tests.helpers import CPU_FLOAT32_CONTEXT, run_cli, save_nifti


def get_selected_name(model):
    (candidate,) = (candidate for candidate in model.provenance.candidates if candidate.is_selected)
    return candidate.name


def list_candidate_names(model):
    return [candidate.name for candidate in model.provenance.candidates]


def test_confident_collapsed_model_is_not_selected(target, ct_data, monkeypatch):
    def create_collapsed_network(task, teacher):
        network = teacher.copy()
        with torch.no_grad():
            network.classifier.bias[1] = 1000
        return AdaptationResult(network)

    monkeypatch.setattr(self_training, "self_train", create_collapsed_network)
    model = target.adapt(ct_data, steps=2)
    assert model.provenance.candidates[-1].name.endswith("self-training")
    assert "self-training" not in get_selected_name(model)


@pytest.mark.parametrize(
    ("scores", "expected_cases"),
    [([90, 40, 80, 85], "acd"), ([90, 89, 89.5, 91], "abcd"), ([np.nan, 9, 50, 70], "acd")],
)
def test_self_training_excludes_low_scoring_cases_and_keeps_ties(scores, expected_cases):
    assert self_training.select_top_scoring_cases("abcd", np.array(scores), 0.5) == list(expected_cases)


def test_auto_preserves_dice_without_domain_shift(target, ct_data, tmp_path):
    dice = []
    for method in ("none", "auto"):
        target.adapt(ct_data, method=method, steps=15)
        target.predict(ct_data, tmp_path / method)
        dice.append(segbridge.evaluate(tmp_path / method, ct_data / "labelsTr").mean.dice)
    assert dice[1] >= dice[0] - 0.5


def test_auto_tries_alignment_only_under_domain_shift(target, ct_data, mr_data):
    assert list_candidate_names(target.adapt(ct_data, steps=1))[:2] == ["none", "self-training"]
    assert "ddfp" in list_candidate_names(target.adapt(mr_data, steps=1))


@pytest.mark.parametrize(("auxiliary_score", "expected_name"), [(40, "none"), (10, "gmm-swd")])
def test_auxiliary_networks_judge_alignment_unless_they_have_failed(
    target, tmp_path, monkeypatch, auxiliary_score, expected_name
):
    """GMM-SWD's result is more consistent under perturbation, and agrees no better with the auxiliary networks."""

    def compute_sample_scores(evaluator, model_name):
        if evaluator._task.source.auxiliary_networks:
            return auxiliary_score + np.arange(4.0)
        return np.arange(4.0) + (70 if model_name.endswith("gmm-swd") else 51)

    monkeypatch.setattr(ModelEvaluator, "compute_sample_scores", compute_sample_scores)
    monkeypatch.setattr(auto.recalibration, "recalibrate_batch_norm", Task.source_network)
    monkeypatch.setattr(auto.ddfp, "adapt", lambda task, settings: AdaptationResult(task.source_network()))
    monkeypatch.setattr(auto.gmm_swd, "align", Task.source_network)
    monkeypatch.setattr(self_training, "self_train", lambda task, teacher: AdaptationResult(teacher))
    model = load_model(target.models()[0])
    task = Task(replace(model, auxiliary_networks=(model.network,)), [], RunContext(CPU_FLOAT32_CONTEXT, tmp_path))
    (selected,) = (candidate for candidate in auto.adapt(task).candidates if candidate.is_selected)
    assert selected.name == expected_name


def test_auto_skips_alignment_when_baseline_score_exceeds_the_setting(target, mr_data):
    assert "ddfp" not in list_candidate_names(target.adapt(mr_data, steps=1, settings={"alignment_below": 0}))


def test_implausible_scans_give_a_warning_and_the_unadapted_model(target, sites, tmp_path):
    for index in range(2):
        blobs = ndimage.gaussian_filter(np.random.default_rng(index).normal(size=(40, 32, 14)), 1)
        save_nifti(tmp_path / f"other/{index}.nii", blobs.astype(np.float32), np.diag([7.5, 7.5, 14, 1]))
    result = run_cli("target", "adapt", sites.target_directory, tmp_path / "other", "--steps", 10)
    assert "WARNING: no candidate" in result.stderr
    fetched_model, adapted_model = target.models()
    assert adapted_model.read_files() == fetched_model.read_files()


def test_auto_accepts_a_single_scan(target, mr_data):
    assert target.adapt(next((mr_data / "imagesTr").iterdir()), steps=5).provenance.case_count == 1


def test_manually_activated_model_is_used_until_a_newer_one_is_added(target, sites, mr_data, tmp_path):
    target.adapt(mr_data, method="bn", steps=1)
    assert run_cli("use", sites.target_directory, 1).returncode == 0
    assert target.predict(mr_data, tmp_path / "out").model == 1
    target.adapt(mr_data, method="none")
    assert target.model_in_use().number == 3
