"""No `bmm` has inner size 1, which torch 2.13 sends to Triton on CUDA."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shared.networks import prompts
from shared.networks.segmenter import fork_rng_with_seed
from shared.training.patch_sampler import PatchSampler, SpatialAugmentationConfig
from tests.helpers import CPU_FLOAT32_CONTEXT, create_block_case, create_tiny_plan


class OuterProductCounter(TorchDispatchMode):
    call_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.call_count += function is torch.ops.aten.bmm.default and args[0].shape[2] == 1
        return function(*args, **(kwargs or {}))


def run_prompt(patch_size):
    with fork_rng_with_seed(0), OuterProductCounter() as counter:
        prompt = prompts.FrequencyPrompt(patch_size)
        torch.nn.init.normal_(prompt.fusion[-1].weight, std=0.1)
        images = torch.rand(2, 3, *patch_size)
        prompt(images).square().mean().backward()
        with torch.no_grad():
            output = prompt.eval()(images)
    return counter.call_count, output, [parameter.grad for parameter in prompt.parameters()]


@pytest.mark.parametrize("patch_size", [(16, 12), (8, 12, 10)])
def test_prompt_matches_matmul_without_outer_product(monkeypatch, patch_size):
    call_count, output, gradients = run_prompt(patch_size)
    monkeypatch.setattr(prompts, "multiply_matrices", torch.matmul)
    matmul_call_count, expected_output, expected_gradients = run_prompt(patch_size)
    assert call_count == 0 < matmul_call_count
    torch.testing.assert_close(output, expected_output)
    torch.testing.assert_close(gradients, expected_gradients)


def test_single_slice_sampling_uses_no_outer_product(tmp_path):
    plan = create_tiny_plan(channels=("red", "green"))
    case = create_block_case(tmp_path, shape=(1, 20, 22))
    np.save(case.image_file, np.ones((2, 1, 20, 22), np.float16))
    with OuterProductCounter() as counter:
        PatchSampler([case], plan, CPU_FLOAT32_CONTEXT, SpatialAugmentationConfig()).draw(np.random.default_rng(0))
    assert counter.call_count == 0
