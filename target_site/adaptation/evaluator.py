"""Label-free evaluation of a network on the target's scans."""

from collections.abc import Sequence

import numpy as np

from shared.networks.segmenter import Segmenter
from shared.postprocessing.connected_components import keep_largest_components
from shared.postprocessing.masks import count_voxels_by_class
from shared.postprocessing.position import PositionPrior
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.progress import track_progress
from target_site.adaptation.task import Task
from target_site.quality.indicators import compute_mean_score, compute_quality_indicators

_MAX_SAMPLE_SIZE = 16
_SAMPLE_SEED_KEY = "judging"


class ModelEvaluator:
    """Scores one network by its agreement with the source's auxiliary networks, and by anatomical plausibility.

    If the source has no auxiliary network, the network is compared with its own prediction for a perturbed scan.

    Under torchrun, every process must make the same calls, and each gets the main process's values. Decisions that
    are based on them therefore agree between processes, even if their devices round differently.
    """

    def __init__(self, task: Task, network: Segmenter) -> None:
        self._task = task
        self._cache = task.get_prediction_cache(network)
        self._auxiliary_caches = [task.get_prediction_cache(network) for network in task.source.auxiliary_networks]

    def compute_sample_scores(self, model_name: str) -> np.ndarray:
        """Return `compute_case_scores` for a random sample that is the same for every network of the task."""
        indices = self._task.run.create_rng(_SAMPLE_SEED_KEY).permutation(len(self._task.cases))[:_MAX_SAMPLE_SIZE]
        return self.compute_case_scores([self._task.cases[index] for index in indices], f"Scoring {model_name}")

    def compute_mean_quality_score(self, model_name: str) -> float:
        """Return the mean of `compute_sample_scores`, or 0 if no case has a score."""
        return compute_mean_score(self.compute_sample_scores(model_name)) or 0.0

    def compute_case_scores(self, cases: Sequence[PreprocessedCase], progress_label: str) -> np.ndarray:
        """Return each case's mean score over structures, from 0 to 100. NaN if all structures are validly absent."""
        run = self._task.run
        # Every process measures, which fills its own cache for pseudo-labeling.
        scores = [self._compute_case_score(case) for case in track_progress(cases, progress_label, run.progress)]
        return run.device_context.distributed.run_on_main_process(lambda: np.array(scores, float))

    def _compute_case_score(self, case: PreprocessedCase) -> float | None:
        cohort = self._task.source.cohort
        raw_label_maps = [cache.get_raw_prediction(case) for cache in (self._cache, *self._auxiliary_caches)]
        if not self._auxiliary_caches:
            raw_label_maps.append(self._cache.get_perturbed_prediction(case))
        label_map, *other_label_maps = (keep_largest_components(raw, cohort, case.spacing) for raw in raw_label_maps)
        indicators = compute_quality_indicators(label_map, other_label_maps, case.load_image(), case.spacing, cohort)
        if self._auxiliary_caches:
            return compute_mean_score(indicators.score)
        # A network repeats its own spurious components under a perturbation, so they must count separately.
        kept_counts = count_voxels_by_class(label_map, len(cohort.structures)).clip(min=1)
        prior = PositionPrior.from_label_map(label_map, cohort, case.spacing[0])
        removed_counts = prior.count_removed_voxels_in_range(raw_label_maps[0], label_map)
        return compute_mean_score(indicators.score * np.sqrt(kept_counts / (kept_counts + removed_counts)))
