"""Benchmarks of the optimization steps of source training and of DDFP."""

from collections.abc import Iterator
from functools import partial
from itertools import count

import numpy as np
import torch
from monai import transforms
from monai.data import set_track_meta
from monai.losses import DiceCELoss
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.speed.reference_ddfp import ReferenceDdfp
from benchmarks.speed.timing import BenchmarkCase, check_agreement
from benchmarks.speed.workload import Workload
from shared.networks.layers import ConvNormReLU
from shared.networks.segmenter import Segmenter
from shared.training.loop import RunContext, optimise
from shared.training.losses import compute_dice_cross_entropy_loss
from shared.training.supervised import Trainer
from source_site.training.presets import PRESETS
from target_site.adaptation.methods import ddfp
from target_site.adaptation.task import Task

_STEPS_PER_RUN = 8
_SCHEDULE_STEP_COUNT = 1000


def _iterate_step_ranges() -> Iterator[range]:
    """Yield consecutive ranges of the learning rate schedule, one for each timed run."""
    for first_step in count(0, _STEPS_PER_RUN):
        yield range(first_step, first_step + _STEPS_PER_RUN)


def _copy_with_plain_layers(network: Segmenter) -> Segmenter:
    """Return a copy in training mode that has only torch's standard layers."""
    network = network.copy().train()
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, ConvNormReLU):
                setattr(parent, name, nn.Sequential(layer.conv, layer.norm, nn.ReLU(inplace=True)))
    return network


def _create_monai_augmentation(patch_size: tuple[int, ...]) -> transforms.Compose:
    elastic_deformation = transforms.Rand2DElasticd(
        ["image", "label"],
        spacing=32,
        magnitude_range=(0, 0.2),
        spatial_size=patch_size,
        prob=1.0,
        rotate_range=0.44,
        scale_range=0.3,
        mode=("bilinear", "nearest"),
    )
    return transforms.Compose(
        [
            elastic_deformation,
            transforms.RandHistogramShiftd("image", prob=0.5),
            transforms.RandBiasFieldd("image", prob=0.6),
            transforms.RandAdjustContrastd("image", prob=0.6),
            transforms.RandGaussianSmoothd("image", prob=0.25),
            transforms.RandGaussianNoised("image", prob=0.4),
        ]
    )


def create_training_benchmark(workload: Workload) -> BenchmarkCase:
    """Take training steps. The baseline is the same network with AdamW and MONAI's augmentation and loss."""
    plan = workload.model.plan
    device_context = workload.device_context
    rng = np.random.default_rng(0)
    set_track_meta(False)  # As MONAI's fast training guide advises.
    network = device_context.move_module_to_device(workload.model.network.copy())
    run_context = RunContext(device_context, workload.work_directory)
    trainer = Trainer(network, workload.cases, PRESETS["default"].training_config, (), run_context)
    step_ranges = _iterate_step_ranges()

    baseline_loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    augmentation = _create_monai_augmentation(plan.patch_size)
    volumes = [
        (case.load_image()[0].astype(np.float32), np.array(case.load_label_map(), np.float32))
        for case in workload.cases
    ]

    def sample_baseline_batch() -> tuple[Tensor, Tensor]:
        radius = plan.neighbor_slice_count
        patches = []
        for volume_index in rng.integers(len(volumes), size=plan.batch_size):
            image, label_map = volumes[volume_index]
            center = rng.integers(radius, len(image) - radius)
            sample = {"image": image[center - radius : center + radius + 1], "label": label_map[center : center + 1]}
            patches.append(augmentation(sample))
        images = torch.stack([patch["image"] for patch in patches])
        labels = torch.stack([patch["label"] for patch in patches])
        return images, labels

    def run_segbridge() -> None:
        trainer.train(_SCHEDULE_STEP_COUNT, "Training", step_range=next(step_ranges))

    def run_baseline(network: Segmenter, optimizer: Optimizer, memory_format: torch.memory_format) -> None:
        for _ in range(_STEPS_PER_RUN):
            images, labels = sample_baseline_batch()
            optimizer.zero_grad()
            baseline_loss(network(images.to(memory_format=memory_format)), labels).backward()
            optimizer.step()

    batch = trainer.sampler.draw(rng)
    with torch.no_grad():
        actual_loss = compute_dice_cross_entropy_loss(network.train()(batch.images), batch.classes)
        expected_loss = baseline_loss(_copy_with_plain_layers(network)(batch.images), batch.classes[:, None])
    relative_error = abs(float(actual_loss / expected_loss) - 1)
    check_agreement("the relative loss", relative_error, tolerance=0.03)

    baselines = {}
    for name, memory_format in (("channels last", torch.channels_last), ("contiguous", torch.contiguous_format)):
        baseline_network = _copy_with_plain_layers(network).to(memory_format=memory_format)  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(baseline_network.parameters(), fused=True)
        baselines[name] = partial(run_baseline, baseline_network, optimizer, memory_format)
    run_segbridge()  # The first steps create the optimizer states and select kernels.
    for function in baselines.values():
        function()
    return BenchmarkCase(run_segbridge, baselines, f"losses within {relative_error:.1%}")


def create_ddfp_benchmark(workload: Workload) -> BenchmarkCase:
    """Take DDFP steps with the paper's settings. The baseline is a direct implementation of its equations."""
    device_context = workload.device_context
    run_context = RunContext(device_context, workload.work_directory)
    task = Task(workload.model, workload.cases, run_context)
    objective = ddfp.DdfpObjective(task, ddfp.PAPER_SETTINGS)
    sampler = task.sampler()
    baseline = ReferenceDdfp(workload.model.network, objective.student, ddfp.PAPER_SETTINGS)
    step_ranges = _iterate_step_ranges()

    images = sampler.draw(np.random.default_rng(1)).images.contiguous()
    with torch.no_grad():
        actual_losses = objective.compute_losses(device_context.move_batch_to_device(images)).cpu()
        expected_losses = baseline.compute_losses(images)
    relative_error = float((actual_losses / expected_losses - 1).abs().max())
    check_agreement("a relative loss", relative_error, tolerance=0.15)

    rng = np.random.default_rng(0)
    baseline_batches = [sampler.draw(rng).images.contiguous() for _ in range(_STEPS_PER_RUN)]

    def run_segbridge() -> None:
        optimise(
            objective.student,
            [objective.optimizer],
            objective.loss,
            steps=_SCHEDULE_STEP_COUNT,
            stage="DDFP",
            run=run_context,
            step_range=next(step_ranges),
        )

    def run_baseline() -> None:
        for batch in baseline_batches:
            baseline.train_step(batch, objective.loss_weights)

    return BenchmarkCase(
        run_segbridge, {"direct implementation": run_baseline}, f"the three losses within {relative_error:.1%}"
    )
