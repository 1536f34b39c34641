"""The quality estimate of one case, and the reasons to review it."""

import math

import numpy as np

from shared.config.calibration import compute_error_scale
from shared.models.model import Model
from target_site.quality.indicators import QualityIndicators, compute_mean_score
from target_site.quality.schema import CASE_REVIEW_DICE, CaseQuality, DiceEstimate
from target_site.quality.volumes import StructureVolumes

CASE_REVIEW_SCORE = 85.0
"""The counterpart of `CASE_REVIEW_DICE` for an uncalibrated score."""
STRUCTURE_REVIEW_SCORE = 60.0
_MAX_REPORTED_STRUCTURES = 3


def estimate_case_quality(
    indicators: QualityIndicators, confidences: np.ndarray, volumes: StructureVolumes, model: Model
) -> CaseQuality:
    """Combine a case's measurements into its scores and review reasons.

    Args:
        indicators: The measurements on the preprocessed grid.
        confidences: Each structure's mean probability. Only an uncalibrated score uses it.
        volumes: The volumes of the result on the native grid.
        model: The model that made the prediction.
    """
    names = [structure.name for structure in model.plan.structures]
    calibration = model.calibration
    scores = calibration.estimate_dice(indicators.agreement) if calibration else indicators.score * confidences
    # A small structure can be present on the preprocessed grid and absent from the result.
    is_found = volumes.kept_ml > 0
    scores[~is_found & (~np.isnan(scores) | (indicators.volume_plausibility == 0))] = 0
    case_score = compute_mean_score(scores)

    case_threshold = CASE_REVIEW_DICE if calibration else CASE_REVIEW_SCORE
    threshold = case_threshold if (case_score or 0) < case_threshold else STRUCTURE_REVIEW_SCORE
    # Networks can agree on a structure that is anatomically implausible, which no simulated shift teaches.
    review_scores = np.fmin(scores, 100 * indicators.plausibility)
    reasons = []
    if is_found.any():
        for index in np.argsort(review_scores)[:_MAX_REPORTED_STRUCTURES]:
            if review_scores[index] < threshold and is_found[index]:
                reasons.append(f"{names[index]} {_find_main_reason(index, indicators, confidences, model)}")
            elif review_scores[index] < threshold:
                reasons.append(f"{names[index]} was not found")
    else:
        reasons.append("Nothing was found")
    expected_dice = None
    structure_expected_dice = {}
    if calibration and case_score is not None:
        expected_dice = _create_estimate(case_score, calibration.case_errors)
        for name, score, is_present in zip(names, scores, is_found, strict=True):
            if not math.isnan(score):
                structure_expected_dice[name] = _create_estimate(
                    score, calibration.structure_errors if is_present else (0, 0)
                )
    return CaseQuality(
        score=_round_score(case_score),
        structures={name: _round_score(score) for name, score in zip(names, scores, strict=True)},
        volumes_ml=volumes.tabulate(names, volumes.kept_ml),
        reasons=(*reasons, *volumes.describe_removals(names)),
        removed_ml=volumes.tabulate(names, volumes.removed_ml),
        expected_dice=expected_dice,
        structure_expected_dice=structure_expected_dice,
    )


def _create_estimate(expected_dice: float, errors: tuple[float, float]) -> DiceEstimate:
    bounds = expected_dice + compute_error_scale(expected_dice) * np.array((0, *errors))
    value, lower, upper = bounds.clip(0, 100).round(1).tolist()
    return DiceEstimate(value=value, lower=lower, upper=upper)


def _find_main_reason(index: int, indicators: QualityIndicators, confidences: np.ndarray, model: Model) -> str:
    """Return the review reason whose factor is lowest for structure `index`."""
    volume_ml = indicators.volumes_ml[index]
    if not volume_ml:
        return "is unusually small"
    statistics = model.cohort.structures[index]
    size = "large" if statistics and math.log(volume_ml) > statistics.log_volume_mean else "small"
    factors = {
        "differs between networks" if model.auxiliary_networks else "is unstable": indicators.agreement / 100,
        f"is unusually {size}": indicators.volume_plausibility,
        "lies far from its usual place": indicators.position_score,
        "takes in air": indicators.non_air_fraction,
        "has an uncertain outline": confidences,
    }
    return min(factors, key=lambda reason: factors[reason][index])


def _round_score(score: float | None) -> float | None:
    return None if score is None or math.isnan(score) else round(float(score), 1)
