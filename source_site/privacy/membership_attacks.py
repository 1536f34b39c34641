"""Membership inference attacks, which try to distinguish a model's training patients from held-out patients.

The attacker has the bundle and every candidate's scan and labels, but not the training split. Each attack assigns
each patient a score; a higher score indicates membership. The attacks on the weights use every network of the bundle.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np
import torch
from scipy.spatial.distance import cdist

from shared.inference.auxiliary import AuxiliaryPredictor
from shared.inference.predictor import Predictor
from shared.mixtures.bank import MixtureBank, SufficientStatistics
from shared.models.model import Model
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, PreprocessedCase
from shared.runtime.device import DeviceContext
from shared.runtime.progress import Progress, track_progress
from source_site.mixtures.crops import CropStatistics, extract_crop_features

_COVARIANCE_SHRINKAGE = 0.1


@dataclass(frozen=True, eq=False)
class _AttackFeatures:
    """The statistics of one scan that the attacks compare with the bundle."""

    confidence: float
    latent_means: np.ndarray
    nearest_component_distance: float
    log_volumes: np.ndarray


def compute_attack_scores(
    model: Model,
    cases: Sequence[PreprocessedCase],
    patient_ids: Sequence[str],
    device_context: DeviceContext,
    progress: Progress,
) -> dict[str, dict[str, float]]:
    """Return the scores by patient ID, then by attack name. Each patient is represented by their last case."""
    network = device_context.move_module_to_device(model.network.fuse_for_inference())
    cases_by_patient = dict(zip(patient_ids, cases, strict=True))
    class_count = model.plan.class_count
    bank = model.bank.merge_components(class_count)
    case_features = []
    for case in track_progress(cases_by_patient.values(), "Auditing", progress):
        crops = [crop.compute_statistics(class_count) for crop in extract_crop_features(network, case, device_context)]
        case_features.append(_compute_attack_features(case, crops, bank))

    confidences = [[features.confidence for features in case_features]]
    for auxiliary_network in model.auxiliary_networks:
        predictor = AuxiliaryPredictor(auxiliary_network, model.plan, device_context)
        tracked_cases = track_progress(cases_by_patient.values(), "Auditing an auxiliary network", progress)
        confidences.append([measure_confidence(predictor, case) for case in tracked_cases])

    class_weights = np.where(bank.weights.any(0), bank.weights.sum(0), np.nan)
    released_means = (bank.weights[..., None] * bank.means).sum(0) / class_weights[:, None]
    released_log_volumes = np.array(
        [structure.log_volume_mean if structure else np.nan for structure in model.cohort.structures]
    )
    latent_means = np.array([features.latent_means.ravel() for features in case_features])
    log_volumes = np.array([features.log_volumes for features in case_features])
    scores_by_attack = {
        **compute_confidence_scores(confidences),
        "bank-means": compute_likelihood_ratio_scores(latent_means, released_means.ravel()),
        "bank-nearest": [-features.nearest_component_distance for features in case_features],
        "statistics": compute_likelihood_ratio_scores(log_volumes, released_log_volumes),
    }
    return {
        patient_id: {attack: float(scores[index]) for attack, scores in scores_by_attack.items()}
        for index, patient_id in enumerate(cases_by_patient)
    }


def compute_confidence_scores(confidences: Sequence[Sequence[float]]) -> dict[str, list[float]]:
    """Return the scores of the attacks on the weights, by attack name.

    With auxiliary networks, there is an attack on each, and two on their combination: the mean over all networks,
    and the predicting network's excess over the others, which serve as a reference for a patient's difficulty.

    Args:
        confidences: Shape (network_count, patient_count). The predicting network is first.
    """
    scores = {"weights": list(confidences[0])}
    if len(confidences) == 1:
        return scores
    for index, auxiliary_confidences in enumerate(confidences[1:]):
        scores[f"auxiliary-{ascii_lowercase[index]}"] = list(auxiliary_confidences)  # An attack's name has no digits.
    z_scores = (confidences - np.mean(confidences, 1, keepdims=True)) / (np.std(confidences, 1, keepdims=True) + 1e-9)
    scores["all-networks"] = z_scores.mean(axis=0).tolist()
    scores["network-contrast"] = (z_scores[0] - z_scores[1:].mean(axis=0)).tolist()
    return scores


def compute_likelihood_ratio_scores(features: np.ndarray, released_mean: np.ndarray) -> list[float]:
    """Score how far `released_mean` is shifted toward each patient, by the likelihood-ratio test of Homer et al.

    Args:
        features: Shape (patient_count, feature_count). NaN marks a feature that a patient lacks.
        released_mean: Shape (feature_count,). NaN marks a feature that was withheld.
    """
    is_usable = ~np.isnan(released_mean) & (np.sum(~np.isnan(features), axis=0) > 1)
    features = features[:, is_usable]
    mean = np.nanmean(features, axis=0)
    standard_deviation = np.nanstd(features, axis=0) + 1e-9
    features = np.nan_to_num((features - mean) / standard_deviation)
    released_mean = (released_mean[is_usable] - mean) / standard_deviation

    patient_count, feature_count = features.shape
    precision = np.linalg.inv(features.T @ features / patient_count + _COVARIANCE_SHRINKAGE * np.eye(feature_count))
    reference_means = -features / (patient_count - 1)  # The leave-one-out means, because the features are centered.
    return np.einsum("pi,ij,pj->p", features - reference_means, precision, released_mean - reference_means).tolist()


def measure_confidence(predictor: Predictor, case: PreprocessedCase) -> float:
    """Return the mean probability of the reference class, with equal weight on each class that is present."""
    targets = case.load_targets()
    confidence_sums = np.zeros(IGNORED_CLASS + 1)
    start = 0
    for slab in predictor.iterate_probability_slabs(case.load_image(), case.spacing[0]):
        slab_targets = targets[start : start + slab.shape[1]]
        class_indices = torch.from_numpy(np.minimum(slab_targets, len(slab) - 1)).to(slab.device).long()
        confidence = slab.gather(0, class_indices[None]).numpy(force=True)
        confidence_sums += np.bincount(slab_targets.ravel(), confidence.ravel(), len(confidence_sums))
        start += slab.shape[1]
    voxel_counts = np.bincount(targets.ravel(), minlength=len(confidence_sums))
    return _average_confidence(confidence_sums[:IGNORED_CLASS], voxel_counts[:IGNORED_CLASS])


def _average_confidence(confidence_sums: np.ndarray, voxel_counts: np.ndarray) -> float:
    is_present = voxel_counts > 0
    return float((confidence_sums[is_present] / voxel_counts[is_present]).mean())


def _compute_attack_features(case: PreprocessedCase, crops: list[CropStatistics], bank: MixtureBank) -> _AttackFeatures:
    moments = SufficientStatistics.stack([crop.moments for crop in crops])
    voxel_counts = np.sum([crop.voxel_counts for crop in crops], axis=0)
    is_present = voxel_counts > 0
    crop_means, _ = moments.estimate_gaussians(ridge=0.0)
    case_means, _ = moments.sum_statistics().estimate_gaussians(ridge=0.0)

    distances = []
    for class_index in np.flatnonzero(is_present & bank.weights.any(axis=0)):
        class_crop_means = crop_means[moments.count[:, class_index] > 0, class_index]
        class_bank_means = bank.means[bank.weights[:, class_index] > 0, class_index]
        distances.append(cdist(class_crop_means, class_bank_means).min(axis=1).mean())

    label_counts = np.bincount(case.load_label_map().ravel(), minlength=len(voxel_counts))
    volumes_ml = label_counts[1:] * math.prod(case.spacing) / 1000
    volumes_ml[[index - 1 for index in case.find_incomplete_classes()]] = 0  # The cohort statistics omit them too.
    return _AttackFeatures(
        confidence=_average_confidence(np.sum([crop.confidence_sums for crop in crops], axis=0), voxel_counts),
        latent_means=np.where(is_present[:, None], case_means, np.nan),
        nearest_component_distance=float(np.mean(distances)),
        log_volumes=np.log(np.where(volumes_ml > 0, volumes_ml, np.nan)),
    )
