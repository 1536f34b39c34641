"""A target site with a small model trained on low-resolution phantoms."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import segbridge
from segbridge.demo.phantoms import SCANNERS, SimulatedScanner, generate_phantom
from shared.io.formats import nifti
from shared.storage.atomic import write_atomically

COARSE_CT_SCANNER = replace(SCANNERS["ct"], shape=(40, 32, 14), signed_spacing=(-7.5, 7.5, 14.0))


def write_phantom_dataset(directory: Path, scanner: SimulatedScanner, case_count: int, seed: list[int]) -> Path:
    """Write phantoms to the subdirectories `images` and `labels`, and return `directory`."""
    rng = np.random.default_rng(seed)
    for index in range(case_count):
        image, label_map, geometry = generate_phantom(scanner, rng)
        write_atomically(directory / f"images/{index:04d}.nii.gz", nifti.encode_volume(image, geometry))
        write_atomically(directory / f"labels/{index:04d}.nii.gz", nifti.encode_volume(label_map, geometry))
    return directory


def install_trained_model(root: Path, dataset_directory: Path, step_count: int) -> Path:
    """Train a 2D model at a new source site under `root`, and return the directory of a target site that has it."""
    source = segbridge.Source.init(root / "source", name="source")
    target = segbridge.Target.init(root / "target", name="target")
    source.trust(target.card_path)
    target.trust(source.card_path)
    source.train(dataset_directory, preset="plain", steps=step_count, dimensions=2)
    target.fetch(source.release(to="target", approved_by="benchmark").path)
    return root / "target"
