import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

import segbridge
from segbridge import InputError, SiteError


def load_weights(model):
    return load_file(model.folder / "weights.safetensors")


def find_changed_keys(before, after):
    return {name for name in after if name not in before or not torch.equal(before[name], after[name])}


def compute_dice(target, dataset_directory, output_directory, model=None):
    target.predict(dataset_directory, output_directory, model=model)
    return segbridge.evaluate(output_directory, dataset_directory / "labelsTr").mean.dice


# The small 2D model finds too little in these scans for `auto` to build on.
@pytest.mark.parametrize(
    ("method", "fixture_name"), [*product(("ddfp", "gmm-swd"), ("sites", "sites_3d")), ("auto", "sites_3d")]
)
def test_adaptation_raises_dice_across_contrasts(request, fixture_name, method, mr_data, tmp_path):
    sites = request.getfixturevalue(fixture_name)
    sites.target.fetch(sites.bundle)
    sites.target.adapt(mr_data, method=method, steps=60)
    baseline_dice = compute_dice(sites.target, mr_data, tmp_path / "before", model=1)
    assert compute_dice(sites.target, mr_data, tmp_path / "after") > baseline_dice + 3


def test_ddfp_keeps_the_running_statistics_of_a_domain_randomized_model(target, mr_data):
    metadata_path = target.models()[0].folder / "model.json"
    metadata_path.write_text(metadata_path.read_text().replace('"plain"', '"default"'))
    model = target.adapt(next((mr_data / "imagesTr").iterdir()), method="ddfp", steps=2)
    changed_keys = find_changed_keys(load_weights(target.models()[0]), load_weights(model))
    backbone_keys = {name for name in changed_keys if name.startswith("backbone.")}
    assert backbone_keys
    assert not any("running_" in name for name in backbone_keys)


def test_each_method_changes_only_its_own_tensors(target, mr_data):
    source_weights = load_weights(target.models()[0])
    changed_keys = {
        method: find_changed_keys(source_weights, load_weights(target.adapt(mr_data, method=method, steps=3)))
        for method in ("ddfp", "gmm-swd", "bn", "none")
    }
    statistics_keys = {name for name in source_weights if "running_" in name or "num_batches" in name}
    assert changed_keys["none"] == set()
    assert changed_keys["bn"] == statistics_keys
    assert changed_keys["gmm-swd"] == {name for name in source_weights if name.startswith("backbone.")}
    trained_stages = {
        ".".join(name.split(".")[:3])
        for name in changed_keys["ddfp"] - statistics_keys
        if not name.startswith("prompt.")
    }
    assert trained_stages == {
        f"backbone.down.{stage}" for stage in range(3)
    }  # All but the deepest of this network's four.
    assert load_weights(target.models()[1])["prompt.domain"].abs().max() > 0


def test_self_training_trains_backbone_and_classifier_and_has_no_settings(target, ct_data):
    scan = min((ct_data / "imagesTr").iterdir())
    model = target.adapt(scan, method="self-training", steps=3)
    assert (model.provenance.method, model.provenance.candidates) == ("self-training", ())
    changed_keys = find_changed_keys(load_weights(target.models()[0]), load_weights(model))
    assert "classifier.weight" in changed_keys
    assert any(".conv." in key for key in changed_keys)
    with pytest.raises(InputError, match="has no settings"):
        target.adapt(scan, method="self-training", settings={"rate": 1})


def test_labels_are_never_read(target, mr_data, tmp_path):
    dataset_directory = shutil.copytree(mr_data, tmp_path / "data")
    for label in (dataset_directory / "labelsTr").iterdir():
        label.write_bytes(b"unreadable")
    (dataset_directory / "dataset.json").write_text("unreadable")
    assert target.adapt(dataset_directory, steps=3).provenance.case_count == 4


@pytest.mark.parametrize("method", ["ddfp", "gmm-swd", "auto"])
def test_interrupted_adaptation_resumes_to_identical_weights(target, sites, mr_data, method, monkeypatch):
    monkeypatch.setattr("shared.training.loop.CHECKPOINT_SECONDS", 0)
    expected_weights = load_weights(target.adapt(mr_data, method=method, steps=9))
    target.adapt(mr_data, method="none")

    def raise_interrupt(stage, completed_count, total_count):
        if completed_count == 2 and list(sites.target_directory.glob("work/*/*.safetensors")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        target.adapt(mr_data, method=method, steps=9, progress=raise_interrupt)
    assert not find_changed_keys(expected_weights, load_weights(target.adapt(mr_data, method=method, steps=9)))
    assert not list(sites.target_directory.glob("work/*"))


def test_adaptation_requires_a_fetched_model_and_a_known_method(sites, mr_data):
    with pytest.raises(SiteError, match="target fetch"):
        sites.target.adapt(mr_data)
    with pytest.raises(InputError, match="Choose from: auto, ddfp, gmm-swd, bn, self-training, none"):
        sites.target.adapt(mr_data, method="magic")
