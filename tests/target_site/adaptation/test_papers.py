"""The papers' presets, settings and analyses, and a user-defined method."""

import json
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import segbridge
from benchmarks import experiment, papers
from benchmarks.accuracy import create_experiment
from benchmarks.public_data import PUBLIC_DATASETS, convert_dataset
from segbridge import InputError, SiteError, TrainingError
from segbridge.demo.phantoms import generate_phantom
from shared.models.loading import load_model
from target_site.adaptation.methods.mixture_search import MixtureSearch
from tests.dicom_files import build_classic_series, save_series
from tests.helpers import COARSE_SCANNERS, invoke_cli, read_voxels, save_nifti

REPOSITORY_ROOT = Path(__file__).parents[3]


def load_weights(model):
    return load_file(model.folder / "weights.safetensors")


@pytest.mark.parametrize(
    ("preset", "method"),
    [
        ("ddfp-unet", ["bn"]),
        ("ddfp-deeplab", ["ddfp", "--set", "preadapt_teacher=false", "--set", "preadapt_student=false"]),
        ("sfuda-3d", ["gmm-swd"]),
    ],
)
def test_each_preset_trains_releases_adapts_and_predicts(sites, tmp_path, preset, method):
    voxels = np.random.default_rng(0).normal(100, 20, (24, 24, 1)).astype(np.float32)
    save_nifti(tmp_path / "data/images/a.nii", voxels)
    save_nifti(tmp_path / "data/labels/a.nii", (voxels > 110).astype(np.uint8))
    policy = sites.source_directory / "site.toml"
    policy.write_text(policy.read_text().replace("min_patients = 10", "min_patients = 1"))
    for arguments in (
        ["source", "train", sites.source_directory, tmp_path / "data", "--preset", preset, "--steps", 1],
        ["source", "release", sites.source_directory, "--to", "south", "--approved-by", "me", "--out", tmp_path / "b"],
        ["target", "fetch", sites.target_directory, tmp_path / "b"],
        ["target", "adapt", sites.target_directory, tmp_path / "data", "--method", *method, "--steps", 1],
        ["target", "predict", sites.target_directory, tmp_path / "data", tmp_path / "out"],
    ):
        invoke_cli(*arguments)
    assert read_voxels(tmp_path / "out/a.nii.gz").shape == voxels.shape


@pytest.mark.parametrize(
    ("method", "overrides"),
    [
        (
            "ddfp",
            "prompt=spatial prompt=domain prompt=none alpha=0.8 phase=false exponential=false start=ones start=random "
            "preadapt_teacher=false preadapt_student=false layers=all layers=none keep=0.9 ceiling=0.00001",
        ),
        ("gmm-swd", "trust=1 shape_weight=9 projections=7 reach=9 preadapt=false"),
    ],
)
def test_each_setting_changes_the_weights(target, mr_data, tmp_path, method, overrides, monkeypatch):
    monkeypatch.setattr("target_site.adaptation.methods.recalibration.recalibrate_batch_norm.__defaults__", (2,))
    base_settings = {"trust": 0.5, "points": 1024} if method == "gmm-swd" else {}
    results = {}
    for override in ("", *overrides.split()):
        settings = base_settings | dict([override.split("=")] if override else [])
        model = target.adapt(mr_data, method=method, steps=3, settings=settings)
        results[override] = model.read_files()["weights.safetensors"]
        load_model(target.model_in_use())
    assert [override for override, weights in results.items() if weights == results[""]] == [""]


def test_target_em_changes_the_search_query(target, mr_data, monkeypatch):
    """The weights may not change, because the search often selects the same mixture."""
    counts = []
    find_best_mixture = MixtureSearch.find_best_mixture

    def record_and_find(search, crop, *arguments, **options):
        counts[-1].append(crop.count)
        return find_best_mixture(search, crop, *arguments, **options)

    monkeypatch.setattr(MixtureSearch, "find_best_mixture", record_and_find)
    for target_em in (False, True):
        counts.append([])
        settings = {"trust": 0.5, "preadapt": False, "target_em": target_em}
        target.adapt(mr_data, method="gmm-swd", steps=1, settings=settings)
    predicted, fitted = np.array(counts)
    np.testing.assert_allclose(fitted.sum(1), predicted.sum(1))
    assert not np.allclose(fitted, predicted)


def test_command_line_settings_are_parsed_and_validated(target, sites, mr_data):
    adapt = ["target", "adapt", sites.target_directory, mr_data, "--method", "ddfp", "--steps", 1, "--json"]
    provenance = json.loads(invoke_cli(*adapt, "--set", "layers=1,", "--set", "loss-ratio=1,0,0"))["provenance"]
    assert provenance["settings"] == {"layers": [1], "loss_ratio": [1, 0, 0]}
    before, after = map(load_weights, target.models())
    assert {name.split(".")[2] for name in before if "conv" in name and not before[name].equal(after[name])} == {"1"}
    for settings, message in (({"alhpa": 1}, "no ddfp setting"), ({"alpha": 2}, "0 to 1"), ({"phase": "x"}, "boolean")):
        with pytest.raises(InputError, match=message):
            target.adapt(mr_data, method="ddfp", settings=settings)


def test_new_bank_settings_reuse_the_trained_weights(sites, ct_data, mr_data):
    stages = set()
    options = {"preset": "plain", "steps": 300, "dimensions": 2, "progress": lambda stage, *_: stages.add(stage)}
    model = sites.source.train(ct_data, settings={"components": 2, "cells": 1}, **options)
    assert "Training" not in stages
    assert model.read_files()["weights.safetensors"] == sites.source.models()[0].read_files()["weights.safetensors"]
    assert load_model(model).bank.weights.shape == (1, 2 * model.read_metadata().plan.class_count)
    sites.target.fetch(sites.source.release(to="south", approved_by="officer").path)
    assert sites.target.adapt(mr_data, method="gmm-swd", steps=2).number == 2


def test_documented_tent_example_changes_only_batch_norm_layers(target, sites, mr_data):
    page = (REPOSITORY_ROOT / "docs/python.md").read_text("utf-8")
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def tent" in code)
    script = example.replace('"SITE"', repr(str(sites.target_directory))).replace(
        '"IMAGES"', f"{str(mr_data)!r}, steps=3"
    )
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
    before, after = map(load_weights, target.models())
    changed_keys = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed_keys == {name for name in before if ".norm." in name}
    assert target.model_in_use().provenance.method == "custom tent"
    with pytest.raises(TrainingError, match="must return"):
        target.adapt(mr_data, method=lambda task: None)


def test_prompt_and_latent_figures_are_drawn(target, ct_data, mr_data, tmp_path):
    with pytest.raises(SiteError, match="has no prompt"):
        target.draw_prompt(mr_data, tmp_path / "prompt.png")
    target.adapt(mr_data, method="ddfp", steps=5)
    assert np.asarray(Image.open(target.draw_prompt(mr_data, tmp_path / "prompt.png"))).std() > 10
    clouds = target.draw_latents(mr_data, tmp_path / "latents.png", source_images=ct_data).clouds
    centroids = {
        name: np.array([cloud.points[cloud.classes == index].mean(axis=0) for index in range(2)])
        for name, cloud in clouds.items()
        if name in ("mixtures", "source")
    }
    class_distance = np.linalg.norm(np.diff(centroids["source"], axis=0))
    assert np.abs(centroids["source"] - centroids["mixtures"]).max() < 0.5 * class_distance
    assert len(clouds) == 4
    with pytest.raises(InputError, match=r"must end in \.png"):
        target.draw_prompt(mr_data, tmp_path / "scan.nii")


def test_comparison_pairs_cases_and_gives_the_exact_wilcoxon_p_value(tmp_path):
    for case in range(7):
        for directory, length in (("labels", 20), ("worse", 5 + case), ("better", 19)):
            save_nifti(tmp_path / directory / f"{case}.nii", (np.indices((30, 4, 4))[0] < length).astype(np.uint8))
    directories = [tmp_path / name for name in ("worse", "better", "labels")]
    result = segbridge.compare(*directories, labels={"$x^$": 1}, plot=tmp_path / "boxes.png")
    assert result.mean.first == pytest.approx([200 * length / (length + 20) for length in range(5, 12)])
    assert result.mean.p_value == pytest.approx(2 / 2**7)
    assert Image.open(tmp_path / "boxes.png").format == "PNG"
    assert "0.016" in invoke_cli("analyse", "compare", *directories)


def test_mm_whs_staging_maps_labels_to_the_four_paper_structures(tmp_path):
    values = np.array([0, 205, 420, 500, 820, 550], np.int16)
    for index in range(5):
        image, label_map, geometry = generate_phantom(COARSE_SCANNERS["ct"], np.random.default_rng(index))
        label_map[:2, :2, :2] = 5
        label_map[-2:, -2:, -2:] = 4
        save_nifti(tmp_path / f"MM-WHS/ct_train/ct_train_100{index}_image.nii.gz", image, geometry.affine)
        save_nifti(tmp_path / f"MM-WHS/ct_train/ct_train_100{index}_label.nii.gz", values[label_map], geometry.affine)
    convert_dataset(PUBLIC_DATASETS["mmwhs/ct"], tmp_path / "MM-WHS", tmp_path / "site", crop=False)
    summary = segbridge.check(tmp_path / "site")
    assert (summary.cases, summary.problems) == (4, ())
    assert [label.name for label in summary.labels] == ["aorta", "left_atrium", "left_ventricle", "myocardium"]
    (last,) = (tmp_path / "site").glob("labelsT?/*1004*")
    np.testing.assert_array_equal(nibabel.load(last).dataobj, np.array([0, 4, 2, 3, 1, 0])[label_map])


def test_paper_table_reads_the_first_cases_of_prepared_datasets(ct_data, tmp_path, monkeypatch, capsys):
    for modality, split, kind in product(("ct", "mr"), ("Tr", "Ts"), ("images", "labels")):
        shutil.copytree(ct_data / f"{kind}Tr", tmp_path / f"data/mmwhs/{modality}/{kind}{split}")
    monkeypatch.setitem(papers.TABLES, "plain", papers.PaperTable(("mmwhs/ct", "mmwhs/mr"), ("plain",), "gmm-swd"))
    file_counts = []

    def release_model(options, task, preset, methods):
        source = create_experiment(options, task.source, preset)
        file_counts.append(len(list(source.source_dataset.glob("*T?/*"))))
        return source.get_source_model()

    monkeypatch.setattr(papers, "evaluate_task", release_model)
    monkeypatch.setattr(
        experiment, "run_cli", lambda *arguments, **_: json.loads(invoke_cli(*arguments, "--json")) | {"seconds": 0}
    )
    arguments = ["papers", "plain", "--data", str(tmp_path / "data"), "--work", str(tmp_path), "--train-steps", "1"]
    monkeypatch.setattr(sys, "argv", [*arguments, "--cases", "2"])
    papers.main()
    assert file_counts == [8, 8]

    shutil.rmtree(tmp_path / "data/mmwhs/mr/labelsTs")
    with pytest.raises(SystemExit):
        papers.main()
    assert "has no labelsTs" in capsys.readouterr().err


def test_chaos_staging_aligns_labels_with_their_slices(tmp_path):
    image, _, geometry = generate_phantom(COARSE_SCANNERS["mr"], np.random.default_rng(0))
    case = tmp_path / "Train_Sets/MR/1/T2SPIR"
    threshold = np.median(image[image > image.mean()])
    save_series(case / "DICOM_anon", build_classic_series(image, geometry.affine))
    (case / "Ground").mkdir()
    for path in (case / "DICOM_anon").iterdir():
        mask_image = Image.fromarray((pydicom.dcmread(path).pixel_array > threshold).astype(np.uint8) * 189)
        mask_image.save(case / "Ground" / f"{path.stem}.png")
    convert_dataset(PUBLIC_DATASETS["abdomen/mr"], tmp_path, tmp_path / "site", crop=False)
    staged, labels = (read_voxels(tmp_path / f"site/{kind}Tr/chaos1.nii.gz") for kind in ("images", "labels"))
    np.testing.assert_array_equal(staged, read_voxels(save_nifti(tmp_path / "truth.nii", image, geometry.affine)))
    np.testing.assert_array_equal(labels, 3 * (staged > threshold))
