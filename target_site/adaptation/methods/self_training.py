"""Self-training: the primary and auxiliary networks all learn, under augmentation, from their combined prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shared.networks.averaging import average_networks
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.progress import track_progress
from shared.training.stages import Stage
from shared.training.supervised import TrainingConfig, compute_step_count, fit_network
from shared.training.target_config import TARGET_TRAINING_CONFIG
from target_site.adaptation.boundary_bias import remove_boundary_bias
from target_site.adaptation.evaluator import ModelEvaluator
from target_site.adaptation.task import AdaptationResult, Task

_EPOCH_COUNT = 35
_MIN_STEPS = 300
_SMALL_COHORT_STEPS = 900
_STEPS_PER_CASE = 30
_MAX_STEPS = 2400
_SCORE_TOLERANCE = 2.0
"""Cases whose scores differ by no more than this count as equally good."""


@dataclass(frozen=True)
class SelfTrainingSettings:
    """The rounds of self-training, and how each trains."""

    selection_fractions: tuple[float, ...] = (0.5, 0.65, 0.8)
    """For each round, the minimum fraction of the cases that it trains on."""
    auxiliary_step_fraction: float = 0.5
    """The steps of each auxiliary network, as a fraction of the primary network's."""
    training_config: TrainingConfig = TARGET_TRAINING_CONFIG


DEFAULT_SETTINGS = SelfTrainingSettings()


def adapt(task: Task) -> AdaptationResult:
    """Self-train the source's networks."""
    cache_initial_predictions(task)
    return self_train(task, task.source_network())


def cache_initial_predictions(task: Task) -> None:
    """Segment every case with the source's ensemble. That one pass serves both scoring and the first round."""
    cache = task.get_prediction_cache([task.source.network, *task.source.auxiliary_networks])
    for case in track_progress(task.cases, "Segmenting", task.run.progress):
        cache.get_raw_prediction(case)


def self_train(task: Task, teacher: Segmenter, settings: SelfTrainingSettings = DEFAULT_SETTINGS) -> AdaptationResult:
    """Return trained copies of `teacher` and the auxiliary networks. Each round's students teach the next round.

    Cases are ranked once, before any training, because training makes the networks agree on their errors too.
    """
    device_context = task.run.device_context
    round_count = len(settings.selection_fractions)
    round_step_count = max(1, (task.steps or _compute_default_step_count(task)) // round_count)
    auxiliary_step_count = round(settings.auxiliary_step_fraction * round_step_count)
    case_scores = ModelEvaluator(task, teacher).compute_case_scores(task.cases, "Ranking scans")
    students = [
        device_context.move_module_to_device(network.copy()) for network in (teacher, *task.source.auxiliary_networks)
    ]
    for number, fraction in enumerate(settings.selection_fractions, start=1):
        labeling_stage = Stage(key=f"Labelling round {number}", label=f"Pseudo-labeling round {number}")
        cases = select_top_scoring_cases(task.cases, case_scores, fraction)
        labeled_task = replace(task, cases=cases).labelled_by(students, labeling_stage, exclude_uncertain=True)
        # The auxiliary networks skip the last round, in which they would only learn the errors that they must detect.
        trained_students = students if number < round_count and auxiliary_step_count else students[:1]
        for index, student in enumerate(trained_students):
            suffix = f", auxiliary network {index}" if index else ""
            fit_network(
                student,
                labeled_task.cases,
                settings.training_config,
                variable_location_classes=task.source.cohort.variable_location_classes,
                step_count=auxiliary_step_count if index else round_step_count,
                stage=Stage.from_value(f"Self-training round {number}{suffix}"),
                run=task.run,
                primary_plan=task.source.plan,
            )
    # The student also learned its teachers' shared errors, which no agreement reveals. Averaging limits that harm.
    network = average_networks([students[0], teacher])
    if task.source.auxiliary_networks:  # They are too coarse to refine a boundary.
        remove_boundary_bias(network, teacher, task)
    return AdaptationResult(network, auxiliary_networks=tuple(students[1:]))


def select_top_scoring_cases(
    cases: Sequence[PreprocessedCase], case_scores: np.ndarray, min_fraction: float
) -> list[PreprocessedCase]:
    """Return at least `min_fraction` of `cases`: those with the highest `case_scores`.

    The others are left out because a student memorizes any gross error in its pseudo-labels.
    """
    case_scores = np.nan_to_num(case_scores, nan=100.0)  # A scan without lesions is valid training data.
    min_score = np.quantile(case_scores, 1 - min_fraction, method="lower") - _SCORE_TOLERANCE
    return [case for case, score in zip(cases, case_scores, strict=True) if score >= min_score]


def _compute_default_step_count(task: Task) -> int:
    cohort_limit = max(_SMALL_COHORT_STEPS, _STEPS_PER_CASE * len(task.cases))
    max_steps = min(cohort_limit, task.run.device_context.scale_step_limit(_MAX_STEPS))
    return compute_step_count(
        task.cases, task.source.plan, epoch_count=_EPOCH_COUNT, min_steps=_MIN_STEPS, max_steps=max_steps
    )
