"""`auto`: try the methods in turn, and keep a result only if a paired test shows that it is better."""

from dataclasses import dataclass, replace

from shared.config.validation import check_range
from shared.models.provenance import MIN_PLAUSIBLE_SCORE
from shared.storage.digests import digest_schema
from target_site.adaptation.methods import ddfp, gmm_swd, recalibration, self_training
from target_site.adaptation.selection import DEFAULT_SIGNIFICANCE_LEVEL, ModelSelector
from target_site.adaptation.task import AdaptationResult, Task

_MIN_AUXILIARY_SCORE = MIN_PLAUSIBLE_SCORE / 2
"""If the unadapted model scores less by its auxiliary networks, they have failed on the scans too."""
_MAX_ALIGNMENT_STEPS = 150
_MAX_GMM_SWD_PASSES = 2
"""A second pass starts from better shape and position estimates than the first."""
_DDFP_SETTINGS = ddfp.DdfpSettings(prompt="none")
"""The prompt adds no accuracy once layers train, and restricts inference to small windows, slow on wide scans."""


@digest_schema("AutoSettings", "significance_level alignment_below gmm_swd_above")
@dataclass(frozen=True)
class AutoSettings:
    """Which candidates `auto` tries, and the evidence that each needs. Scores are mean quality scores."""

    significance_level: float = DEFAULT_SIGNIFICANCE_LEVEL
    """The p-value below which a candidate replaces the best one so far."""
    alignment_below: float = 60.0
    """Recalibration, DDFP and GMM-SWD run only if the unadapted model scores less. Self-training corrects the errors
    of a better model, but would reinforce those that alignment introduces."""
    gmm_swd_above: float = 35.0
    """GMM-SWD can produce stable organs of plausible size from any scans, even of another body part. It runs only if
    a method that cannot do so has reached this score."""

    def __post_init__(self) -> None:
        check_range("significance_level", self.significance_level, 0, 1)
        check_range("alignment_below", self.alignment_below, 0, 100)
        check_range("gmm_swd_above", self.gmm_swd_above, 0, 100)


DEFAULT_SETTINGS = AutoSettings()


def adapt(task: Task, settings: AutoSettings = DEFAULT_SETTINGS) -> AdaptationResult:
    """Select among the unadapted model, batch-norm recalibration, DDFP, GMM-SWD and self-training."""
    self_training.cache_initial_predictions(task)
    selector = ModelSelector(task, settings.significance_level)
    if selector.best_score < settings.alignment_below:
        primary_task = task.drop_auxiliary_networks()
        primary_selector = ModelSelector(primary_task, settings.significance_level)
        if primary_selector.best_score < settings.alignment_below:
            # Perturbation consistency also accepts a stable structure in the wrong location, so it is the last resort.
            if selector.best_score < _MIN_AUXILIARY_SCORE:
                task = primary_task
                selector = primary_selector
            _evaluate_alignment_methods(task, selector, settings)
        if selector.best_score < MIN_PLAUSIBLE_SCORE <= primary_selector.best_score:
            # The primary network is consistent, so only the scoring omits the auxiliary networks. They stay teachers.
            selector = primary_selector
    if selector.best_score < MIN_PLAUSIBLE_SCORE:
        return selector.get_result()
    self_trained = self_training.self_train(task, selector.best_network)
    selector.evaluate_candidate("self-training", self_trained.network, is_chained=True)
    result = selector.get_result()
    # Unadapted auxiliary networks would count every error that adaptation corrected as a disagreement.
    is_unadapted = result.candidates[0].is_selected
    return result if is_unadapted else replace(result, auxiliary_networks=self_trained.auxiliary_networks)


def _evaluate_alignment_methods(task: Task, selector: ModelSelector, settings: AutoSettings) -> None:
    task = replace(task, steps=min(task.steps or _MAX_ALIGNMENT_STEPS, _MAX_ALIGNMENT_STEPS))
    selector.evaluate_candidate("bn", recalibration.recalibrate_batch_norm(task))
    selector.evaluate_candidate("ddfp", ddfp.adapt(task, _DDFP_SETTINGS).network)
    if selector.best_score < settings.gmm_swd_above:
        return
    for pass_index in range(_MAX_GMM_SWD_PASSES):
        network = gmm_swd.align(task.replace_source_network(selector.best_network, f"alignment {pass_index}"))
        if not selector.evaluate_candidate("gmm-swd", network, is_chained=True):
            break
