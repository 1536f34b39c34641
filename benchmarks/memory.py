"""Measure the peak memory of `predict` on a 1,000-slice CT, and of `adapt` by cohort size. Linux only."""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import segbridge
from benchmarks.tables import format_row, format_table
from segbridge.demo.phantoms import SCANNERS, generate_phantom
from shared.io.formats import nifti
from shared.io.scan import Geometry

# A child process inherits its parent's ru_maxrss, so the command prints its own VmHWM, in KiB, when it exits.
_INSTRUMENTED_CLI = """
import atexit, pathlib, re, runpy
atexit.register(lambda: print(re.findall(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[0]))
runpy.run_module("segbridge", run_name="__main__")
"""


def measure_command(title: str, *arguments: object) -> None:
    """Run a segbridge command, and print a table row with its peak memory and wall time."""
    start_time = time.monotonic()
    command = [sys.executable, "-P", "-c", _INSTRUMENTED_CLI, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, check=True)
    seconds = time.monotonic() - start_time
    peak_memory_gib = int(process.stdout.split()[-1]) / 2**20
    print(format_row((title, f"{peak_memory_gib:.2f} GiB", f"{seconds:.0f} s")), end="", flush=True)


def create_target_site(root: Path) -> Path:
    """Return the directory of a target site that has fetched a model trained on phantoms."""
    source = segbridge.Source.init(root / "source", name="source")
    target = segbridge.Target.init(root / "target", name="target")
    source.trust(target.card_path)
    target.trust(source.card_path)
    source.train(segbridge.phantoms(root / "data", test=0), preset="plain", steps=200)
    target.fetch(source.release(to="target", approved_by="benchmark").path)
    return root / "target"


def generate_large_ct(slice_count: int) -> tuple[np.ndarray, np.ndarray, Geometry]:
    """Return a phantom and its label map, upsampled to 512×512 pixels, and tiled to slices of 0.8 mm."""
    scanner = SCANNERS["ct"]
    image, label_map, geometry = generate_phantom(scanner, np.random.default_rng(0))
    column_indices, row_indices = (np.arange(512) * side // 512 for side in scanner.shape[:2])
    slice_indices = (np.arange(slice_count) * 0.8 / geometry.spacing[2]).astype(int) % scanner.shape[2]
    indices = np.ix_(slice_indices, row_indices, column_indices)
    affine = geometry.affine @ np.diag([*np.divide(scanner.shape[:2], 512), 0.8 / geometry.spacing[2], 1])
    return image.T[indices].T, label_map.T[indices].T, Geometry((512, 512, slice_count), affine)


def write_large_ct(path: Path) -> Path:
    """Write a phantom of 512×512×1000 voxels."""
    image, _, geometry = generate_large_ct(1000)
    path.write_bytes(nifti.encode_volume(image, geometry))
    return path


def write_small_cases(directory: Path, case_count: int) -> Path:
    """Write copies of 20 low-resolution phantoms, with noise so that no two files are identical."""
    directory.mkdir()
    scanner = replace(SCANNERS["ct"], shape=(64, 64, 12), signed_spacing=(-5.0, 5.0, 16.0))
    rng = np.random.default_rng(0)
    phantoms = [generate_phantom(scanner, rng) for _ in range(20)]
    for index in range(case_count):
        image, _, geometry = phantoms[index % len(phantoms)]
        noise = rng.integers(5, size=image.shape, dtype=np.int16)
        (directory / f"{index}.nii.gz").write_bytes(nifti.encode_volume(image + noise, geometry))
    return directory


def main() -> None:
    """Print one table row for each measured command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--site", type=Path, help="Target site whose model segments the CT. Default: a phantom model.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        phantom_site = create_target_site(root)
        print(format_table(("command", "peak memory", "time")), end="")
        ct_path = write_large_ct(root / "ct.nii.gz")
        prediction_site = options.site or phantom_site
        measure_command("predict, 512×512×1000", "target", "predict", prediction_site, ct_path, root / "out")
        for case_count in (100, 1000):
            images = write_small_cases(root / str(case_count), case_count)
            measure_command(f"adapt, {case_count} cases", "target", "adapt", phantom_site, images, "--steps", 30)


if __name__ == "__main__":
    main()
