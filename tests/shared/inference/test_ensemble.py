import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared.config.structure import Structure
from shared.inference import sliding_window
from shared.inference.ensemble import EnsemblePredictor
from shared.inference.predictor import Predictor
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.networks.segmenter import Segmenter
from tests.helpers import CPU_FLOAT32_CONTEXT, create_tiny_plan

SLICE_COUNT = 12
IMAGE = np.random.default_rng(0).random((1, SLICE_COUNT, 8, 8), np.float32)


class ConstantPredictor(Predictor):
    """Yields fixed random probabilities, split into slabs at `split_indices`. A repeated index gives an empty slab."""

    def __init__(self, seed, split_indices=(), **plan_overrides):
        self.plan = create_tiny_plan(**plan_overrides)
        self.device_context = CPU_FLOAT32_CONTEXT
        self.probabilities = torch.randn(3, *IMAGE.shape[1:], generator=torch.Generator().manual_seed(seed)).softmax(0)
        self.split_indices = sorted(split_indices)
        self.last_slab_start = 0

    def iterate_probability_slabs(self, image, slice_spacing):
        slabs = self.probabilities.tensor_split(self.split_indices, dim=1)
        for start, slab in zip([0, *self.split_indices], slabs, strict=True):
            self.last_slab_start = start
            yield slab


@given(st.lists(st.lists(st.integers(0, SLICE_COUNT), max_size=6), min_size=1, max_size=4))
def test_ensemble_gives_first_member_half_the_weight_and_buffers_one_slab_per_member(split_indices_by_member):
    members = [ConstantPredictor(seed, indices) for seed, indices in enumerate(split_indices_by_member)]
    first, *others = (member.probabilities for member in members)
    expected = (first + torch.stack(others or [first]).mean(0)) / 2
    start = 0
    for slab in EnsemblePredictor(members).iterate_probability_slabs(IMAGE, 2.0):
        assert all(member.last_slab_start <= start for member in members)
        torch.testing.assert_close(slab, expected[:, start : start + slab.shape[1]])
        start += slab.shape[1]
    assert start == SLICE_COUNT


def test_ensemble_of_networks_with_different_patch_sizes_predicts_argmax_of_mean(monkeypatch):
    monkeypatch.setitem(sliding_window._BATCH_VOXELS, "cpu", 1000)
    plans = [create_tiny_plan(patch_size=(side, side)) for side in (8, 16)]
    members = [
        SlidingWindowPredictor(Segmenter(plan, seed=seed), CPU_FLOAT32_CONTEXT) for seed, plan in enumerate(plans)
    ]
    first_slabs, second_slabs = (list(member.iterate_probability_slabs(IMAGE, 2.0)) for member in members)
    assert len(first_slabs) != len(second_slabs)
    expected = (torch.cat(first_slabs, dim=1) + torch.cat(second_slabs, dim=1)).argmax(0)
    np.testing.assert_array_equal(EnsemblePredictor(members).predict_label_map(IMAGE, 2.0), expected)


def test_ensemble_rejects_empty_or_incompatible_members():
    with pytest.raises(ValueError, match="members is empty"):
        EnsemblePredictor([])
    with pytest.raises(ValueError, match=r"members\[1\] has structures"):
        EnsemblePredictor([ConstantPredictor(0), ConstantPredictor(1, structures=(Structure("other", 1),))])
