from dataclasses import replace

import numpy as np
import pytest
import torch

from shared.io.scan import Geometry
from shared.networks.papers.backbones import DeepLabVgg
from shared.networks.papers.layer_specs import build_published_deeplab_vgg16_specs
from shared.networks.segmenter import Segmenter
from shared.networks.shapes import compute_weight_shapes
from source_site.training.presets import PRESETS


def count_million_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters()) / 1e6


def create_preset_plan(preset, structure_count=1):
    geometry = Geometry((64, 64, 40), np.diag([2.0, 2.0, 3.0, 1.0]))
    labels = {value: f"label_{value}" for value in range(1, structure_count + 1)}
    return PRESETS[preset].create_plan(
        [geometry], ("CT",), labels, size="small", dimension_count=None, body_size_mm=128
    )


@pytest.mark.parametrize(("preset", "expected_millions"), [("ddfp-unet", 31), ("ddfp-deeplab", 40), ("sfuda-3d", 26)])
def test_paper_network_matches_parameter_count_and_spec_shapes(preset, expected_millions):
    plan = create_preset_plan(preset)
    with torch.device("meta"):
        network = Segmenter(plan)
    assert compute_weight_shapes(plan) == {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    assert count_million_parameters(network) == pytest.approx(expected_millions, abs=1)


@pytest.mark.parametrize("use_plan", [compute_weight_shapes, Segmenter])
def test_paper_network_rejects_other_widths_and_patch_size(use_plan):
    plan = create_preset_plan("sfuda-3d")
    with pytest.raises(ValueError, match="expected the paper's"):
        use_plan(replace(plan, network=replace(plan.network, widths=(1,) * 5)))
    with pytest.raises(ValueError, match=r"patch_size is \(64, 32, 32\)"):
        use_plan(replace(plan, patch_size=(64, 32, 32)))


@torch.no_grad()
def test_pruning_padding_only_weights_preserves_output():
    plan = create_preset_plan("sfuda-3d", structure_count=4)
    torch.manual_seed(0)
    published = DeepLabVgg(plan, build_published_deeplab_vgg16_specs(plan)).eval()
    pruned = DeepLabVgg(plan).eval()
    for parameter in published.parameters():
        if parameter.ndim == 5:
            torch.nn.init.kaiming_normal_(parameter)
    weights = published.state_dict()
    for name, tensor in pruned.state_dict().items():
        if tensor.shape != weights[name].shape:
            weights[name] = weights[name][..., 1:2, 1:2, 1:2]
    pruned.load_state_dict(weights)
    crops = torch.rand(2, 1, 32, 32, 32) * torch.tensor([1.0, 30.0]).view(2, 1, 1, 1, 1)
    expected = published(crops)
    torch.testing.assert_close(pruned(crops), expected, rtol=1e-4, atol=1e-6)
    assert (expected[0] - expected[1]).abs().max() > 1e-3
    assert round(count_million_parameters(published)) == 57
    assert round(count_million_parameters(published) - count_million_parameters(pruned)) == 31
