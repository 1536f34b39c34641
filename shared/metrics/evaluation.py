"""`evaluate`: scoring of predictions against reference labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from operator import or_
from pathlib import Path
from statistics import fmean

import numpy as np

from shared.config.options import DEFAULT_NSD_TOLERANCE_MM, NSD_TOLERANCE_CONSTRAINT, LabelSelection
from shared.datasets.case import collect_case_errors
from shared.datasets.dataset_json import read_dataset_json
from shared.datasets.label_mapping import LabelTable
from shared.datasets.reading import read_labels
from shared.datasets.scoring_pairs import ScoringPair, pair_for_scoring
from shared.errors import InputError, raise_input_errors
from shared.io.labels.grids import compute_enclosing_geometry
from shared.io.labels.source import RasterizedLabels
from shared.io.scan import Geometry, LabelMap
from shared.metrics.confidence_interval import Interval, compute_dice_interval, compute_mean_interval
from shared.metrics.segmentation import SegmentationMetrics, compute_mask_metrics
from shared.runtime.progress import Progress, track_progress


@dataclass(frozen=True)
class Evaluation:
    """Metrics by case and by structure. A structure that is absent from both sides of a case has none.

    Attributes:
        mean: The mean over all cases and structures. Distances omit structures that only one side has.
        structures: The mean over cases, by structure name.
        cases: The metrics by case name and structure name.
        mean_dice_interval: The 95% confidence interval of `mean.dice`. None with fewer than two cases.
        dice_intervals: The same interval for each structure.
        missed_or_invented: The number of structures, over all cases, that only one side has.
        unscored: The names of the predictions that have no reference.
        nsd_tolerance_mm: The distance within which two surfaces agree, for the surface Dice.
        mean_nsd_interval: The 95% confidence interval of `mean.nsd`.
        nsd_intervals: The same interval for each structure.
        mean_hd95_interval: The 95% confidence interval of `mean.hd95_mm`.
        hd95_intervals: The same interval for each structure.
    """

    mean: SegmentationMetrics
    structures: dict[str, SegmentationMetrics]
    cases: dict[str, dict[str, SegmentationMetrics]]
    mean_dice_interval: Interval | None
    dice_intervals: dict[str, Interval | None]
    missed_or_invented: int
    unscored: tuple[str, ...]
    nsd_tolerance_mm: float = DEFAULT_NSD_TOLERANCE_MM
    mean_nsd_interval: Interval | None = None
    nsd_intervals: dict[str, Interval | None] = field(default_factory=dict)
    mean_hd95_interval: Interval | None = None
    hd95_intervals: dict[str, Interval | None] = field(default_factory=dict)


def evaluate_predictions(
    predictions: Path,
    references: Path,
    labels: LabelSelection | None,
    progress: Progress,
    nsd_tolerance_mm: float = DEFAULT_NSD_TOLERANCE_MM,
) -> Evaluation:
    """Score each prediction against its reference. Structures are matched by name where both sides have names."""
    if not NSD_TOLERANCE_CONSTRAINT.is_satisfied(nsd_tolerance_mm):
        raise InputError(f"nsd_tolerance must be {NSD_TOLERANCE_CONSTRAINT.description}, got {nsd_tolerance_mm}.")
    pairs, unscored = pair_for_scoring(predictions, references)
    reference_directory = references.resolve().parent if references.is_file() else references.resolve()
    has_dataset_json = (reference_directory / "dataset.json").is_file()
    metadata = read_dataset_json(reference_directory if has_dataset_json else reference_directory.parent)
    sources = (source for pair in pairs.values() for source in (pair.prediction, pair.reference))
    label_table = LabelTable.build(metadata, sources, labels)
    scores_by_case: dict[str, dict[str, SegmentationMetrics]] = {}
    structures: dict[str, tuple[int, ...]] = {}
    problems: list[str] = []
    presence_mismatch_count = 0
    for case_name in track_progress(sorted(pairs), "Scoring", progress):
        with collect_case_errors(case_name, problems):
            prediction, reference = _read_pair(pairs[case_name], label_table)
            predicted_values = set(prediction.list_values())
            reference_values = set(reference.list_values())
            case_structures = _list_structures(predicted_values | reference_values, label_table)
            structures |= case_structures
            scores_by_case[case_name] = score_structures(prediction, reference, case_structures, nsd_tolerance_mm)
            presence_mismatch_count += sum(
                predicted_values.isdisjoint(values) != reference_values.isdisjoint(values)
                for values in case_structures.values()
            )
    raise_input_errors(problems)

    if not structures:
        raise InputError("There is nothing to score: no prediction or reference has a structure in it.")
    evaluation = aggregate_case_metrics(
        scores_by_case, sorted(structures, key=structures.__getitem__), nsd_tolerance_mm
    )
    return replace(evaluation, missed_or_invented=presence_mismatch_count, unscored=unscored)


def aggregate_case_metrics(
    scores_by_case: dict[str, dict[str, SegmentationMetrics]],
    structure_names: Sequence[str],
    nsd_tolerance_mm: float,
    patient_ids: Mapping[str, object] | None = None,
) -> Evaluation:
    """Return the means and their intervals, with `missed_or_invented` and `unscored` empty.

    Args:
        scores_by_case: The metrics by case name and structure name. There must be at least one.
        structure_names: The order of the structures. One that no case has is omitted.
        nsd_tolerance_mm: The tolerance that the metrics were computed with.
        patient_ids: By case name. The intervals treat a patient's cases as correlated. By default, each case is
            another patient's.
    """
    cases_by_patient = defaultdict(list)
    for case_name, scores in scores_by_case.items():
        cases_by_patient[patient_ids[case_name] if patient_ids else case_name].append(scores)

    def select_scores(*names: str) -> list[list[SegmentationMetrics]]:
        """Return each patient's metrics of the structures `names`."""
        return [[case[name] for case in cases for name in names if name in case] for cases in cases_by_patient.values()]

    all_scores = select_scores(*structure_names)
    structures = {name: clusters for name in structure_names if any(clusters := select_scores(name))}
    return Evaluation(
        mean=_average_metrics(all_scores),
        structures={name: _average_metrics(scores) for name, scores in structures.items()},
        cases=scores_by_case,
        mean_dice_interval=compute_dice_interval(all_scores),
        dice_intervals={name: compute_dice_interval(scores) for name, scores in structures.items()},
        missed_or_invented=0,
        unscored=(),
        nsd_tolerance_mm=nsd_tolerance_mm,
        mean_nsd_interval=_compute_nsd_interval(all_scores),
        nsd_intervals={name: _compute_nsd_interval(scores) for name, scores in structures.items()},
        mean_hd95_interval=_compute_hd95_interval(all_scores),
        hd95_intervals={name: _compute_hd95_interval(scores) for name, scores in structures.items()},
    )


def _read_pair(pair: ScoringPair, label_table: LabelTable) -> tuple[RasterizedLabels, RasterizedLabels]:
    """Return the prediction and the reference on one grid, both without the voxels that the reference ignores."""
    prediction_labels = label_table.map_source(pair.prediction)
    reference_labels = label_table.map_source(pair.reference)
    geometry = _find_geometry(pair)
    if geometry or pair.reference.has_scan_geometry:
        reference = read_labels(reference_labels, reference_geometry=geometry)
        prediction = read_labels(
            prediction_labels, reference_geometry=reference.geometry, titles=("the prediction", "the label")
        )
    else:
        prediction = read_labels(prediction_labels)
        reference = read_labels(reference_labels, reference_geometry=prediction.geometry)
    if reference.ignored_mask is not None:
        prediction = replace(prediction, voxels=prediction.voxels * ~reference.ignored_mask)
    return prediction, reference


def _find_geometry(pair: ScoringPair) -> Geometry | None:
    """Return the grid to score on, or None to use that of the side which is stored on the scan's grid."""
    if pair.scan:
        return pair.scan.read()[1]
    sources = (pair.reference, pair.prediction)
    has_scan_geometry = any(source.has_scan_geometry for source in sources)
    geometries = []
    for source in sources:
        if source.uses_acquired_slices or not has_scan_geometry:
            geometries += source.read_geometries()
    if has_scan_geometry:
        return next((geometry for geometry in geometries if geometry.slice_stack), None)
    if not geometries:
        raise InputError(
            f"{pair.reference.display_name} and {pair.prediction.display_name} hold contours, which have no grid. "
            "Keep the series beside the labels, or in images/ beside labels/."
        )
    return compute_enclosing_geometry(geometries)


def _list_structures(present_values: set[int], label_table: LabelTable) -> dict[str, tuple[int, ...]]:
    """Return the label values of each structure that is present. A region is scored whole, as nnU-Net does."""
    regions = {name: values for name, values in label_table.regions.items() if present_values.intersection(values)}
    names = {value: label_table.get_name(value) for value in sorted(present_values)}
    for name, value_count in Counter(names.values()).items():
        if value_count > 1:
            raise InputError(
                f"{value_count} label values have the same name, {name!r}. Give each a unique name in dataset.json."
            )
    return {name: (value,) for value, name in names.items()} | regions


def score_structures(
    prediction: LabelMap, reference: LabelMap, structures: Mapping[str, tuple[int, ...]], nsd_tolerance_mm: float
) -> dict[str, SegmentationMetrics]:
    """Score two label maps on one grid. `structures` gives each name's label values; one in neither map is omitted."""
    geometry = reference.geometry
    scores = {}
    for name, values in structures.items():
        predicted_mask = _select_voxels(prediction, values)
        reference_mask = _select_voxels(reference, values)
        if score := compute_mask_metrics(predicted_mask, reference_mask, geometry.affine, nsd_tolerance_mm):
            scores[name] = score if geometry.has_physical_spacing else SegmentationMetrics(score.dice, None, None)
    return scores


def _select_voxels(labels: LabelMap, values: tuple[int, ...]) -> np.ndarray:
    return reduce(or_, (labels.voxels == value for value in values))


def _compute_nsd_interval(clusters: list[list[SegmentationMetrics]]) -> Interval | None:
    return compute_mean_interval([[score.nsd for score in scores] for scores in clusters], max_value=100.0)


def _compute_hd95_interval(clusters: list[list[SegmentationMetrics]]) -> Interval | None:
    return compute_mean_interval([[score.hd95_mm for score in scores] for scores in clusters])


def _average_metrics(clusters: list[list[SegmentationMetrics]]) -> SegmentationMetrics:
    scores = list(chain(*clusters))
    return SegmentationMetrics(
        dice=fmean(score.dice for score in scores),
        asd_mm=_average_defined_values(score.asd_mm for score in scores),
        hd95_mm=_average_defined_values(score.hd95_mm for score in scores),
        nsd=_average_defined_values(score.nsd for score in scores),
    )


def _average_defined_values(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return fmean(defined_values) if defined_values else None
