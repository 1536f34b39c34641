"""The default preset, with its auxiliary networks and its calibration, from training to the expected Dice."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

import segbridge
from segbridge.demo.phantoms import generate_phantom
from target_site.adaptation.methods import gmm_swd
from tests.helpers import COARSE_SCANNERS, save_nifti

NOISY_SCANNER = replace(COARSE_SCANNERS["ct"], noise_std=30, bias_field_strength=0.2)


def write_liver_dataset(root, scanner):
    for index in range(6):
        image, label_map, geometry = generate_phantom(scanner, np.random.default_rng(index))
        save_nifti(root / f"imagesTr/case{index}.nii.gz", image, geometry.affine)
        save_nifti(root / f"labelsTr/case{index}.nii.gz", (label_map == 1).astype(np.uint8), geometry.affine)
    return root


def measure_adaptation(target, data):
    """Return the true and the expected Dice, each by method."""
    dice = {}
    expected_dice = {}
    for method in ("none", "auto"):
        output_directory = data.with_name(f"{data.name}-{method}")
        target.adapt(data, method=method, steps=60)
        quality = target.predict(data, output_directory).quality
        dice[method] = segbridge.evaluate(output_directory, data / "labelsTr").mean.dice
        expected_dice[method] = fmean(case.expected_dice.value for case in quality.values())
    return dice, expected_dice


def test_auto_gains_dice_and_estimates_it(sites, ct_data, tmp_path, monkeypatch):
    sites.source.train(ct_data, labels={"liver": 1}, steps=200)
    sites.source.release(to="south", approved_by="privacy officer", out=tmp_path / "default.bundle")
    sites.target.fetch(tmp_path / "default.bundle")

    dice, expected_dice = measure_adaptation(sites.target, write_liver_dataset(tmp_path / "mr", COARSE_SCANNERS["mr"]))
    assert dice["auto"] > dice["none"]
    assert expected_dice["auto"] > expected_dice["none"]
    assert expected_dice == pytest.approx(dice, abs=20)

    data = write_liver_dataset(tmp_path / "noisy", NOISY_SCANNER)
    dice, expected_dice = measure_adaptation(sites.target, data)
    assert dice["auto"] >= max(dice["none"], 80)
    assert expected_dice == pytest.approx(dice, abs=20)

    def erase_first_structure(task, settings):
        network = task.source_network()
        network.classifier.bias.data[1] = -1000
        return network

    monkeypatch.setattr(gmm_swd, "align", erase_first_structure)
    candidates = sites.target.adapt(data, method="gmm-swd").provenance.candidates
    assert [(candidate.name, candidate.is_selected) for candidate in candidates] == [("none", True), ("gmm-swd", False)]
