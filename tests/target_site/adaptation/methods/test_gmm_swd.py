import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

from shared.mixtures.bank import MixtureBank
from shared.mixtures.latents import compute_class_statistics
from target_site.adaptation.methods.gmm_swd import compute_count_loss, compute_shape_loss
from target_site.adaptation.methods.mixture_search import MixtureSearch
from target_site.adaptation.methods.sliced_wasserstein import compute_sliced_wasserstein, sample_directions


@given(seed=st.integers(0, 2**32), point_count=st.integers(2, 200), feature_count=st.integers(1, 16))
def test_sliced_wasserstein_value_and_gradient_match_pot(seed, point_count, feature_count):
    rng = np.random.default_rng(seed)
    points, reference = (torch.from_numpy(rng.normal(mean, 1, (point_count, feature_count))) for mean in (0, 1))
    directions = sample_directions(20, feature_count, rng).double()
    actual = compute_sliced_wasserstein(points.requires_grad_(), reference, directions)
    expected = ot.sliced_wasserstein_distance(points, reference, projections=directions.T) ** 2
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(3 * actual, points), torch.autograd.grad(3 * expected, points))


def test_only_the_shape_loss_depends_on_sample_order():
    labels = torch.tensor([0, 1] * 20)
    samples = labels[:, None].float().expand(-1, 3)
    directions = torch.eye(3)
    assert compute_count_loss(1 - samples, samples, directions) == 0
    assert compute_shape_loss(1 - samples, samples, labels, directions) == 1
    assert compute_shape_loss(samples, samples, labels, directions) == 0


@pytest.fixture
def bank():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(6, 3, 4, 4))
    return MixtureBank(
        positions=np.c_[np.linspace(0, 1, 6), np.zeros((6, 2))],
        weights=rng.dirichlet(np.full(3, 5), 6),
        means=rng.normal(0, 3, (6, 3, 4)),
        covariances=factors @ factors.swapaxes(-1, -2) + np.eye(4),
        patient_counts=np.full((6, 3), 10),
    )


def sample_crop(search, mixture_index, point_count=500):
    rng = np.random.default_rng(1)
    labels = rng.integers(3, size=point_count)
    points = search.sample_features(mixture_index, labels, rng).astype(float)
    return points, labels, compute_class_statistics(torch.from_numpy(points), torch.from_numpy(labels), 3)


def test_log_likelihoods_match_sklearn(bank):
    search = MixtureSearch(bank, 3)
    points, labels, statistics = sample_crop(search, 2)
    for mixture_index, actual in enumerate(search.compute_log_likelihoods(statistics)):
        oracle = GaussianMixture(3)
        oracle.weights_ = bank.weights[mixture_index]
        oracle.means_ = bank.means[mixture_index]
        oracle.precisions_cholesky_ = np.linalg.cholesky(np.linalg.inv(bank.covariances[mixture_index]))
        joint_log_likelihoods = oracle.score_samples(points) + np.log(
            oracle.predict_proba(points)[np.arange(len(points)), labels]
        )
        assert actual == pytest.approx(joint_log_likelihoods.mean(), rel=1e-9)


def test_search_returns_the_most_likely_mixture_within_the_radius(bank):
    search = MixtureSearch(bank, 3)
    *_, statistics = sample_crop(search, 2)
    assert search.find_best_mixture(statistics, bank.positions[3], search_radius=0.25) == 2
    assert search.find_best_mixture(statistics, bank.positions[5], search_radius=0.25) in (4, 5)
    assert search.find_best_mixture(statistics, np.array([9.0, 0, 0]), search_radius=0.1) == 5


def test_samples_have_the_mean_and_covariance_of_their_component(bank):
    points, labels, _ = sample_crop(MixtureSearch(bank, 3), 4, point_count=90000)
    np.testing.assert_allclose(points[labels == 1].mean(0), bank.means[4, 1], atol=0.08)
    np.testing.assert_allclose(np.cov(points[labels == 1].T), bank.covariances[4, 1], atol=0.3)


def test_missing_class_is_sampled_from_the_pooled_component(bank):
    bank.weights[0] = 0.5, 0.5, 0
    points, labels, _ = sample_crop(MixtureSearch(bank, 3), 0, point_count=90000)
    expected = np.average(bank.means[:, 2], axis=0, weights=bank.weights[:, 2])
    np.testing.assert_allclose(points[labels == 2].mean(0), expected, atol=0.1)
