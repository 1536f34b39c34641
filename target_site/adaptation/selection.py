"""Label-free model selection, by a paired test of the candidates' quality scores over the same scans."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from shared.models.provenance import MIN_PLAUSIBLE_SCORE, Candidate
from shared.networks.averaging import average_networks
from shared.networks.segmenter import Segmenter
from target_site.adaptation.evaluator import ModelEvaluator
from target_site.adaptation.task import AdaptationResult, Task
from target_site.quality.indicators import compute_mean_score

_BASELINE_NAME = "none"
DEFAULT_SIGNIFICANCE_LEVEL = 0.05


def compute_gain_p_value(scores: np.ndarray, reference_scores: np.ndarray) -> float:
    """Return the one-sided p-value of a paired t-test that `scores` are higher, or 1 if it is undefined.

    A NaN score means that a scan validly has no structure, on which the networks agree, and so counts as 100.
    """
    differences = np.nan_to_num(scores, nan=100.0) - np.nan_to_num(reference_scores, nan=100.0)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # For one scan, or equal differences.
        t_statistic = differences.mean() / differences.std(ddof=1) * np.sqrt(len(differences))
    # Importing scipy.stats would slow the start of each `adapt`.
    return float(np.nan_to_num(special.stdtr(len(differences) - 1, -t_statistic), nan=1.0))


@dataclass(frozen=True, eq=False)
class _ScoredNetwork:
    candidate: Candidate
    network: Segmenter
    case_scores: np.ndarray


class ModelSelector:
    """Tracks the candidates of one task. The first is the baseline, the unadapted model."""

    def __init__(self, task: Task, significance_level: float = DEFAULT_SIGNIFICANCE_LEVEL) -> None:
        self._task = task
        self._significance_level = significance_level
        self._candidates: list[Candidate] = []
        self._baseline = self._best = self._score_network(_BASELINE_NAME, task.source_network(), None)

    @property
    def best_network(self) -> Segmenter:
        """The network of the last candidate that was accepted, or the baseline."""
        return self._best.network

    @property
    def best_score(self) -> float:
        """The mean quality score of `best_network`."""
        return self._best.candidate.score

    def evaluate_candidate(self, name: str, network: Segmenter, *, is_chained: bool = False) -> bool:
        """Accept `network` if it scores significantly higher than the best so far, and return whether it does.

        `is_chained` means that `network` was fine-tuned from `best_network`. If its gain is then inconclusive, the
        average of the two is accepted instead, provided that it scores no lower.
        """
        reference = self._best
        if is_chained and reference is not self._baseline:
            name = f"{reference.candidate.name} + {name}"
        scored = self._score_network(name, network, reference)
        if scored.candidate.p_value is not None and scored.candidate.p_value < self._significance_level:
            self._best = scored
        elif is_chained and scored.candidate.score > reference.candidate.score:
            averaged = self._score_network(
                f"{name}, averaged", average_networks([reference.network, network]), reference
            )
            if averaged.candidate.score >= reference.candidate.score:
                self._best = averaged
        return self._best is scored

    def get_result(self) -> AdaptationResult:
        """Select the best candidate, or the baseline if even the best scores so low that these are the wrong scans."""
        selected = self._best if self.best_score >= MIN_PLAUSIBLE_SCORE else self._baseline
        candidates = [replace(candidate, is_selected=candidate is selected.candidate) for candidate in self._candidates]
        return AdaptationResult(selected.network, tuple(candidates))

    def _score_network(self, name: str, network: Segmenter, reference: _ScoredNetwork | None) -> _ScoredNetwork:
        case_scores = ModelEvaluator(self._task, network).compute_sample_scores(name)
        p_value = float(f"{compute_gain_p_value(case_scores, reference.case_scores):.2g}") if reference else None
        mean_score = round(compute_mean_score(case_scores) or 0.0, 1)
        self._candidates.append(Candidate(name, mean_score, 0.0, is_selected=False, p_value=p_value))
        return _ScoredNetwork(self._candidates[-1], network, case_scores)
