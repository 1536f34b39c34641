"""Scoring a model on a labeled case, on the scan's native grid, as `predict` and `evaluate` would."""

from dataclasses import dataclass

import numpy as np

from shared.config.cohort import CohortStatistics
from shared.datasets.case import Case
from shared.datasets.reading import read_labels, read_scan
from shared.inference.predictor import Predictor
from shared.io.scan import LabelMap, Scan
from shared.metrics.evaluation import score_structures
from shared.metrics.segmentation import SegmentationMetrics
from shared.postprocessing.connected_components import keep_largest_components
from shared.preprocessing.resampling import preprocess_image, resample_to_native_grid


@dataclass(frozen=True, eq=False)
class ScoredCase:
    """A scan with its two label maps, both without the voxels that the reference ignores, and their agreement."""

    scan: Scan
    prediction: LabelMap
    reference: LabelMap
    metrics: dict[str, SegmentationMetrics]
    """By structure name. A structure that is in neither label map is omitted."""

    def count_presence_mismatches(self) -> int:
        """Return the number of structures that only one of the label maps has."""
        return len(set(self.prediction.list_values()) ^ set(self.reference.list_values()))


def score_case(case: Case, predictor: Predictor, cohort: CohortStatistics, nsd_tolerance_mm: float) -> ScoredCase:
    """Segment and post-process the labeled `case`, and compare the result with its labels."""
    if case.label is None:
        raise ValueError(f"label of case {case.name!r} is None, expected a labeled case")
    plan = predictor.plan
    scan = read_scan(case)
    image, grid = preprocess_image(scan, plan)
    raw_label_map = resample_to_native_grid(predictor.iterate_probability_slabs(image, grid.spacing[0]), grid)
    native_spacing = grid.orientation.transform_geometry(scan.geometry).spacing.tolist()
    label_map = keep_largest_components(raw_label_map, cohort, native_spacing)
    label_values = np.array(plan.label_values, np.min_scalar_type(max(plan.label_values)))
    predicted_voxels = grid.orientation.apply_inverse(label_values[label_map])
    reference = read_labels(case.label, reference_geometry=scan.geometry)
    if reference.ignored_mask is not None:
        predicted_voxels = predicted_voxels * ~reference.ignored_mask
    prediction = LabelMap(predicted_voxels, scan.geometry)
    structures = {structure.name: (structure.value,) for structure in plan.structures}
    return ScoredCase(
        scan, prediction, reference, score_structures(prediction, reference, structures, nsd_tolerance_mm)
    )
