import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from segbridge import Source
from shared.errors import InputError
from shared.models.loading import load_model
from shared.networks.segmenter import Segmenter
from shared.networks.shapes import compute_weight_shapes
from source_site.training.encoder import create_encoder_plan
from tests.helpers import create_tiny_plan

WIDTH = 384


@pytest.fixture(scope="module")
def checkpoint():
    """Random tensors with the names and shapes of facebook/dinov2-small, for a grid of 4×4 tokens."""
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 17, WIDTH)}
    for index in range(12):
        prefix = f"encoder.layer.{index}."
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{prefix}attention.{name}"] = (WIDTH, WIDTH)
        layers |= {f"{prefix}mlp.fc1": (4 * WIDTH, WIDTH), f"{prefix}mlp.fc2": (WIDTH, 4 * WIDTH)}
        layers |= {f"{prefix}norm{number}": (WIDTH,) for number in (1, 2)}
        shapes |= {f"{prefix}layer_scale{number}.lambda1": (WIDTH,) for number in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) * (0.5 if len(shape) == 1 else 0.05)
        for name, shape in shapes.items()
    }


def run_reference_block(tokens, checkpoint, index):
    """Run one block with torch's own transformer layer, whose output projections absorb the layer scales."""
    weights = {name.removeprefix(f"encoder.layer.{index}."): tensor for name, tensor in checkpoint.items()}
    state = {}
    for suffix in ("weight", "bias"):
        scales = [weights[f"layer_scale{number}.lambda1"] for number in (1, 2)]
        attention_scale, mlp_scale = (scale[:, None] if suffix == "weight" else scale for scale in scales)
        projections = [weights[f"attention.attention.{name}.{suffix}"] for name in ("query", "key", "value")]
        state |= {
            f"self_attn.in_proj_{suffix}": torch.cat(projections),
            f"self_attn.out_proj.{suffix}": attention_scale * weights[f"attention.output.dense.{suffix}"],
            f"linear1.{suffix}": weights[f"mlp.fc1.{suffix}"],
            f"linear2.{suffix}": mlp_scale * weights[f"mlp.fc2.{suffix}"],
            f"norm1.{suffix}": weights[f"norm1.{suffix}"],
            f"norm2.{suffix}": weights[f"norm2.{suffix}"],
        }
    layer = nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, 0.0, "gelu", 1e-6, batch_first=True, norm_first=True)
    layer.load_state_dict(state)
    return layer(tokens)


def test_encoder_matches_torch_transformer_on_the_center_slice(checkpoint):
    plan = create_encoder_plan(create_tiny_plan())
    network = Segmenter(plan)
    assert compute_weight_shapes(plan) == {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    network.backbone.encoder.load_checkpoint(checkpoint)
    images = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(1))

    gray = (functional.interpolate(images[:, [1, 1, 1]], (56, 56), mode="bilinear") - 0.449) / 0.226
    kernel, bias = (checkpoint[f"embeddings.patch_embeddings.projection.{name}"] for name in ("weight", "bias"))
    patches = functional.conv2d(gray, kernel, bias, stride=14).flatten(2).mT
    tokens = torch.cat([checkpoint["embeddings.cls_token"].repeat(2, 1, 1), patches], dim=1)
    tokens = tokens + checkpoint["embeddings.position_embeddings"]
    for index in range(12):
        tokens = run_reference_block(tokens, checkpoint, index)
    expected = functional.layer_norm(tokens, [WIDTH], checkpoint["layernorm.weight"], checkpoint["layernorm.bias"])
    torch.testing.assert_close(network.backbone.encoder(images)[..., -WIDTH:], expected[:, 1:], atol=1e-3, rtol=0)


def test_encoder_travels_in_the_bundle_and_works_with_every_method(checkpoint, sites, ct_data, tmp_path):
    safetensors.torch.save_file(checkpoint, tmp_path / "model.safetensors")
    sites.source.train(ct_data, preset="plain", encoder=str(tmp_path), steps=1)
    (tmp_path / "model.safetensors").unlink()
    sites.source.release(to="south", approved_by="privacy officer", out=tmp_path / "encoder.bundle")
    sites.target.fetch(tmp_path / "encoder.bundle")
    fetched = load_model(sites.target.model_in_use()).network
    torch.testing.assert_close(fetched.backbone.encoder.norm.weight, checkpoint["layernorm.weight"], atol=1e-3, rtol=0)
    for method, settings in {
        "ddfp": {"preadapt_teacher": False, "preadapt_student": False},
        "gmm-swd": {"preadapt": False},
        "self-training": {},
    }.items():
        model = sites.target.adapt(next((ct_data / "imagesTr").iterdir()), method=method, steps=1, settings=settings)
        first_layers = (network.backbone.down[0][0].conv.weight for network in (load_model(model).network, fetched))
        assert not torch.equal(*first_layers)


@pytest.mark.parametrize(
    ("contents", "keywords", "message"),
    [
        (None, {}, "expected dinov2-small or a directory"),
        (b"not tensors", {}, "does not contain the weights"),
        pytest.param(safetensors.torch.save({"other": torch.zeros(1)}), {}, "does not contain", id="other tensors"),
        (b"", {"dimensions": 3}, "An encoder is 2D"),
    ],
)
def test_unusable_encoder_is_refused(ct_data, tmp_path, contents, keywords, message):
    if contents is not None:
        (tmp_path / "model.safetensors").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        Source.init(tmp_path / "site", name="north").train(ct_data, encoder=str(tmp_path), steps=1, **keywords)
