"""Compare training throughput with a plain PyTorch autocast loop, on generated arrays. No imaging library is needed."""

import argparse
import tempfile
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from benchmarks.speed.timing import BenchmarkCase, compare_speed
from shared.io.scan import Geometry
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import PreprocessedCase, save_array
from shared.runtime.device import DeviceContext
from shared.training.loop import RunContext
from shared.training.supervised import Trainer
from source_site.training.presets import PRESETS

_VOLUME_SHAPE = (60, 352, 352)
_NOISE_SHAPE = (6, 8, 8)


def generate_case(directory: Path, seed: int) -> PreprocessedCase:
    """Save a case whose four classes are intensity bands of a smooth random field."""
    noise = np.random.default_rng(seed).normal(size=_NOISE_SHAPE)
    field = ndimage.zoom(noise, np.divide(_VOLUME_SHAPE, _NOISE_SHAPE), order=1)
    label_map = np.digitize(field, (0.3, 0.6, 0.9, 1.2)).astype(np.uint8)
    image_path = save_array(directory / f"{seed}.npy", (0.2 + 0.15 * label_map[None]).astype(np.float16))
    label_path = save_array(directory / f"{seed}-labels.npy", label_map)
    return PreprocessedCase(str(seed), image_path, (3.0, 1.0, 1.0)).attach_label_map(label_path)


def main() -> None:
    """Print the steps per second of both loops."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", choices=("small", "large"), default="large", help="Network size.")
    parser.add_argument(
        "--steps", type=int, default=200, help="Steps per timed run. segbridge captures its CUDA graph in each run."
    )
    options = parser.parse_args()
    device_context = DeviceContext.detect(options.device)
    preset = PRESETS["default"]
    step_count = options.steps
    geometry = Geometry(_VOLUME_SHAPE[::-1], np.diag([1.0, 1.0, 3.0, 1.0]))
    label_names = dict(enumerate("abcd", start=1))
    plan = preset.create_plan([geometry], ("CT",), label_names, size=options.size, dimension_count=2, body_size_mm=400)
    with tempfile.TemporaryDirectory() as directory:
        cases = [generate_case(Path(directory), seed) for seed in range(4)]
        network = device_context.move_module_to_device(Segmenter(plan))
        trainer = Trainer(network, cases, preset.training_config, (), RunContext(device_context, Path(directory)))
        first_steps = count(0, step_count)

        baseline_network = Segmenter(plan).to(device_context.device)
        optimizer = torch.optim.AdamW(baseline_network.parameters())
        batch = trainer.sampler.draw(np.random.default_rng(0))
        images = batch.images.contiguous()

        def run_segbridge() -> None:
            first_step = next(first_steps)
            trainer.train(100 * step_count, "Training", step_range=range(first_step, first_step + step_count))

        def run_baseline() -> float:
            for _ in range(step_count):
                optimizer.zero_grad()
                with device_context.autocast():
                    loss = functional.cross_entropy(baseline_network(images), batch.classes)
                loss.backward()
                optimizer.step()
            return loss.item()  # Synchronizes the device, as segbridge's loop does when it returns its loss history.

        run_segbridge()  # The first run of each loads and selects kernels.
        run_baseline()
        timings = compare_speed(BenchmarkCase(run_segbridge, {"autocast": run_baseline}, agreement=""), repeat_count=3)
    segbridge_throughput = step_count / median(timings.segbridge_seconds)
    baseline_throughput = step_count / median(timings.baseline_seconds)
    print(f"segbridge, with augmentation: {segbridge_throughput:.1f} steps per second")
    print(f"plain PyTorch, on one fixed batch: {baseline_throughput:.1f}; ratio {timings.speedup:.2f}")


if __name__ == "__main__":
    main()
