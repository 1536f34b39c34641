"""Batch-norm recalibration: the `bn` method, and DDFP's pre-adaptation (its equation 1)."""

from shared.networks.batch_norm import update_running_statistics
from shared.networks.segmenter import Segmenter
from shared.runtime.progress import track_progress
from shared.training.stages import Stage
from target_site.adaptation.task import AdaptationResult, Task

MOMENTUM = 0.1
DEFAULT_BATCH_COUNT = 40
_STAGE = Stage(key="Recalibrating", label="Recalibrating")


def recalibrate_batch_norm(task: Task, batch_count: int = DEFAULT_BATCH_COUNT) -> Segmenter:
    """Return a copy of the source's network whose running statistics are updated on target batches."""
    network = task.source_network()
    sampler = task.sampler()
    batches = (
        sampler.draw(task.run.create_rng(_STAGE.key, step), 2 * network.plan.batch_size).images
        for step in track_progress(range(batch_count), _STAGE.label, task.run.progress)
    )
    update_running_statistics(network, batches, task.run.device_context, momentum=MOMENTUM)
    return network


def adapt(task: Task) -> AdaptationResult:
    """Recalibrate the source's network, with one batch for each of `task.steps`."""
    return AdaptationResult(recalibrate_batch_norm(task, task.steps or DEFAULT_BATCH_COUNT))
