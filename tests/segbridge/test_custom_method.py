"""Adaptation methods that are defined outside the package, with only its public interface."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

from segbridge import InputError, SiteError, Target, TrainingError
from segbridge.methods import Segmenter, SpatialPrompt
from segbridge.networks import Backbone, attach_adapter, register_adapter
from shared.models.loading import load_model
from shared.networks.registry import NETWORKS
from tests.helpers import create_tiny_plan, read_voxels

MANUAL_PATH = Path(__file__).parents[2] / "docs/python.md"


@pytest.fixture(autouse=True)
def restored_registry():
    with patch.dict(NETWORKS):
        yield


@pytest.fixture
def scan_path(ct_data):
    return min((ct_data / "imagesTr").iterdir())


def test_documented_lora_method_is_stored_predicts_and_is_compared(target, sites, scan_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapt = Target.adapt
    monkeypatch.setattr(Target, "adapt", lambda *args, **keywords: adapt(*args, **keywords, steps=6, device="cpu"))
    Path("SITE").symlink_to(sites.target_directory)
    Path("IMAGES").mkdir()
    Path("LABELS").mkdir()
    shutil.copy(scan_path, "IMAGES")
    shutil.copy(min((scan_path.parents[1] / "labelsTr").iterdir()), "LABELS")
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text(), re.S) if "Lora" in code)
    namespace = {"__name__": "lora_example"}
    exec(example, namespace)

    source_model, slow_model, fast_model = target.models()
    assert target.model_in_use() == source_model
    assert (slow_model.provenance.method, slow_model.provenance.settings) == ("custom lora", {"learning_rate": 1e-3})
    source_network, slow_network, fast_network = (load_model(model).network for model in target.models())
    source_layer, slow_layer, fast_layer = (
        network.backbone.down[0][0].conv for network in (source_network, slow_network, fast_network)
    )
    assert torch.equal(fast_layer.base.weight, source_layer.weight)
    assert fast_layer.up.weight.norm() > 2 * slow_layer.up.weight.norm() > 0

    images = torch.rand(2, fast_network.plan.input_channel_count, *fast_network.plan.patch_size)
    torch.testing.assert_close(fast_network.fuse_for_inference()(images), fast_network(images), atol=1e-4, rtol=1e-4)
    baseline_labels, fast_labels = (read_voxels(next(Path(name).glob("*.nii.gz"))) for name in ("baseline", "fast"))
    assert (baseline_labels != fast_labels).any()
    assert [pair.second_index for pair in namespace["comparison"].pairs] == [1, 2]
    assert namespace["comparison"].mean.second[0] > 50

    assert target.use(fast_model.number) == target.model_in_use()
    del NETWORKS["unet-lora"]
    with pytest.raises(SiteError, match="network 'unet-lora' is not registered"):
        target.predict("IMAGES", "unregistered")


class PromptedBackbone(Backbone):
    def __init__(self, backbone, plan):
        super().__init__(backbone.feature_count)
        self.backbone = backbone
        self.offset = nn.Parameter(torch.randn(plan.input_channel_count, *plan.patch_size))

    def forward(self, images):
        return self.backbone(images + self.offset)


def test_custom_and_built_in_prompts_are_stored(target, scan_path, tmp_path):
    register_adapter("prompted", PromptedBackbone)

    def add_prompts(task, settings):
        network = attach_adapter(task.source_network(), "prompted")
        network.prompt = SpatialPrompt(network.plan.patch_size)
        nn.init.constant_(network.prompt.domain, settings["offsets"][0])
        nn.init.constant_(network.backbone.offset, settings["offsets"][1])
        return network

    model = target.adapt(scan_path, method=add_prompts, settings={"offsets": (0.25, -0.5)})
    assert target.model_in_use() == model
    network = load_model(model).network
    assert (network.prompt.domain.mean(), network.backbone.offset.mean()) == (0.25, -0.5)
    assert not target.predict(scan_path, tmp_path / "predictions").problems


def add_parameter(network):
    network.backbone.gain = nn.Parameter(torch.ones(1))


def replace_plan(network, /, **changes):
    network.plan = replace(network.plan, **changes)


@pytest.mark.parametrize(
    ("modify_network", "message"),
    [
        (nn.Sequential, "must return a Segmenter, got Sequential"),
        (lambda network: replace_plan(network, channels=("PET",)), r"only in `network`: channels is \('PET',\)"),
        (lambda network: replace_plan(network, network=replace(network.plan.network, kind="new")), "be registered"),
        (
            lambda network: replace_plan(network, network=create_tiny_plan().network),
            "mixture bank: feature_count is 8",
        ),
        (add_parameter, "tensors must be those of the registered network 'unet'.*backbone.gain"),
        (lambda network: network.classifier.bias.data.fill_(torch.nan), "must be finite: 'classifier.bias'"),
        (lambda network: network.backbone.register_forward_hook(lambda *args: 2 * args[2]), "must be reproducible"),
    ],
)
def test_result_that_cannot_be_stored_is_rejected_with_the_rule(target, scan_path, modify_network, message):
    def run_method(task):
        network = task.source_network()
        result = modify_network(network)
        return result if isinstance(result, nn.Module) else network

    with pytest.raises(TrainingError, match=message):
        target.adapt(scan_path, method=run_method)
    assert len(target.models()) == 1


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (lambda task: None, {"rank": 1}, "has no settings"),
        (lambda task, rank=1: None, {"rnak": 1}, "'rnak'.*rank"),
        (lambda task, *, rank: None, {}, "missing a required.*'rank'"),
        (lambda task, **settings: None, {"loss": nn.MSELoss()}, "'loss'.*JSON-serializable"),
    ],
)
def test_invalid_settings_are_rejected_before_reading_scans(target, method, settings, message):
    with pytest.raises(InputError, match=message):
        target.adapt("missing", method=method, settings=settings)


def test_adapter_requires_registration_for_the_same_base_network():
    network = Segmenter(create_tiny_plan())
    with pytest.raises(InputError, match="No adapter named 'prompted'"):
        attach_adapter(network, "prompted")
    register_adapter("prompted", PromptedBackbone, base_network="classic-unet")
    with pytest.raises(InputError, match="base_network='unet'"):
        attach_adapter(network, "prompted")
    register_adapter("incomplete", lambda backbone, plan: None)
    with pytest.raises(InputError, match="is a NoneType, expected a subclass"):
        attach_adapter(network, "incomplete")
