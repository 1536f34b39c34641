"""Benchmarks of sliding-window inference, sliced Wasserstein distance, mixture search and surface distances.

The agreement check of each benchmark also serves as its warmup.
"""

import warnings
from functools import partial

import nibabel
import numpy as np
import ot
import torch
from monai.inferers import sliding_window_inference
from monai.metrics.utils import get_edge_surface_distance
from scipy.stats import wishart
from sklearn import config_context
from sklearn.covariance import empirical_covariance, log_likelihood

from benchmarks.speed.timing import BenchmarkCase, check_agreement
from benchmarks.speed.workload import Workload
from shared.inference.sliding_window import SlidingWindowPredictor, Tiling
from shared.metrics.segmentation import compute_mask_metrics
from shared.mixtures.bank import MixtureBank
from shared.mixtures.latents import compute_class_statistics
from target_site.adaptation.methods.mixture_search import MixtureSearch
from target_site.adaptation.methods.sliced_wasserstein import compute_sliced_wasserstein, sample_directions

_WINDOW_BATCH_SIZES = (2, 8)
_CROP_COUNT = 8


def create_sliding_window_benchmark(workload: Workload) -> BenchmarkCase:
    """Segment one CT. The baseline is MONAI's sliding-window inference with the same network and windows."""
    case = workload.cases[0]
    image = np.array(case.load_image())
    slice_spacing = case.spacing[0]
    plan = workload.model.plan
    predictor = SlidingWindowPredictor(workload.model.network, workload.device_context)
    baseline_network = workload.device_context.move_module_to_device(workload.model.network.copy().eval())
    window = Tiling.for_network(case.shape, baseline_network, predictor.overlap).window[1:]

    def run_segbridge() -> np.ndarray:
        return predictor.predict_label_map(image, slice_spacing)

    @torch.inference_mode()
    def run_baseline(batch_size: int) -> np.ndarray:
        slice_count = image.shape[1]
        slice_indices = np.arange(slice_count)[:, None] + plan.compute_neighbor_offsets(slice_spacing)
        inputs = torch.from_numpy(image[0][slice_indices.clip(0, slice_count - 1)]).float()
        logits = sliding_window_inference(inputs, window, batch_size, baseline_network, predictor.overlap, "gaussian")
        return torch.as_tensor(logits).max(1).indices.numpy()  # On a CPU, `max` is faster than `argmax`.

    baselines = {f"channels last, batches of {size}": partial(run_baseline, size) for size in _WINDOW_BATCH_SIZES}
    label_map = run_segbridge()
    mismatch_fraction = max(float((label_map != function()).mean()) for function in baselines.values())
    check_agreement("the fraction of voxel labels", mismatch_fraction, tolerance=0.001)
    return BenchmarkCase(run_segbridge, baselines, f"{1 - mismatch_fraction:.3%} of voxels")


def create_sliced_wasserstein_benchmark(workload: Workload) -> BenchmarkCase:
    """Compute the distance and its gradient. The baseline is POT."""
    rng = np.random.default_rng(0)
    points, reference_points = torch.from_numpy(rng.standard_normal((2, 131_072, 5), np.float32))
    points = (points + 0.5).requires_grad_()
    directions = sample_directions(100, 5, rng)

    def run_segbridge() -> tuple[torch.Tensor, torch.Tensor]:
        distance = compute_sliced_wasserstein(points, reference_points, directions)
        return distance.detach(), torch.autograd.grad(distance, points)[0]

    def run_baseline() -> tuple[torch.Tensor, torch.Tensor]:
        distance = ot.sliced_wasserstein_distance(points, reference_points, projections=directions.T) ** 2
        return distance.detach(), torch.autograd.grad(distance, points)[0]

    result_pairs = zip(run_segbridge(), run_baseline(), strict=True)
    relative_error = max(float((actual - expected).norm() / expected.norm()) for actual, expected in result_pairs)
    check_agreement("the relative value or gradient", relative_error, tolerance=0.02)
    agreement = f"value and gradient within {relative_error:.1%}"
    return BenchmarkCase(run_segbridge, {"torch backend": run_baseline}, agreement)


def create_mixture_search_benchmark(workload: Workload) -> BenchmarkCase:
    """Compute the mean log-likelihood of each of eight crops' features and classes under each of 1,000 mixtures.

    The baseline is scikit-learn's Gaussian log-likelihood of an empirical covariance. Like segbridge, it reads the
    features once and has the precisions in advance. `GaussianMixture.score` would read them for every mixture.
    """
    rng = np.random.default_rng(0)
    mixture_count = 1000
    class_count = 5
    feature_count = 5
    class_centers = np.eye(class_count, feature_count)  # The classes overlap: each has a standard deviation of 1.
    bank = MixtureBank(
        np.zeros((mixture_count, 3)),
        rng.dirichlet(np.full(class_count, 5.0), mixture_count),
        class_centers + rng.normal(0, 0.5, (mixture_count, class_count, feature_count)),
        wishart.rvs(30, np.eye(feature_count) / 30, (mixture_count, class_count), rng),
        np.ones((mixture_count, class_count), np.int64),
    )
    search = MixtureSearch(bank, class_count)
    crop_labels = rng.integers(class_count, size=(_CROP_COUNT, 32**3))
    crops = [(search.sample_features(index, labels, rng), labels) for index, labels in enumerate(crop_labels)]
    precisions = np.linalg.inv(bank.covariances)

    def score_crop(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        statistics = compute_class_statistics(torch.from_numpy(features), torch.from_numpy(labels), class_count)
        return search.compute_log_likelihoods(statistics)

    @config_context(assume_finite=True, skip_parameter_validation=True)
    def score_crop_with_baseline(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        scores = np.zeros(mixture_count)
        for class_index in range(class_count):
            samples = features[labels == class_index].astype(float)
            offsets = bank.means[:, class_index] - samples.mean(0)
            scatter_matrices = empirical_covariance(samples) + offsets[:, :, None] * offsets[:, None]
            class_scores = list(map(log_likelihood, scatter_matrices, precisions[:, class_index]))
            scores += (class_scores + np.log(bank.weights[:, class_index])) * len(samples) / len(features)
        return scores

    def run_segbridge() -> np.ndarray:
        return np.array([score_crop(*crop) for crop in crops])

    def run_baseline() -> np.ndarray:
        return np.array([score_crop_with_baseline(*crop) for crop in crops])

    relative_error = float(np.abs(run_segbridge() / run_baseline() - 1).max())
    check_agreement("the relative log-likelihood", relative_error, tolerance=1e-6)
    agreement = f"every score within {relative_error:.0e}"
    return BenchmarkCase(run_segbridge, {"covariance.log_likelihood": run_baseline}, agreement)


def create_surface_distance_benchmark(workload: Workload) -> BenchmarkCase:
    """Compute ASD and HD95 between each structure and a shifted copy with one outlier voxel.

    The baseline is the function behind MONAI's two metrics. Calling each metric would compute the distances twice.
    """
    mask_pairs = []
    for path in sorted((workload.dataset / "labelsTs").iterdir()):
        label_image = nibabel.Nifti1Image.from_filename(path)
        label_map = np.asarray(label_image.dataobj)
        for value in np.unique(label_map)[1:]:
            reference = label_map == value
            predicted = np.roll(reference, (2, -1, 1), (0, 1, 2))
            predicted[tuple(size // 3 for size in predicted.shape)] = True
            mask_pairs.append((predicted, reference, np.array(label_image.header.get_zooms(), float)))

    def run_segbridge() -> list[tuple[float | None, float | None]]:
        distances = []
        for predicted, reference, spacing in mask_pairs:
            if metrics := compute_mask_metrics(predicted, reference, np.diag([*spacing, 1])):
                distances.append((metrics.asd_mm, metrics.hd95_mm))
        return distances

    def run_baseline() -> list[tuple[float, float]]:
        distances = []
        for predicted, reference, spacing in mask_pairs:
            masks = (torch.from_numpy(predicted), torch.from_numpy(reference))
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                _, directed_distances, _ = get_edge_surface_distance(*masks, spacing=spacing.tolist(), symmetric=True)
            hd95_mm = max(float(values.quantile(0.95)) for values in directed_distances)
            distances.append((float(torch.cat(directed_distances).mean()), hd95_mm))
        return distances

    error_mm = float(np.abs(np.array(run_segbridge()) - run_baseline()).max())
    check_agreement("the surface distance in mm", error_mm, tolerance=0.01)
    return BenchmarkCase(run_segbridge, {"get_edge_surface_distance": run_baseline}, f"within {error_mm:.1g} mm")
