"""True Dice of the unadapted model, from the label maps that a report keeps."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from shared.config.options import LabelSelection
from shared.datasets.dataset_json import read_dataset_json
from shared.datasets.label_mapping import LabelTable
from shared.datasets.reading import read_labels
from shared.datasets.scoring_pairs import ScoringPair, pair_for_scoring
from shared.errors import InputError
from shared.io.labels.segments import normalize_name
from shared.io.orientation import reorient_to_reference
from shared.io.scan import LabelMap
from target_site.report.schema import CaseEntry, Report


def score_baselines(
    report: Report, predictions: Path, references: Path, labels: LabelSelection | None
) -> tuple[CaseEntry, ...]:
    """Return the report's cases with `baseline_dice`. Cases and structures are matched as `evaluate` matches them."""
    if not any(case.baseline for case in report.cases):
        return report.cases
    pairs, _ = pair_for_scoring(predictions, references)
    directory = references.resolve().parent if references.is_file() else references.resolve()
    metadata = read_dataset_json(directory if (directory / "dataset.json").is_file() else directory.parent)
    sources = (source for pair in pairs.values() for source in (pair.prediction, pair.reference))
    label_table = LabelTable.build(metadata, sources, labels)
    cases = []
    for case in report.cases:
        dice_by_structure = {}
        if case.baseline and (pair := pairs.get(case.name)):
            baseline = case.baseline.resample_to_native_grid()
            # The reference of a tilted series fits the stored grid only through its scan, which may be absent.
            with suppress(InputError):
                label_values = _map_class_indices(report, case, pair, label_table)
                baseline = LabelMap(label_values[baseline.voxels], baseline.geometry)
                dice_by_structure = _compute_dice_by_structure(baseline, pair, label_table)
        cases.append(case.model_copy(update={"baseline_dice": dice_by_structure}))
    return tuple(cases)


def _map_class_indices(report: Report, case: CaseEntry, pair: ScoringPair, label_table: LabelTable) -> np.ndarray:
    """Return, for each class index, the label value that the same structure of the prediction is scored as."""
    numbers = {normalize_name(segment.name): segment.number for segment in pair.prediction.segments}
    if pair.prediction.stores_label_values:
        numbers |= {normalize_name(structure.name): structure.value for structure in report.structures}
    map_value = label_table.map_source(pair.prediction).build_value_mapper()
    keys = map(normalize_name, case.quality.structures)
    values = [0, *(map_value(numbers[key]) if key in numbers else 0 for key in keys)]
    return np.array(values, np.min_scalar_type(max(values)))


def _compute_dice_by_structure(baseline: LabelMap, pair: ScoringPair, label_table: LabelTable) -> dict[str, float]:
    geometry = pair.scan.read()[1] if pair.scan else baseline.geometry
    reference = read_labels(label_table.map_source(pair.reference), reference_geometry=geometry)
    voxels = reorient_to_reference(baseline.voxels, baseline.geometry, geometry, names=("the result", "the image"))
    if reference.ignored_mask is not None:
        voxels = voxels * ~reference.ignored_mask
    is_foreground = (voxels > 0) | (reference.voxels > 0)
    predicted_values = voxels[is_foreground]
    reference_values = reference.voxels[is_foreground]
    present_values = np.union1d(predicted_values, reference_values).tolist()
    structures = {label_table.get_name(value): (value,) for value in present_values if value} | label_table.regions
    dice_by_structure = {}
    for name, values in structures.items():
        is_predicted = np.isin(predicted_values, values)
        is_reference = np.isin(reference_values, values)
        if voxel_count := int(is_predicted.sum() + is_reference.sum()):
            dice_by_structure[name] = 200 * int((is_predicted & is_reference).sum()) / voxel_count
    return dice_by_structure
