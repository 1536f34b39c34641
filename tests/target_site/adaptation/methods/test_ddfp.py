import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

from target_site.adaptation.methods.ddfp import (
    compute_batch_norm_hinge_loss,
    compute_batch_norm_loss,
    compute_entropy,
    compute_pseudo_label_loss,
    get_running_statistics,
    record_batch_statistics,
    select_reliable_voxels,
)


def sample_log_probabilities(seed):
    return (4 * torch.randn(2, 3, 500, generator=torch.Generator().manual_seed(seed))).log_softmax(1)


def test_entropy_matches_scipy():
    log_probabilities = sample_log_probabilities(0)
    np.testing.assert_allclose(
        compute_entropy(log_probabilities), stats.entropy(log_probabilities.exp(), axis=1), atol=1e-5
    )


def test_reliable_voxels_are_the_lowest_entropy_fraction_of_each_class():
    entropy = torch.cat([torch.linspace(0, 0.1, 90), torch.linspace(0.2, 0.3, 10), torch.linspace(0.39, 0.9, 10)])
    labels = torch.tensor([0] * 90 + [1] * 10 + [2] * 10)
    reliable_mask = select_reliable_voxels(entropy, labels, keep_fraction=0.4, max_entropy=0.4)
    assert torch.nonzero(reliable_mask).flatten().tolist() == [*range(36), *range(90, 94), 100]


def test_pseudo_label_loss_weights_reliable_voxels_by_confidence():
    student = sample_log_probabilities(0)
    teacher = sample_log_probabilities(1)
    reliable_mask = torch.from_numpy(stats.entropy(teacher.exp(), axis=1) < 0.3)
    confidence, labels = teacher.exp().max(1)
    losses = functional.nll_loss(student, labels, reduction="none") * confidence.exp()
    expected = losses[reliable_mask].sum() / 1000 * (reliable_mask.sum() / 1000) / 0.2
    torch.testing.assert_close(
        compute_pseudo_label_loss(student, teacher, keep_fraction=1.0, max_entropy=0.3), expected
    )


@pytest.mark.parametrize(
    ("mean", "variance", "expected"), [(10, 4, 0), (8.5, 0.1, 0), (11.5, 15, 0), (16, 4, 4), (6, 4, 1), (10, 100, 9)]
)
def test_hinge_loss_counts_only_deviations_beyond_the_tolerance(mean, variance, expected):
    source = [(torch.tensor([10.0]), torch.tensor([4.0]))]
    batch = [(torch.tensor([float(mean)]), torch.tensor([float(variance)]))]
    assert compute_batch_norm_hinge_loss(batch, source, tolerance=1.0).item() == pytest.approx(expected, abs=1e-3)


def test_batch_norm_loss_is_the_l2_distance_to_the_source_statistics():
    layer = nn.BatchNorm2d(3)
    source = [(mean.clone(), variance.clone()) for mean, variance in get_running_statistics(layer)]
    images = torch.randn(4, 3, 5, 5, generator=torch.Generator().manual_seed(0)) * 2 + 1
    with record_batch_statistics(layer) as statistics:
        layer(images)
    array = images.numpy()
    expected = np.linalg.norm(array.mean((0, 2, 3))) + np.linalg.norm(array.var((0, 2, 3)) - 1)
    assert compute_batch_norm_loss(statistics, source).item() == pytest.approx(expected, rel=1e-5)
