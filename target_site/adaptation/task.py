"""The interface between `adapt` and its methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shared.models.model import Model
from shared.models.provenance import Candidate
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.training.loop import RunContext
from shared.training.patch_sampler import PatchSampler
from shared.training.stages import Stage
from target_site.adaptation.prediction_cache import PredictionCache
from target_site.adaptation.pseudo_labels import attach_pseudo_labels


@dataclass(frozen=True)
class Task:
    """The whole input of an adaptation method: the source's model, and the target's unlabeled scans."""

    source: Model
    cases: Sequence[PreprocessedCase]
    run: RunContext
    steps: int | None = None
    """The step count that the user requested. None selects the method's default."""
    _cache_directory: Path | None = None
    """Chained tasks share the first task's prediction cache. None means `run.directory`."""

    def source_network(self) -> Segmenter:
        """Return a copy of the source's network on the device, which the caller may modify."""
        return self.run.device_context.move_module_to_device(self.source.network.copy())

    def sampler(self) -> PatchSampler:
        """Return a sampler of unaugmented patches of the scans."""
        return PatchSampler(self.cases, self.source.plan, self.run.device_context)

    def labelled_by(
        self, network: Segmenter | Sequence[Segmenter], stage: Stage | str, *, exclude_uncertain: bool = False
    ) -> "Task":
        """Return this task with pseudo-labels: the predictions of `network`, without air and spurious components.

        Several networks predict as an ensemble, in which the first has half the weight. `exclude_uncertain` marks a
        finding's secondary components as ignored.
        """
        cache = self.get_prediction_cache(network)
        stage = Stage.from_value(stage)
        cases = attach_pseudo_labels(
            self.cases, cache, self.source.cohort, stage, self.run, exclude_uncertain=exclude_uncertain
        )
        return replace(self, cases=cases)

    def replace_source_network(self, network: Segmenter, key: str) -> "Task":
        """Return a task that starts from `network` and keeps its checkpoints under `key`, for chaining methods."""
        return replace(
            self,
            source=replace(self.source, network=network),
            run=replace(self.run, directory=self.run.get_path(key)),
            _cache_directory=self._cache_directory or self.run.directory,
        )

    def drop_auxiliary_networks(self) -> "Task":
        """Return this task as if the source had only its primary network."""
        return replace(self, source=replace(self.source, auxiliary_networks=(), calibration=None))

    def get_prediction_cache(self, network: Segmenter | Sequence[Segmenter]) -> PredictionCache:
        """Return the cache for the current weights of `network`, or of an ensemble of networks."""
        run = replace(self.run, directory=self._cache_directory or self.run.directory)
        return PredictionCache(network if isinstance(network, Sequence) else [network], self.source.plan, run)


@dataclass(frozen=True)
class AdaptationResult:
    """The output of an adaptation method."""

    network: Segmenter
    candidates: tuple[Candidate, ...] = ()
    """The models that were compared, if the method selected among several."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Other measurements, by name."""
    auxiliary_networks: tuple[Segmenter, ...] | None = None
    """The networks that estimate the quality of `network`. None keeps the source's."""
