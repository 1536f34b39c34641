"""A network that is defined outside the package goes through the whole workflow."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from segbridge import BundleError, InputError, SiteError, Source, Target
from segbridge.methods import Segmenter
from segbridge.networks import Backbone, register_network
from shared.models.loading import load_model
from shared.networks.registry import NETWORKS
from source_site.training.presets import PRESETS
from target_site.adaptation.registry import METHODS
from tests.helpers import create_tiny_plan, read_voxels, run_cli, write_dataset


class TinyBackbone(Backbone):
    def __init__(self, plan, create_norm=nn.BatchNorm2d):
        super().__init__(feature_count=4)
        self.stem = nn.Sequential(nn.Conv2d(plan.input_channel_count, 4, 3, padding=1), create_norm(4), nn.ReLU())
        self.head = nn.Conv2d(4, 4, 1)

    def forward(self, images):
        return self.head(self.stem(images))


@pytest.fixture(autouse=True)
def restored_registries():
    with patch.dict(NETWORKS), patch.dict(PRESETS):
        yield


@pytest.mark.parametrize("create_norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_registered_network_trains_releases_adapts_and_predicts(ct_data, tmp_path, create_norm):
    register_network(
        "tiny-net",
        lambda plan: TinyBackbone(plan, create_norm),
        dimensions=2,
        base_preset="plain",
        adjust_plan=lambda plan: replace(plan, batch_size=2),
    )
    source = Source.init(tmp_path / "source", name="north")
    target = Target.init(tmp_path / "target", name="south")
    source.trust(target.card_path)
    target.trust(source.card_path)
    source.train(ct_data, preset="tiny-net", steps=3, device="cpu")
    bundle_path = source.release(to="south", approved_by="privacy officer").path

    # The command's process has not registered the network.
    result = run_cli("target", "fetch", tmp_path / "target", bundle_path)
    assert result.returncode == 1
    assert "network 'tiny-net' is not registered" in " ".join(result.stderr.split())
    assert not target.models()

    source_network = load_model(target.fetch(bundle_path).model).network
    assert isinstance(source_network.backbone, TinyBackbone)
    assert source_network.plan.batch_size == 2

    dataset = write_dataset(tmp_path / "mr", "mr", 1)
    for method in METHODS:
        network = load_model(target.adapt(dataset, method=method, steps=2, device="cpu")).network
        if method != "auto":
            is_stem_trained = not torch.equal(network.backbone.stem[0].weight, source_network.backbone.stem[0].weight)
            assert is_stem_trained == (method not in ("bn", "none"))
    target.predict(dataset, tmp_path / "predictions", device="cpu")
    expected_shape = read_voxels(dataset / "labelsTr/case00.nii.gz").shape
    assert read_voxels(tmp_path / "predictions/case00.nii.gz").shape == expected_shape

    del NETWORKS["tiny-net"]
    with pytest.raises(SiteError, match="network 'tiny-net' is not registered"):
        target.predict(dataset, tmp_path / "other-predictions", device="cpu")
    with pytest.raises(BundleError, match="network 'tiny-net' is not registered"):
        target.fetch(bundle_path)


@pytest.mark.parametrize("kind", ["shared.networks.unet:UNet", "unet\n", ""])
def test_plan_cannot_name_an_import_path(kind):
    with pytest.raises(ValueError, match="lowercase letters"):
        replace(create_tiny_plan().network, kind=kind)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("unet", {}, "already registered"),
        ("plain", {}, "already registered"),
        ("Tiny Net", {}, "lowercase letters"),
        ("tiny-net", {"base_preset": "sfuda-3d", "dimensions": 2}, "dimensions is 2, expected 3"),
    ],
)
def test_invalid_registration_is_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        register_network(name, TinyBackbone, **options)


@pytest.mark.parametrize(
    ("create_backbone", "message"),
    [(lambda plan: nn.Identity(), "expected a subclass"), (lambda plan: TinyBackbone(plan).double(), "float64")],
)
def test_backbone_that_cannot_be_released_is_rejected_before_training(create_backbone, message):
    register_network("tiny-net", create_backbone)
    plan = create_tiny_plan()
    with pytest.raises(InputError, match=message):
        Segmenter(replace(plan, network=replace(plan.network, kind="tiny-net")))
