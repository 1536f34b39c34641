"""Fitting the Dice calibration, on the source's labeled patients under simulated domain shifts."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from shared.augmentation.intensity import IntensityAugmentationConfig, augment_intensity
from shared.config.calibration import INTERVAL_QUANTILES, DiceCalibration, compute_error_scale
from shared.config.cohort import CohortStatistics
from shared.inference.predictor import Predictor
from shared.metrics.segmentation import compute_dice_by_class, compute_mean_agreement
from shared.postprocessing.connected_components import keep_largest_components
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, PreprocessedCase
from shared.runtime.progress import track_progress
from shared.training.loop import RunContext

_SHIFT_SEED_KEY = "simulated shift"


def measure_agreement_and_dice(
    predictors: Sequence[Predictor],
    cases: Sequence[PreprocessedCase],
    cohort: CohortStatistics,
    shift: IntensityAugmentationConfig,
    run: RunContext,
    *,
    include_unshifted: bool = True,
) -> np.ndarray:
    """Return (segmentations, structures, 2): each predictor's agreement with the others, and its true Dice.

    Each case is segmented after a random `shift`, and also as it is if `include_unshifted`. Each image has one
    segmentation for each predictor, in order. Both values are NaN for a correctly absent structure.
    """
    structure_count = len(cohort.structures)
    measurements = []
    for index, case in enumerate(track_progress(cases, "Calibrating expected Dice", run.progress)):
        targets = case.load_targets()
        with run.device_context.fork_rng(run.create_rng(_SHIFT_SEED_KEY, index)):
            shifted_image = _simulate_shift(case, shift, run)
        for image in (case.load_image(), shifted_image) if include_unshifted else (shifted_image,):
            label_maps = [
                keep_largest_components(predictor.predict_label_map(image, case.spacing[0]), cohort, case.spacing)
                * (targets != IGNORED_CLASS)
                for predictor in predictors
            ]
            for label_map in label_maps:
                others = [other for other in label_maps if other is not label_map]
                agreement = compute_mean_agreement(label_map, others, structure_count)
                measurements.append(np.c_[agreement, compute_dice_by_class(label_map, targets, structure_count)])
    return np.array(measurements)


def fit_calibration(measurements: np.ndarray, patient_count: int) -> DiceCalibration | None:
    """Return the calibration for the result of `measure_agreement_and_dice`, or None if agreement predicts nothing."""
    measurements = np.where(np.isnan(measurements).any(axis=2, keepdims=True), np.nan, measurements)
    measurements = measurements[~np.isnan(measurements).all(axis=(1, 2))]
    agreement, dice = measurements[~np.isnan(measurements[..., 0])].T
    if len(set(agreement)) < 2:
        return None
    slope, intercept = np.polyfit(agreement, dice, 1)
    if not 0 < slope <= 10:
        return None
    calibration = DiceCalibration(patient_count, round(intercept), round(slope, 2), (0, 0), (0, 0))
    case_estimates = np.nanmean(calibration.estimate_dice(measurements[..., 0]), axis=1)
    return replace(
        calibration,
        structure_errors=_compute_error_quantiles(dice, calibration.estimate_dice(agreement)),
        case_errors=_compute_error_quantiles(np.nanmean(measurements[..., 1], axis=1), case_estimates),
    )


def average_calibrations(calibrations: Sequence[DiceCalibration]) -> DiceCalibration:
    """Return the mean of the lines, with the widest of the intervals and the smallest of the patient counts."""

    def find_widest_errors(errors: list[tuple[float, float]]) -> tuple[float, float]:
        return min(lower for lower, _ in errors), max(upper for _, upper in errors)

    return DiceCalibration(
        patient_count=min(calibration.patient_count for calibration in calibrations),
        intercept=round(fmean(calibration.intercept for calibration in calibrations)),
        slope=round(fmean(calibration.slope for calibration in calibrations), 2),
        structure_errors=find_widest_errors([calibration.structure_errors for calibration in calibrations]),
        case_errors=find_widest_errors([calibration.case_errors for calibration in calibrations]),
    )


def _compute_error_quantiles(dice: np.ndarray, expected_dice: np.ndarray) -> tuple[float, float]:
    lower, upper = np.quantile((dice - expected_dice) / compute_error_scale(expected_dice), INTERVAL_QUANTILES)
    return round(min(float(lower), 0), 2), round(max(float(upper), 0), 2)


def _simulate_shift(case: PreprocessedCase, shift: IntensityAugmentationConfig, run: RunContext) -> np.ndarray:
    image = run.device_context.copy_to_device_async(case.load_image()).float()
    label_maps = run.device_context.copy_to_device_async(case.load_label_map()).expand(image.shape)
    return augment_intensity(image, label_maps, shift).to(torch.float16).numpy(force=True)
