"""DDFP: train a data-dependent frequency prompt and the shallow layers on filtered pseudo-labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from shared.config.structure import MAX_STRUCTURES
from shared.config.validation import check_non_negative, check_positive, check_range
from shared.errors import InputError
from shared.networks.batch_norm import compute_mean_and_variance, norm_layers
from shared.networks.cost import count_trainable_flops
from shared.networks.prompts import FrequencyPrompt, SpatialPrompt
from shared.networks.segmenter import Segmenter, fork_rng_with_seed
from shared.runtime.sorting import sort_ascending
from shared.storage.digests import digest_schema
from shared.storage.keys import stored_as
from shared.training.loop import StagedLoss, optimise
from shared.training.losses import compute_log_probabilities
from shared.training.stages import Stage
from shared.training.supervised import compute_step_count
from target_site.adaptation.methods.recalibration import recalibrate_batch_norm
from target_site.adaptation.task import AdaptationResult, Task

_EPSILON = 1e-5
_CLASS_KEY_STRIDE = 8
"""Larger than any entropy, so `entropy + stride * class` sorts by class first."""
_STAGE = Stage(key="Training DDFP", label="Training DDFP")
_PROMPT_INITIALIZERS = {"zeros": nn.init.zeros_, "ones": nn.init.ones_, "random": nn.init.uniform_}

LayerStatistics = tuple[Tensor, Tensor]
"""A batch-norm layer's mean and variance, by channel."""


@digest_schema(
    "Settings",
    "prompt alpha phase exponential start preadapt_teacher preadapt_student layers keep ceiling loss_ratio "
    "floor standardised rate decay steps epochs",
)
@dataclass(frozen=True)
class DdfpSettings:
    """DDFP's hyperparameters and ablations."""

    prompt: Literal["data", "domain", "spatial", "none"] = "data"
    """The first two are frequency prompts: data-dependent, and domain-dependent."""
    alpha: float = 0.2
    """The weight of the domain-dependent part of a data-dependent prompt."""
    use_phase: bool = field(default=True, metadata=stored_as("phase"))
    """Whether the prompt's generator receives the phase as well as the amplitude."""
    exponential: bool = True
    prompt_initialization: Literal["zeros", "ones", "random"] = field(default="zeros", metadata=stored_as("start"))
    preadapt_teacher: bool = True
    preadapt_student: bool = True
    trainable_layers: Literal["shallow", "all", "none"] | tuple[int, ...] = field(
        default="shallow", metadata=stored_as("layers")
    )
    """The backbone stages that train, numbered from the input."""
    keep_fraction: float = field(default=0.4, metadata=stored_as("keep"))
    max_entropy: float = field(default=0.4, metadata=stored_as("ceiling"))
    loss_ratio: tuple[float, float, float] = (1.0, 2e-3, 1e-3)
    """The weighted batch-norm, pseudo-label and entropy losses on the first batch. 0 disables a loss."""
    min_initial_loss: float = field(default=0.1, metadata=stored_as("floor"))
    """A loss that starts below this value is weighted as if it started at it.

    The student starts as a copy of the teacher, so the pseudo-label loss is nearly 0 at first. Scaling it up to the
    paper's ratio gives it a weight that preserves the teacher's false negatives.
    """
    standardize_statistics: bool = field(default=True, metadata=stored_as("standardised"))
    """Measure the batch-norm loss in each channel's standard deviations, so that a layer's scale has no effect."""
    learning_rate: float = field(default=3e-3, metadata=stored_as("rate"))
    weight_decay: float = field(default=5e-4, metadata=stored_as("decay"))
    step_count: int = field(default=150, metadata=stored_as("steps"))
    epoch_count: float | None = field(default=None, metadata=stored_as("epochs"))
    """If set, it replaces `step_count`, and the learning rate is constant."""
    freeze_statistics: bool = field(default=False, metadata=stored_as("freeze_bn"))
    """Normalize the student's features with its running statistics, and do not update them."""
    statistics_tolerance: float = field(default=0.0, metadata=stored_as("tolerance"))
    """If above 0, the batch-norm loss counts only deviations beyond this many source standard deviations."""

    def __post_init__(self) -> None:
        check_range("alpha", self.alpha, 0, 1)
        check_positive("keep", self.keep_fraction)
        check_range("keep", self.keep_fraction, 0, 1)
        check_non_negative("ceiling", self.max_entropy)
        for ratio in self.loss_ratio:
            check_non_negative("loss_ratio", ratio)
        check_positive("floor", self.min_initial_loss)
        check_non_negative("rate", self.learning_rate)
        check_non_negative("decay", self.weight_decay)
        check_positive("steps", self.step_count)
        check_non_negative("tolerance", self.statistics_tolerance)
        check_non_negative("epochs", self.epoch_count or 0)
        if self.prompt == "none" and self.trainable_layers in ("none", ()):
            raise ValueError(f"layers must select at least one stage if prompt is none, got {self.trainable_layers}")


DEFAULT_SETTINGS = DdfpSettings()
RANDOMIZED_SOURCE_SETTINGS = DdfpSettings(
    preadapt_teacher=False, preadapt_student=False, learning_rate=1e-4, freeze_statistics=True, statistics_tolerance=1.0
)
"""For a model that was trained with domain randomization. Its running statistics describe a mixture of many
appearances, and no single scanner should match them: recalibration and equation 10 both distort its features."""
PAPER_SETTINGS = DdfpSettings(
    loss_ratio=(1.0, 0.01, 0.1), min_initial_loss=1e-4, standardize_statistics=False, learning_rate=5e-4, epoch_count=5
)


def compute_entropy(log_probabilities: Tensor) -> Tensor:
    """Equation 6: each voxel's entropy. Shapes: (batch, classes, voxels) -> (batch, voxels)."""
    return -(log_probabilities.exp() * log_probabilities).sum(1)


def select_reliable_voxels(entropy: Tensor, label_map: Tensor, *, keep_fraction: float, max_entropy: float) -> Tensor:
    """Equations 7 to 9: a mask of the lowest-entropy `keep_fraction` of each predicted class, below `max_entropy`."""
    keys = entropy.detach().double() + _CLASS_KEY_STRIDE * label_map
    sorted_keys = sort_ascending(keys.flatten())
    class_boundary_keys = _CLASS_KEY_STRIDE * torch.arange(MAX_STRUCTURES + 2, device=keys.device, dtype=keys.dtype) - 1
    class_offsets = torch.searchsorted(sorted_keys, class_boundary_keys)
    kept_counts = (keep_fraction * class_offsets.diff().double()).round().long().clamp(min=1)
    last_kept_indices = (class_offsets[:-1] + kept_counts - 1).clamp(max=len(sorted_keys) - 1)
    return (keys <= sorted_keys[last_kept_indices][label_map]) & (entropy < max_entropy)


def compute_pseudo_label_loss(student: Tensor, teacher: Tensor, *, keep_fraction: float, max_entropy: float) -> Tensor:
    """Equation 12, as its authors' code has it: cross-entropy on reliable voxels, weighted by exp(confidence).

    `student` and `teacher` are log-probabilities with shape (batch, classes, voxels).
    """
    confidence, pseudo_labels = teacher.exp().max(1)
    reliable_mask = select_reliable_voxels(
        compute_entropy(teacher), pseudo_labels, keep_fraction=keep_fraction, max_entropy=max_entropy
    ).float()
    cross_entropy = -student.gather(1, pseudo_labels[:, None])[:, 0]
    return (cross_entropy * confidence.exp() * reliable_mask).mean() * reliable_mask.mean() / 0.2


def get_running_statistics(network: nn.Module) -> list[LayerStatistics]:
    """Return each batch-norm layer's buffers, in the order of `norm_layers`."""
    return [(layer.get_buffer("running_mean"), layer.get_buffer("running_var")) for layer in norm_layers(network)]


def compute_batch_norm_loss(batch: list[LayerStatistics], source: list[LayerStatistics]) -> Tensor:
    """Equation 10: the sum over layers of the L2 distances between the batch's statistics and the source's."""
    distances = []
    for (mean, variance), (source_mean, source_variance) in zip(batch, source, strict=True):
        distances.append((mean - source_mean).norm())
        distances.append((variance - source_variance).norm())
    return torch.stack(distances).sum()


def compute_batch_norm_hinge_loss(
    batch: list[LayerStatistics], source: list[LayerStatistics], tolerance: float
) -> Tensor:
    """Return the squared excess of the batch's statistics over what one component of the source's mixture can have.

    In source standard deviations, a mean may differ by `tolerance`, and a standard deviation may be 1 + `tolerance`.
    """
    excesses = []
    standardized_batch = standardize_statistics(batch, source)
    standardized_source = standardize_statistics(source, source)
    for (mean, deviation), (source_mean, _) in zip(standardized_batch, standardized_source, strict=True):
        excesses.append((mean - source_mean).abs() - tolerance)
        excesses.append(deviation - 1 - tolerance)
    return torch.cat(excesses).relu().square().sum()


def standardize_statistics(statistics: list[LayerStatistics], source: list[LayerStatistics]) -> list[LayerStatistics]:
    """Return each layer's mean and standard deviation, divided by the source's standard deviation."""
    return [
        (mean / (source_variance + _EPSILON).sqrt(), ((variance + _EPSILON) / (source_variance + _EPSILON)).sqrt())
        for (mean, variance), (_, source_variance) in zip(statistics, source, strict=True)
    ]


@contextmanager
def record_batch_statistics(network: nn.Module) -> Iterator[list[LayerStatistics]]:
    """Yield a list that, on exit, receives the input statistics of each batch-norm layer in `norm_layers` order."""
    statistics_by_layer: dict[nn.Module, LayerStatistics] = {}

    def record_input(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        statistics_by_layer[layer] = compute_mean_and_variance(inputs[0])

    layers = norm_layers(network)
    hooks = [layer.register_forward_pre_hook(record_input) for layer in layers]
    statistics: list[LayerStatistics] = []
    try:
        yield statistics
    finally:
        for hook in hooks:
            hook.remove()
    statistics += [statistics_by_layer[layer] for layer in layers]


def create_prompt(patch_size: tuple[int, ...], settings: DdfpSettings) -> FrequencyPrompt | SpatialPrompt | None:
    """Return the initialized prompt module that `settings` selects, if any."""
    if settings.prompt == "none":
        return None
    prompt: FrequencyPrompt | SpatialPrompt
    if settings.prompt == "spatial":
        prompt = SpatialPrompt(patch_size)
    else:
        alpha = 1.0 if settings.prompt == "domain" else settings.alpha
        prompt = FrequencyPrompt(
            patch_size, alpha=alpha, sees_phase=settings.use_phase, exponential=settings.exponential
        )
    _PROMPT_INITIALIZERS[settings.prompt_initialization](prompt.domain)
    return prompt


def select_trainable_stages(network: Segmenter, settings: DdfpSettings) -> list[nn.Module]:
    """Return the backbone stages that `settings.trainable_layers` names.

    Raises:
        InputError: The backbone has no stage with one of those indices.
    """
    stages = network.backbone.get_stages()
    if isinstance(settings.trainable_layers, str):
        stage_counts = {"shallow": network.backbone.shallow_stage_count, "all": len(stages), "none": 0}
        return stages[: stage_counts[settings.trainable_layers]]
    for index in settings.trainable_layers:
        if not 0 <= index < len(stages):
            raise InputError(f"layers must be from 0 to {len(stages) - 1} for this network, got {index}.")
    return [stages[index] for index in settings.trainable_layers]


class DdfpObjective:
    """Equation 13: the loss between a student and its frozen teacher.

    Attributes:
        student: The network that trains.
        optimizer: Updates the student's prompt and trainable stages.
        eval_modules: The batch-norm layers whose statistics are frozen.
        loss_weights: The weights of the three losses, calibrated on one batch.
        loss: Their weighted sum on a random batch.
    """

    def __init__(self, task: Task, settings: DdfpSettings) -> None:
        self._settings = settings
        self._device_context = task.run.device_context
        self._source_statistics = get_running_statistics(task.source_network().backbone)
        self._reference_statistics = self._scale_statistics(self._source_statistics)

        source_network = task.source_network()
        needs_recalibration = settings.preadapt_teacher or settings.preadapt_student
        recalibrated_network = recalibrate_batch_norm(task) if needs_recalibration else source_network
        teacher = recalibrated_network if settings.preadapt_teacher else source_network
        self._teacher = self._device_context.move_module_to_device(teacher.fuse_for_inference())

        self.student = recalibrated_network if settings.preadapt_student else source_network
        self.student.requires_grad_(False)
        with fork_rng_with_seed(task.run.seed):
            self.student.prompt = create_prompt(self.student.plan.patch_size, settings)
        for stage in select_trainable_stages(self.student, settings):
            stage.requires_grad_()
        self._device_context.move_module_to_device(self.student).train()
        self.eval_modules = norm_layers(self.student) if settings.freeze_statistics else []
        for layer in self.eval_modules:
            layer.eval()
        parameters = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(
            parameters, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )

        sampler = task.sampler()
        with torch.no_grad(), self._device_context.fork_rng(task.run.create_rng(_STAGE.key)):
            initial_losses = self.compute_losses(sampler.draw(task.run.create_rng(_STAGE.key)).images)
        loss_ratio = torch.tensor(settings.loss_ratio, device=initial_losses.device)
        self.loss_weights = loss_ratio / initial_losses.clamp(min=settings.min_initial_loss)
        self.loss = StagedLoss(
            sampler.extract_patches,
            lambda *patches: self.compute_losses(sampler.augment_patches(*patches)[0]) @ self.loss_weights,
        )

    def compute_losses(self, images: Tensor) -> Tensor:
        """Return the unweighted batch-norm, pseudo-label and entropy losses, with shape (3,)."""
        with self._device_context.autocast(), record_batch_statistics(self.student.backbone) as batch_statistics:
            student_logits = self.student(images)
            teacher_logits = self._teacher(images)
        student_log_probabilities = compute_log_probabilities(student_logits)
        teacher_log_probabilities = compute_log_probabilities(teacher_logits)
        if batch_statistics:
            batch_norm_loss = self._compute_statistics_loss(batch_statistics)
        else:  # A registered network can have no batch-norm layer.
            batch_norm_loss = student_log_probabilities.new_zeros(())
        pseudo_label_loss = compute_pseudo_label_loss(
            student_log_probabilities,
            teacher_log_probabilities,
            keep_fraction=self._settings.keep_fraction,
            max_entropy=self._settings.max_entropy,
        )
        entropy_loss = compute_entropy(student_log_probabilities).mean()  # Equation 11.
        return torch.stack([batch_norm_loss, pseudo_label_loss, entropy_loss])

    def _compute_statistics_loss(self, statistics: list[LayerStatistics]) -> Tensor:
        if tolerance := self._settings.statistics_tolerance:
            return compute_batch_norm_hinge_loss(statistics, self._source_statistics, tolerance)
        return compute_batch_norm_loss(self._scale_statistics(statistics), self._reference_statistics)

    def _scale_statistics(self, statistics: list[LayerStatistics]) -> list[LayerStatistics]:
        if self._settings.standardize_statistics:
            return standardize_statistics(statistics, self._source_statistics)
        return statistics


def adapt(task: Task, settings: DdfpSettings = DEFAULT_SETTINGS) -> AdaptationResult:
    """Minimize the DDFP objective, and report the cost of the trained layers as a metric."""
    objective = DdfpObjective(task, settings)
    step_count = settings.step_count
    if settings.epoch_count:
        step_count = compute_step_count(
            task.cases, task.source.plan, epoch_count=settings.epoch_count, min_steps=1, max_steps=1 << 30
        )
    optimise(
        objective.student,
        [objective.optimizer],
        objective.loss,
        steps=task.steps or step_count,
        stage=_STAGE,
        run=task.run,
        constant_learning_rate=bool(settings.epoch_count),
        eval_modules=objective.eval_modules,
    )
    metrics = {"trainable GFLOPs": round(count_trainable_flops(objective.student) / 1e9, 3)}
    return AdaptationResult(objective.student.requires_grad_(), metrics=metrics)
