"""The attacks on a model with auxiliary networks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from protocol.bundle.manifest import AuditResult
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.metrics.auc import compute_auc
from shared.models.model import Model
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, save_array
from shared.runtime.progress import ignore_progress
from shared.training.loop import RunContext
from source_site.mixtures.fitting import fit_pooled_bank
from source_site.privacy.membership_attacks import compute_attack_scores, compute_confidence_scores
from source_site.training.cohort_statistics import measure_cohort
from tests.helpers import CPU_FLOAT32_CONTEXT, create_block_case, create_tiny_plan


def test_each_auxiliary_network_is_scored_on_the_annotated_voxels(tmp_path):
    plan = create_tiny_plan()
    cases = [create_block_case(tmp_path, f"case{seed}", shape=(6, 16, 20), seed=seed) for seed in range(3)]
    targets = np.array(cases[0].load_targets())
    targets[:3] = IGNORED_CLASS
    cases[0] = cases[0].attach_label_map(save_array(tmp_path / "partial.npy", targets))
    names = [case.name for case in cases]
    network = Segmenter(plan).eval()
    coarse_plan = create_tiny_plan(3, preprocessing=replace(plan.preprocessing, spacing=(4.0, 4.0, 4.0)))
    auxiliary_networks = (Segmenter(plan, seed=1).eval(), Segmenter(coarse_plan).eval())
    bank = fit_pooled_bank(network, cases, names, RunContext(CPU_FLOAT32_CONTEXT, tmp_path), min_patient_count=1)
    model = Model(network, measure_cohort(cases, names, plan, min_patient_count=1), bank, auxiliary_networks)
    scores = compute_attack_scores(model, cases, names, CPU_FLOAT32_CONTEXT, ignore_progress)["case0"]

    assert list(scores)[:5] == ["weights", "auxiliary-a", "auxiliary-b", "all-networks", "network-contrast"]
    for attack in scores:  # The manifest accepts each name.
        AuditResult(attack=attack, auc=1, auc_lower_bound=1, auc_upper_bound=1, member_count=1, held_out_count=1)
    predictor = SlidingWindowPredictor(auxiliary_networks[0], CPU_FLOAT32_CONTEXT)
    probabilities = torch.cat(list(predictor.iterate_probability_slabs(cases[0].load_image(), 2.0)), dim=1).numpy()
    expected = np.mean([probabilities[index][targets == index].mean() for index in range(3)])
    assert scores["auxiliary-a"] == pytest.approx(expected, abs=2e-4)


def test_combined_attacks_find_leakage_that_each_network_alone_hides():
    rng = np.random.default_rng(0)
    is_member = np.arange(400) < 200

    def compute_aucs(confidences):
        scores = compute_confidence_scores(confidences.tolist())
        return {attack: compute_auc(values[:200], values[200:]) for attack, values in scores.items()}

    independent_leaks = compute_aucs(rng.normal(size=(4, 400)) + 0.6 * is_member)
    assert independent_leaks["all-networks"] > 0.75 > independent_leaks["weights"]
    confidences = rng.normal(0, 5, 400) + rng.normal(0, 0.3, (3, 400))  # A patient's difficulty dominates.
    confidences[0] += is_member
    one_leak = compute_aucs(confidences)
    assert one_leak["network-contrast"] > 0.9
    assert one_leak["weights"] < 0.62
    assert list(compute_confidence_scores([[0.1, 0.2]])) == ["weights"]
