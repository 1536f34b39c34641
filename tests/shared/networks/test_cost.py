from shared.networks.cost import count_trainable_flops
from shared.networks.prompts import FrequencyPrompt
from shared.networks.segmenter import Segmenter
from tests.helpers import create_tiny_plan


def test_trainable_flops_match_manual_count():
    network = Segmenter(create_tiny_plan())
    network.prompt = FrequencyPrompt(network.plan.patch_size)
    classifier_weight_count = 8 * 3
    full_resolution_weight_count = 9 * (3 * 8 + 8 * 8 + 8 * 8) + classifier_weight_count
    half_resolution_weight_count = 9 * (8 * 16 + 16 * 16) + 16 * 8
    expected_flops = 2 * (16 * 16 * full_resolution_weight_count + 8 * 8 * half_resolution_weight_count)
    assert count_trainable_flops(network) == expected_flops
    network.requires_grad_(False).classifier.requires_grad_()
    assert count_trainable_flops(network) == 2 * 16 * 16 * classifier_weight_count
