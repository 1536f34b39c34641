"""Small scans, plans and commands for the tests."""

import hashlib
import subprocess
import sys
import time
from dataclasses import replace
from itertools import permutations, product

import nibabel
import numpy as np
import torch
from typer.testing import CliRunner

from segbridge.cli.app import app
from segbridge.demo.phantoms import SCANNERS, generate_phantom
from shared.config.network import NetworkConfig
from shared.config.plan import Plan
from shared.config.preprocessing import PreprocessingConfig
from shared.config.structure import Structure
from shared.datasets.case import Case
from shared.datasets.discovery import find_images
from shared.datasets.reading import read_scan
from shared.errors import raise_input_errors
from shared.io.volume_file import VolumeFile
from shared.preprocessing.preprocessed_case import PreprocessedCase, save_array
from shared.runtime.device import DeviceContext

CPU_FLOAT32_CONTEXT = DeviceContext(torch.device("cpu"), torch.float32)
AXIAL_DIRECTIONS = ((0.0, 0.0, 1.0), (0.0, -1.0, 0.0), (-1.0, 0.0, 0.0))
ORIENTATIONS = [np.array([order, signs]).T for order in permutations(range(3)) for signs in product((1, -1), repeat=3)]
SEGBRIDGE_COMMAND = [sys.executable, "-P", "-m", "segbridge"]
COARSE_SCANNERS = {
    "ct": replace(SCANNERS["ct"], shape=(40, 32, 14), signed_spacing=(-7.5, 7.5, 14.0)),
    "mr": replace(SCANNERS["mr"], shape=(44, 36, 12), signed_spacing=(-7.0, -7.0, 16.0)),
}


def create_tiny_plan(dimension_count=2, **overrides):
    plan = Plan(
        size="small",
        channels=("CT",),
        structures=(Structure("first", 205), Structure("second", 850)),
        preprocessing=PreprocessingConfig(AXIAL_DIRECTIONS, (2.0, 2.0, 2.0), keep_thick_slices=dimension_count == 2),
        patch_size=(8, 16, 16)[-dimension_count:],
        batch_size=4,
        neighbor_slice_count=int(dimension_count == 2),
        neighbor_gap_mm=4.0,
        network=NetworkConfig((8, 16), ((1,) * dimension_count, (2,) * dimension_count)),
    )
    return replace(plan, **overrides)


def create_block_case(directory, name="case", shape=(10, 20, 22), seed=0):
    """Return a preprocessed case with a gray block of class 1 on the left and a white one of class 2 on the right."""
    label_map = np.zeros(shape, np.uint8)
    label_map[2:-2, 6:14, 4:9] = 1
    label_map[2:-2, 6:14, 13:18] = 2
    image = np.array([0.1, 0.5, 0.9])[label_map] + np.random.default_rng(seed).normal(0, 0.02, shape)
    case = PreprocessedCase(
        name, save_array(directory / f"{name}.npy", image[None].astype(np.float16)), (2.0, 2.0, 2.0)
    )
    return case.attach_label_map(save_array(directory / f"{name}-labels.npy", label_map))


def save_nifti(path, voxels, affine=None, **header):
    image = nibabel.Nifti1Image(voxels, np.diag([2.0, 2.0, 3.0, 1.0]) if affine is None else affine)
    for field, value in header.items():
        image.header[field] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path


def create_case(*paths):
    return Case("case", tuple(map(VolumeFile.from_path, paths)))


def read_single_scan(path):
    """Discover and read the only scan in a file or directory, as the commands do."""
    dataset = find_images(path)
    raise_input_errors(dataset.problems)
    (case,) = dataset.cases
    return read_scan(case)


def assert_equal_in_world_coordinates(scan, voxels, affine, tolerance=0):
    """Compare `scan` with `voxels` and `affine` after nibabel reorients it to their axis order."""
    actual = nibabel.Nifti1Image(scan.voxels[0], scan.geometry.affine)
    orientations = map(nibabel.io_orientation, (actual.affine, affine))
    actual = actual.as_reoriented(nibabel.orientations.ornt_transform(*orientations))
    np.testing.assert_allclose(actual.affine, affine, atol=2e-3)
    np.testing.assert_allclose(actual.dataobj, voxels, atol=tolerance)


def write_dataset(root, contrast, case_count, name="case"):
    for index in range(case_count):
        image, label_map, geometry = generate_phantom(
            COARSE_SCANNERS[contrast], np.random.default_rng([index, *contrast.encode()])
        )
        save_nifti(root / f"imagesTr/{name}{index:02d}_0000.nii.gz", image, geometry.affine, descrip=name)
        save_nifti(root / f"labelsTr/{name}{index:02d}.nii.gz", label_map, geometry.affine)
    return root


def read_voxels(path):
    """Return the voxels of a NIfTI file, reoriented to RAS+ by nibabel."""
    return np.asarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj)


def hash_directory(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def run_cli(*arguments, **options):
    return subprocess.run(
        [*SEGBRIDGE_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options
    )


def invoke_cli(*arguments):
    """Run a command that must succeed in this process, which has already imported torch, and return its output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} seconds"
        time.sleep(0.1)
    return result
