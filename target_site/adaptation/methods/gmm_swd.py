"""GMM-SWD (3D-SFUDA's Algorithm 1, lines 18 to 29): align the target's latent features with the source's mixtures.

The source's Gaussian mixture models (GMM) provide samples, and the loss is the sliced Wasserstein distance (SWD).
"""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from shared.config.validation import check_non_negative, check_positive, check_range
from shared.mixtures.bank import COVARIANCE_RIDGE, SufficientStatistics
from shared.mixtures.latents import (
    compute_class_statistics,
    compute_foreground_bounding_box,
    compute_relative_position,
    flatten_feature_map,
)
from shared.models.provenance import MIN_PLAUSIBLE_SCORE
from shared.networks.segmenter import Segmenter
from shared.storage.digests import digest_schema
from shared.storage.keys import stored_as
from shared.training.loop import optimise
from shared.training.stages import Stage
from target_site.adaptation.evaluator import ModelEvaluator
from target_site.adaptation.methods.mixture_search import MixtureSearch
from target_site.adaptation.methods.recalibration import recalibrate_batch_norm
from target_site.adaptation.methods.sliced_wasserstein import compute_sliced_wasserstein, sample_directions
from target_site.adaptation.selection import ModelSelector
from target_site.adaptation.task import AdaptationResult, Task

_MAX_EM_ITERATIONS = 10
_SHAPE_ESTIMATION_STAGE = Stage(key="Estimating shapes", label="Estimating shapes")
_ALIGNMENT_STAGE = Stage(key="Aligning with GMM-SWD", label="Aligning with GMM-SWD")


@digest_schema("Settings", "reach trust shape_weight projections points rate steps preadapt target_em")
@dataclass(frozen=True)
class GmmSwdSettings:
    """GMM-SWD's hyperparameters and ablations."""

    search_radius: float = field(default=0.1, metadata=stored_as("reach"))
    """As a fraction of the bounding box of all structures."""
    prediction_weight: float | None = field(default=None, metadata=stored_as("trust"))
    """The weight of the frozen model's class counts and shapes, from 0 to 1. The mixture's counts have the remainder.

    The paper uses 1, which cannot recover a missed organ. None derives it from the model's mean quality score.
    """
    shape_weight: float = 0.1
    projection_count: int = field(default=100, metadata=stored_as("projections"))
    point_count: int = field(default=16384, metadata=stored_as("points"))
    """The number of voxels sampled from each batch."""
    learning_rate: float = field(default=2e-4, metadata=stored_as("rate"))
    step_count: int = field(default=200, metadata=stored_as("steps"))
    recalibrate_first: bool = field(default=True, metadata=stored_as("preadapt"))
    """Recalibrate batch norm before estimating shapes. The paper uses the unchanged source model."""
    use_target_em: bool = field(default=False, metadata=stored_as("target_em"))
    """Search with a mixture that EM fits to the crop (line 24), not with the statistics of its predicted classes."""

    def __post_init__(self) -> None:
        check_non_negative("reach", self.search_radius)
        check_range("trust", self.prediction_weight or 0, 0, 1)
        check_non_negative("shape_weight", self.shape_weight)
        check_range("projections", self.projection_count, 1, 1000)
        check_range("points", self.point_count, 256, 1 << 20)
        check_non_negative("rate", self.learning_rate)
        check_positive("steps", self.step_count)


DEFAULT_SETTINGS = GmmSwdSettings()
# The learning rate is the authors'. It is too small to change a weight, so only the running statistics change.
PAPER_SETTINGS = GmmSwdSettings(
    prediction_weight=1.0, point_count=131072, learning_rate=1e-10, recalibrate_first=False, use_target_em=True
)


def fit_target_mixture(points: np.ndarray, initial: SufficientStatistics) -> SufficientStatistics:
    """Fit a mixture to a crop's latent `points` by EM, starting from the statistics of its predicted classes."""
    from sklearn.exceptions import ConvergenceWarning  # Slow to import.
    from sklearn.mixture import GaussianMixture

    is_present = initial.count > 0
    means, covariances = initial.estimate_gaussians(ridge=COVARIANCE_RIDGE)
    mixture = GaussianMixture(
        int(is_present.sum()),
        reg_covar=COVARIANCE_RIDGE,
        max_iter=_MAX_EM_ITERATIONS,
        init_params="random",
        random_state=0,
        weights_init=initial.count[is_present] / initial.count.sum(),
        means_init=means[is_present],
        precisions_init=np.linalg.inv(covariances[is_present]),
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(points)
    weights = np.zeros_like(initial.count)
    weights[is_present] = mixture.weights_
    means[is_present] = mixture.means_
    covariances[is_present] = mixture.covariances_
    return SufficientStatistics.from_gaussians(weights * len(points), means, covariances)


def compute_count_loss(latents: Tensor, samples: Tensor, directions: Tensor) -> Tensor:
    """Return the SWD over all points. It depends on the class counts of `samples`, but not on their order."""
    return compute_sliced_wasserstein(latents, samples, directions)


def compute_shape_loss(latents: Tensor, samples: Tensor, labels: Tensor, directions: Tensor) -> Tensor:
    """Return the mean over classes of the SWD among the points with that label, which depends on their positions."""
    distances = []
    for class_index in labels.unique():
        indices = (labels == class_index).nonzero()[:, 0].to(latents.device, non_blocking=True)
        distances.append(compute_sliced_wasserstein(latents[indices], samples[indices], directions))
    return torch.stack(distances).mean()


class GmmSwdObjective:
    """The loss of `student` on random batches of a pseudo-labeled task."""

    def __init__(self, task: Task, student: Segmenter, settings: GmmSwdSettings, prediction_weight: float) -> None:
        self._student = student
        self._settings = settings
        self._prediction_weight = prediction_weight
        self._device_context = task.run.device_context
        self._class_count = task.source.plan.class_count
        self._search = MixtureSearch(task.source.bank, self._class_count)
        self._sampler = task.sampler()
        self._bounding_boxes = [compute_foreground_bounding_box(case.load_label_map()) for case in task.cases]

    def compute_loss(self, rng: Generator) -> Tensor:
        """Sample a batch, and return the weighted sum of its count loss and its shape loss."""
        copy_to_device = self._device_context.copy_to_device_async
        batch = self._sampler.draw(rng)
        with self._device_context.autocast():
            features = flatten_feature_map(self._student.latent(batch.images))
        points_per_crop = self._settings.point_count // len(features)
        voxel_indices = copy_to_device(rng.integers(features.shape[1], size=points_per_crop))
        latents = features[:, voxel_indices].float()
        # The bank is searched on the CPU, so each step synchronizes with the GPU here.
        labels = batch.classes.flatten(1)[:, voxel_indices].cpu()
        crops = zip(latents.detach().cpu(), labels, batch.case_indices, batch.centers, strict=True)
        samples = []
        for crop_latents, crop_labels, case_index, center in crops:
            position = compute_relative_position(center, self._bounding_boxes[case_index])
            samples.append(self._sample_source_features(crop_latents, crop_labels, position, rng))
        count_samples, shape_samples = (copy_to_device(np.concatenate(arrays)) for arrays in zip(*samples, strict=True))

        latents = latents.flatten(0, 1)
        directions = copy_to_device(sample_directions(self._settings.projection_count, latents.shape[1], rng))
        shape_loss = compute_shape_loss(latents, shape_samples, labels.flatten(), directions)
        count_loss = compute_count_loss(latents, count_samples, directions)
        return count_loss + self._prediction_weight * self._settings.shape_weight * shape_loss

    def _sample_source_features(
        self, latents: Tensor, labels: Tensor, position: np.ndarray, rng: Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Lines 24 to 26: find one crop's best mixture, and sample it for the count loss and for the shape loss."""
        statistics = compute_class_statistics(latents, labels, self._class_count)
        query = fit_target_mixture(latents.double().numpy(), statistics) if self._settings.use_target_em else statistics
        mixture_index = self._search.find_best_mixture(query, position, search_radius=self._settings.search_radius)
        class_probabilities = (
            self._prediction_weight * statistics.count / len(labels)
            + (1 - self._prediction_weight) * self._search.bank.weights[mixture_index]
        )
        sampled_labels = rng.choice(self._class_count, len(labels), p=class_probabilities)
        count_samples = self._search.sample_features(mixture_index, sampled_labels, rng)
        shape_samples = self._search.sample_features(mixture_index, labels.numpy(), rng)
        return count_samples, shape_samples


def adapt(task: Task, settings: GmmSwdSettings = DEFAULT_SETTINGS) -> AdaptationResult:
    """Return the result of `align`, unless the source's auxiliary networks show that it is no improvement.

    The alignment moves uncertain voxels toward the confident mixture of their predicted class, which entrenches the
    errors of a network that was already good.
    """
    network = align(task, settings)
    if not task.source.auxiliary_networks:
        return AdaptationResult(network)
    selector = ModelSelector(task)
    selector.evaluate_candidate("gmm-swd", network, is_chained=True)
    result = selector.get_result()
    if selector.best_score >= MIN_PLAUSIBLE_SCORE:
        return result
    return _select_by_perturbation(task, network, result)


def _select_by_perturbation(task: Task, network: Segmenter, auxiliary_result: AdaptationResult) -> AdaptationResult:
    """Repeat a selection in which every score was implausible, if the auxiliary networks were the cause.

    They were if the unadapted network is consistent under perturbation. Alignment can make errors consistent too, so
    `network` is still rejected if it lowered the agreement with the auxiliary networks.
    """
    selector = ModelSelector(task.drop_auxiliary_networks())
    if selector.best_score < MIN_PLAUSIBLE_SCORE:
        return auxiliary_result
    baseline, aligned, *_ = auxiliary_result.candidates
    if aligned.score >= baseline.score:
        selector.evaluate_candidate("gmm-swd", network, is_chained=True)
    result = selector.get_result()
    auxiliary_candidates = (
        replace(candidate, name=f"{candidate.name}, by auxiliary networks", is_selected=False)
        for candidate in (baseline, aligned)
    )
    return replace(result, candidates=(*result.candidates, *auxiliary_candidates))


def align(task: Task, settings: GmmSwdSettings = DEFAULT_SETTINGS) -> Segmenter:
    """Estimate each scan's shapes once, then train the backbone while the classifier is frozen."""
    student = recalibrate_batch_norm(task) if settings.recalibrate_first else task.source_network()
    prediction_weight = settings.prediction_weight
    if prediction_weight is None:
        prediction_weight = (ModelEvaluator(task, student).compute_mean_quality_score("shapes") / 100) ** 2
    labeled_task = task.labelled_by(student, _SHAPE_ESTIMATION_STAGE)
    objective = GmmSwdObjective(labeled_task, student, settings, prediction_weight)
    student.classifier.requires_grad_(False)
    for parameter in student.backbone.get_pretrained_parameters():
        parameter.requires_grad_(False)
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, settings.learning_rate, fused=True)
    step_count = task.steps or settings.step_count
    optimise(student, [optimizer], objective.compute_loss, steps=step_count, stage=_ALIGNMENT_STAGE, run=task.run)
    return student.requires_grad_()
