import pytest
import torch

from shared.inference.cpu_kernels import (
    PrepackedConvolution,
    QuantizedConvolution,
    prepare_network,
    supports_prepacked_kernels,
)
from shared.networks.layers import ConvNormReLU
from shared.networks.segmenter import Segmenter, fork_rng_with_seed
from tests.helpers import CPU_FLOAT32_CONTEXT, create_tiny_plan

pytestmark = pytest.mark.skipif(not supports_prepacked_kernels(CPU_FLOAT32_CONTEXT), reason="needs AVX2")


def create_layer(dimension_count=2, **keywords):
    with fork_rng_with_seed(0):
        layer = ConvNormReLU(dimension_count, 16, 24, **keywords).eval().requires_grad_(False)
        layer.norm.bias.uniform_(-0.1, 0.1)
    layer.fuse_batch_norm()
    return CPU_FLOAT32_CONTEXT.move_module_to_device(layer.requires_grad_(False))


@pytest.mark.parametrize("dimension_count", [2, 3])
@pytest.mark.parametrize("keywords", [{}, {"stride": 2}, {"dilation": 2, "has_relu": False}, {"kernel_size": 1}])
@pytest.mark.parametrize(("layer_type", "tolerance"), [(PrepackedConvolution, 1e-5), (QuantizedConvolution, 0.03)])
def test_layer_matches_torch_as_shape_and_range_change(dimension_count, keywords, layer_type, tolerance):
    layer = create_layer(dimension_count, **keywords)
    fast_layer = layer_type(layer)
    generator = torch.Generator().manual_seed(0)
    for side, minimum, maximum in [(9, 0, 1), (6, -300, 500), (9, -2, -1), (5, 5, 9), (1, 0, 0)]:
        features = torch.empty(2, 16, *[side] * dimension_count).uniform_(minimum, maximum, generator=generator)
        expected = layer(features)
        torch.testing.assert_close(fast_layer(features), expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def test_quantized_sum_does_not_saturate_at_the_largest_weights_and_inputs():
    layer = create_layer()
    layer.conv.weight.fill_(1)
    features = torch.ones(1, 16, 8, 8)
    torch.testing.assert_close(QuantizedConvolution(layer)(features), layer(features), rtol=1e-4, atol=0)


def test_quantized_layer_accepts_an_overflowed_activation():
    layer = create_layer()
    features = torch.ones(2, 16, 8, 8)
    features[0, 0, 0, 0] = torch.inf
    torch.testing.assert_close(QuantizedConvolution(layer)(features)[1], layer(features)[1])


def test_prepare_network_quantizes_only_wide_layers_of_a_copy():
    network = Segmenter(create_tiny_plan())
    prepared = prepare_network(network, CPU_FLOAT32_CONTEXT, quantize=True)
    assert [type(layer) for layer in prepared.backbone.down[1]] == [PrepackedConvolution, QuantizedConvolution]
    assert [type(layer) for layer in network.backbone.down[1]] == [ConvNormReLU, ConvNormReLU]
