"""Measure the source cohort. Each patient counts once: their last scan represents them."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from shared.augmentation.copy_paste import find_variable_location_classes
from shared.config.cohort import CohortStatistics, HeldOutDice, StructureStatistics
from shared.config.plan import Plan
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.metrics.segmentation import compute_dice_by_class
from shared.mixtures.latents import compute_foreground_bounding_box
from shared.models.model import Model
from shared.postprocessing import air, connected_components, findings, position
from shared.postprocessing.masks import iterate_class_masks
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, PreprocessedCase
from shared.runtime.progress import track_progress
from shared.training.loop import RunContext
from source_site.perturbation import round_logarithmically, round_mean


class _StructureMeasurement(NamedTuple):
    """One structure in one patient."""

    log_volume: float
    is_single_component: bool
    is_air_free: bool
    relative_position: float


def measure_cohort(
    cases: Sequence[PreprocessedCase], patient_ids: Sequence[str], plan: Plan, *, min_patient_count: int
) -> CohortStatistics:
    """Return the cohort's statistics, rounded for privacy. One that covers fewer than `min_patients` is omitted."""
    measurements: list[dict[str, _StructureMeasurement]] = [{} for _ in plan.structures]
    box_sizes = {}
    slice_spacings = {}
    for case, patient_id in zip(cases, patient_ids, strict=True):
        slice_spacings[patient_id] = case.spacing[0]
        label_map = case.load_label_map()
        incomplete_classes = case.find_incomplete_classes()
        bounding_box = compute_foreground_bounding_box(label_map)
        if case.foreground_coordinates and not incomplete_classes:
            box_sizes[patient_id] = position.measure_bounding_box_size(bounding_box, case.spacing)
        for class_index, measurement in _measure_structures(case, label_map, bounding_box):
            if class_index not in incomplete_classes:
                measurements[class_index - 1][patient_id] = measurement

    variable_location_classes = find_variable_location_classes(cases, plan.class_count)
    structures = tuple(
        _aggregate_measurements(list(by_patient.values()), class_index in variable_location_classes)
        if len(by_patient) >= min_patient_count
        else None
        for class_index, by_patient in enumerate(measurements, start=1)
    )
    box_size = np.mean(list(box_sizes.values()), axis=0) if len(box_sizes) >= min_patient_count else np.zeros(3)
    depth, height, width = map(round_logarithmically, box_size)
    return CohortStatistics(
        patient_count=len(slice_spacings),
        structures=structures,
        slice_spacing=round_logarithmically(fmean(slice_spacings.values())),
        bounding_box_size_mm=(depth, height, width),
    )


def compute_held_out_dice(
    model: Model, cases: Sequence[PreprocessedCase], patient_ids: Sequence[str], run: RunContext
) -> dict[str, np.ndarray]:
    """Return each patient's Dice by structure, on the preprocessed grid."""
    predictor = SlidingWindowPredictor(model.network, run.device_context)
    cases_by_patient = dict(zip(patient_ids, cases, strict=True))
    dice_by_patient = {}
    for patient_id, case in track_progress(cases_by_patient.items(), "Scoring held-out", run.progress):
        raw_label_map = predictor.predict_label_map(case.load_image(), case.spacing[0])
        predicted = connected_components.keep_largest_components(raw_label_map, model.cohort, case.spacing)
        reference = case.load_targets()
        predicted *= reference != IGNORED_CLASS
        dice_by_patient[patient_id] = compute_dice_by_class(predicted, reference, len(model.plan.structures))
    return dice_by_patient


def aggregate_held_out_dice(dice_by_patient: Mapping[str, np.ndarray], *, min_patient_count: int) -> HeldOutDice | None:
    """Average each structure's Dice over the patients. A mean of fewer than `min_patients` values is None."""
    if len(dice_by_patient) < max(min_patient_count, 1):
        return None
    dice_by_structure = (column[~np.isnan(column)] for column in np.array(list(dice_by_patient.values())).T)
    means = (round(dice.mean()) if len(dice) >= min_patient_count else None for dice in dice_by_structure)
    return HeldOutDice(len(dice_by_patient), tuple(means))


def _measure_structures(
    case: PreprocessedCase, label_map: np.ndarray, bounding_box: np.ndarray
) -> Iterator[tuple[int, _StructureMeasurement]]:
    air_free_classes = air.measure_air_free_classes(label_map, case.load_image())
    for class_index, box, mask in iterate_class_masks(label_map):
        components = connected_components.label_connected_components(mask, box)
        centroid_slice = components.centroid_slices[components.sizes.argmax()]
        measurement = _StructureMeasurement(
            log_volume=findings.measure_log_volume(components.sizes.sum(), case.spacing),
            is_single_component=connected_components.measure_single_component(components),
            is_air_free=class_index in air_free_classes,
            relative_position=position.measure_relative_position(centroid_slice, bounding_box),
        )
        yield class_index, measurement


def _aggregate_measurements(
    measurements: Sequence[_StructureMeasurement], has_variable_location: bool
) -> StructureStatistics:
    log_volumes, single_component_flags, air_free_flags, relative_positions = zip(*measurements, strict=True)
    log_volume_std = round_logarithmically(np.std(log_volumes))
    is_single, is_usually_single = connected_components.aggregate_patient_components(single_component_flags)
    return StructureStatistics(
        patient_count=len(measurements),
        log_volume_mean=round_mean(float(np.mean(log_volumes)), log_volume_std, len(measurements)),
        log_volume_std=log_volume_std,
        is_single_component=is_single,
        is_usually_single_component=is_usually_single,
        has_variable_location=has_variable_location,
        is_air_free=air.aggregate_patient_air_free(air_free_flags, has_variable_location=has_variable_location),
        relative_slice_position=position.aggregate_patient_positions(
            relative_positions, is_single_component=is_single, has_variable_location=has_variable_location
        ),
    )
