import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss
from scipy import ndimage

from shared.augmentation.intensity import DOMAIN_RANDOMIZATION, apply_gaussian_blur
from shared.errors import TrainingError
from shared.networks.segmenter import Segmenter
from shared.runtime.device import DeviceContext
from shared.training import loop
from shared.training.loop import RunContext, optimise
from shared.training.losses import compute_dice_cross_entropy_loss
from shared.training.optimizers import KernelMuon, orthogonalize
from shared.training.patch_sampler import PatchSampler, SpatialAugmentationConfig
from shared.training.supervised import TrainingConfig, fit_network
from tests.helpers import CPU_FLOAT32_CONTEXT, create_block_case, create_tiny_plan


@pytest.mark.parametrize("spatial_shape", [(9, 8), (4, 5, 6)])
def test_dice_cross_entropy_loss_matches_monai(spatial_shape):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 4, *spatial_shape, generator=generator)
    label_map = torch.randint(4, (2, *spatial_shape), generator=generator)
    oracle = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1)
    torch.testing.assert_close(compute_dice_cross_entropy_loss(logits, label_map), oracle(logits, label_map[:, None]))


def test_kernel_muon_matches_torch_muon():
    generator = torch.Generator().manual_seed(0)
    initial_kernel = torch.randn(16, 8, 3, 3, generator=generator)
    kernel = initial_kernel.clone().requires_grad_()
    matrix = initial_kernel.flatten(1).clone().requires_grad_()
    optimizer = KernelMuon([kernel], learning_rate=0.1, weight_decay=0.05, precision=torch.float32)
    reference_optimizer = torch.optim.Muon(
        [matrix], lr=0.1, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        kernel.grad = torch.randn(initial_kernel.shape, generator=generator)
        matrix.grad = kernel.grad.flatten(1).clone()
        optimizer.step()
        reference_optimizer.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.05 * (matrix - initial_kernel.flatten(1)).norm()


@pytest.mark.parametrize("rank", [1, 6, 32])
@pytest.mark.parametrize("column_count", [40, 288])
def test_orthogonalize_applies_newton_schulz_polynomial_to_singular_values(rank, column_count):
    rng = np.random.default_rng(0)
    matrices = (rng.normal(size=(2, 32, rank)) @ rng.normal(size=(2, rank, column_count))).astype(np.float32)
    left_vectors, values, right_vectors = np.linalg.svd(matrices.astype(float), full_matrices=False)
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = left_vectors * values[:, None] @ right_vectors
    error = orthogonalize(torch.from_numpy(matrices)).numpy() - expected
    assert np.linalg.norm(error) < 2e-3 * np.linalg.norm(expected)


def test_gaussian_blur_matches_scipy():
    image = np.random.default_rng(0).random((1, 2, 9, 11), np.float32)
    expected = ndimage.gaussian_filter(image, 0.8, mode="nearest", radius=2, axes=(2, 3))
    np.testing.assert_allclose(apply_gaussian_blur(torch.from_numpy(image), 0.8), expected, atol=1e-6)


@pytest.mark.parametrize("dimension_count", [2, 3])
def test_spatial_augmentation_keeps_labels_aligned_and_never_mirrors(tmp_path, dimension_count):
    plan = create_tiny_plan(dimension_count)
    sampler = PatchSampler(
        [create_block_case(tmp_path)],
        plan,
        CPU_FLOAT32_CONTEXT,
        SpatialAugmentationConfig(),
        foreground_probability=1.0,
    )
    batch = sampler.draw(np.random.default_rng(0), 100)
    center_slices = batch.images[:, plan.neighbor_slice_count]
    for index, intensity in enumerate((0.1, 0.5, 0.9)):
        assert center_slices[batch.classes == index].median() == pytest.approx(intensity, abs=0.04)
    for label_map in batch.classes:
        assert torch.nonzero(label_map == 1)[:, -1].float().mean() < torch.nonzero(label_map == 2)[:, -1].float().mean()


@pytest.mark.parametrize("dimension_count", [2, 3])
def test_intensity_augmentation_stays_in_range_and_can_reverse_contrast(tmp_path, dimension_count):
    plan = create_tiny_plan(dimension_count)
    sampler = PatchSampler(
        [create_block_case(tmp_path)],
        plan,
        CPU_FLOAT32_CONTEXT,
        intensity_augmentation=DOMAIN_RANDOMIZATION,
        foreground_probability=1.0,
    )
    batch = sampler.draw(np.random.default_rng(0), 100)
    assert 0 <= batch.images.min() < batch.images.max() <= 1
    pairs = zip(batch.images[:, plan.neighbor_slice_count], batch.classes, strict=True)
    assert 15 < sum(image[label_map == 1].mean() > image[label_map == 2].mean() for image, label_map in pairs) < 70


@pytest.mark.parametrize("dimension_count", [2, 3])
def test_resumed_run_reproduces_uninterrupted_weights(tmp_path, monkeypatch, dimension_count):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    cases = [create_block_case(tmp_path)]
    device_context = DeviceContext.detect("cpu")
    reported_steps = []

    def train_network(directory_name, interrupt_step=None):
        def record_progress(stage, completed_count, total_count):
            reported_steps.append(completed_count)
            if completed_count == interrupt_step:
                raise KeyboardInterrupt

        network = device_context.move_module_to_device(Segmenter(create_tiny_plan(dimension_count)))
        fit_network(
            network,
            cases,
            TrainingConfig(DOMAIN_RANDOMIZATION),
            step_count=8,
            stage="fit",
            run=RunContext(device_context, tmp_path / directory_name, 3, record_progress),
        )
        return network.state_dict()

    expected_weights = train_network("a")
    with pytest.raises(KeyboardInterrupt):
        train_network("b", interrupt_step=5)
    reported_steps.clear()
    torch.testing.assert_close(train_network("b"), expected_weights, rtol=0, atol=0)
    assert reported_steps[0] == 5


def test_non_finite_weights_are_never_saved(tmp_path):
    layer = torch.nn.Linear(2, 1)
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1)]
    run = RunContext(CPU_FLOAT32_CONTEXT, tmp_path)
    with pytest.raises(TrainingError, match="diverged"):
        optimise(layer, optimizers, lambda rng: layer.weight.sum() * np.nan, steps=2, stage="fit", run=run)
    assert not list(tmp_path.iterdir())
