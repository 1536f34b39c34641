"""Pseudo-labels: whole-scan predictions, post-processed so that they are safe to train on."""

from collections.abc import Sequence

import numpy as np

from shared.config.cohort import CohortStatistics
from shared.postprocessing.air import remove_air_voxels
from shared.postprocessing.connected_components import keep_largest_components, mark_secondary_components_ignored
from shared.preprocessing.preprocessed_case import PreprocessedCase, save_array
from shared.runtime.progress import track_progress
from shared.training.loop import RunContext
from shared.training.stages import Stage
from target_site.adaptation.prediction_cache import PredictionCache


def attach_pseudo_labels(
    cases: Sequence[PreprocessedCase],
    cache: PredictionCache,
    cohort: CohortStatistics,
    stage: Stage,
    run: RunContext,
    *,
    exclude_uncertain: bool,
) -> list[PreprocessedCase]:
    """Return `cases` with pseudo-labels. They are saved under `stage.key`, and a resumed run reuses them."""
    labeled_cases = []
    for case in track_progress(cases, stage.label, run.progress):
        path = run.get_path(stage.key) / case.image_file.name
        if not path.exists():
            raw_label_map = cache.get_raw_prediction(case)
            save_array(path, compute_pseudo_label(raw_label_map, case, cohort, exclude_uncertain=exclude_uncertain))
        labeled_cases.append(case.attach_label_map(path))
    return labeled_cases


def compute_pseudo_label(
    raw_label_map: np.ndarray, case: PreprocessedCase, cohort: CohortStatistics, *, exclude_uncertain: bool
) -> np.ndarray:
    """Return a prediction for `case` without air and spurious components.

    `exclude_uncertain` also marks the secondary components of a finding as ignored.
    """
    label_map = remove_air_voxels(raw_label_map, case.load_image(), cohort)
    label_map = keep_largest_components(label_map, cohort, case.spacing, strict=True)
    return mark_secondary_components_ignored(label_map, cohort) if exclude_uncertain else label_map
