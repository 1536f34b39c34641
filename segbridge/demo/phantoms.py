"""Synthetic abdomens in two contrasts, for the demo and the tests. They are derived from no patient."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import ndimage

from shared.errors import InputError, lookup_choice
from shared.io.formats import nifti
from shared.io.scan import Geometry
from shared.runtime.progress import Progress, track_progress
from shared.storage.atomic import open_atomic_directory, write_atomically

STRUCTURES = ("liver", "right_kidney", "left_kidney", "spleen")
_TISSUES = ("air", *STRUCTURES, "fat", "muscle", "bone", "bowel", "vessel")

# Ellipsoids, rasterized in order: tissue, center and radii in RAS+ millimeters.
_ORGAN_ELLIPSOIDS = (
    ("liver", (55, 12, 32), (58, 56, 52)),
    ("liver", (5, 42, 45), (48, 24, 28)),
    ("spleen", (-88, -26, 38), (21, 36, 38)),
    ("right_kidney", (58, -42, -38), (22, 24, 42)),
    ("left_kidney", (-56, -42, -28), (22, 24, 42)),
    ("bone", (0, -48, 0), (19, 19, 900)),
    ("vessel", (-12, -15, 0), (10, 10, 900)),
)
# Nested body layers from the outside in: tissue, and radii along R and A in millimeters. The last contains the organs.
_BODY_LAYERS = (("fat", 142, 108), ("muscle", 131, 97), ("fat", 120, 85))
_BODY_RADIUS_ALONG_S_MM = 2000
_BOWEL_LOOP_COUNT = 16


@dataclass(frozen=True)
class SimulatedScanner:
    """The voxel grid and the intensity model of one contrast."""

    shape: tuple[int, int, int]
    signed_spacing: tuple[float, float, float]
    """The voxel spacing in millimeters along R, A and S. A negative value reverses the axis."""
    tissue_intensities: tuple[float, ...]
    """The mean intensity of each of `_TISSUES`."""
    noise_std: float
    bias_field_strength: float

    def scale_voxels(self, factor: float) -> "SimulatedScanner":
        """Return a scanner with about the same field of view, whose voxel sides are `factor` times as long."""
        width, height, depth = (round(side / factor) for side in self.shape)
        right, anterior, superior = (spacing * factor for spacing in self.signed_spacing)
        return replace(self, shape=(width, height, depth), signed_spacing=(right, anterior, superior))


SCANNERS = {
    "ct": SimulatedScanner((80, 80, 32), (-4.0, 4.0, 6.5), (-200, 110, 190, 190, 130, -100, 45, 300, 30, 230), 12, 0.0),
    "mr": SimulatedScanner((96, 96, 22), (-3.4, -3.4, 9.0), (0, 170, 520, 520, 440, 90, 130, 190, 480, 30), 50, 0.35),
}


def write_phantoms(
    output_directory: Path,
    contrast: str,
    *,
    train_count: int,
    test_count: int,
    seed: int,
    progress: Progress,
    as_dicom: bool = False,
    voxel_scale: float = 1.0,
) -> Path:
    """Write a labeled dataset in nnU-Net's layout, unless it already exists, and return `output_directory`.

    The contrast is part of the random seed, so the two contrasts never show the same anatomy.
    With `as_dicom`, each image is a directory that holds a DICOM study. Labels are always NIfTI.
    """
    scanner = lookup_choice("contrast", contrast, SCANNERS).scale_voxels(voxel_scale)
    metadata = {
        "description": f"Synthetic phantoms: {train_count} + {test_count} cases, seed {seed}{', DICOM' * as_dicom}",
        "channel_names": {"0": contrast},
        "labels": {name: value for value, name in enumerate(("background", *STRUCTURES))},
    }
    metadata_bytes = json.dumps(metadata, indent=2).encode()
    metadata_path = output_directory / "dataset.json"
    if metadata_path.is_file() and metadata_path.read_bytes() == metadata_bytes:
        return output_directory
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(f"{output_directory} is not empty. Choose a new or empty directory for the phantoms.")
    with open_atomic_directory(output_directory) as directory:
        for index in track_progress(range(train_count + test_count), "Generating phantoms", progress):
            rng = np.random.default_rng([seed, index, *contrast.encode()])
            image, label_map, geometry = generate_phantom(scanner, rng)
            split = "Tr" if index < train_count else "Ts"
            name = f"{contrast}{index:03d}"
            if as_dicom:
                from segbridge.demo.dicom_phantoms import encode_study  # pydicom is slow to import.

                for slice_index, encoded in enumerate(encode_study(image, geometry, contrast, name)):
                    write_atomically(directory / f"images{split}/{name}/{slice_index:03d}.dcm", encoded)
            else:
                write_atomically(directory / f"images{split}/{name}_0000.nii.gz", nifti.encode_volume(image, geometry))
            write_atomically(directory / f"labels{split}/{name}.nii.gz", nifti.encode_volume(label_map, geometry))
        write_atomically(directory / metadata_path.name, metadata_bytes)
    return output_directory


def generate_phantom(scanner: SimulatedScanner, rng: Generator) -> tuple[np.ndarray, np.ndarray, Geometry]:
    """Return a random int16 image and its uint8 label map, both of `scanner.shape`, and their geometry."""
    affine = np.diag([*scanner.signed_spacing, 1.0])
    affine[:3, 3] = -np.array(scanner.signed_spacing) * (np.array(scanner.shape) - 1) / 2
    tissue_map = _generate_tissue_map(scanner, affine, rng)
    intensities = np.array(scanner.tissue_intensities) * rng.uniform(0.85, 1.15, len(_TISSUES))
    texture = 1 + 0.06 * _generate_smooth_noise(scanner.shape, 24, rng)
    bias_field = np.exp(scanner.bias_field_strength * _generate_smooth_noise(scanner.shape, 3, rng))
    noise = (tissue_map > 0) * rng.normal(0, scanner.noise_std, scanner.shape)
    image = ndimage.gaussian_filter(intensities[tissue_map] * texture, (0.6, 0.6, 0.3)) * bias_field
    image = np.maximum(image + noise, scanner.tissue_intensities[0])
    label_map = np.where(tissue_map <= len(STRUCTURES), tissue_map, 0)
    return image.astype(np.int16), label_map.astype(np.uint8), Geometry(scanner.shape, affine)


def _generate_tissue_map(scanner: SimulatedScanner, affine: np.ndarray, rng: Generator) -> np.ndarray:
    """Return each voxel's index in `_TISSUES`, after a random scaling, translation and elastic deformation."""
    coordinates = np.moveaxis(np.indices(scanner.shape), 0, -1) * scanner.signed_spacing + affine[:3, 3]
    coordinates = coordinates * rng.uniform(0.92, 1.1, 3) + rng.normal(0, 6, 3)
    coordinates += 5 * np.stack([_generate_smooth_noise(scanner.shape, 5, rng) for _ in range(3)], axis=-1)

    def rasterize_ellipsoid(center: ArrayLike, radii: ArrayLike) -> np.ndarray:
        return np.square((coordinates - np.array(center)) / np.array(radii)).sum(-1) < 1

    tissue_map = np.zeros(scanner.shape, int)
    for tissue, *in_plane_radii in _BODY_LAYERS:
        layer_mask = rasterize_ellipsoid((0, 0, 0), np.array([*in_plane_radii, _BODY_RADIUS_ALONG_S_MM]))
        tissue_map[layer_mask] = _TISSUES.index(tissue)
    cavity_mask = layer_mask
    bowel_loops = [
        ("bowel", rng.uniform((-90, 0, -100), (70, 65, 50)), rng.uniform(10, 26, 3)) for _ in range(_BOWEL_LOOP_COUNT)
    ]
    for tissue, mean_center, mean_radii in (*bowel_loops, *_ORGAN_ELLIPSOIDS):
        center = np.array(mean_center) + rng.normal(0, 3, 3)
        radii = np.array(mean_radii) * rng.uniform(0.88, 1.12, 3)
        tissue_map[rasterize_ellipsoid(center, radii) & cavity_mask] = _TISSUES.index(tissue)
    return tissue_map


def _generate_smooth_noise(shape: tuple[int, ...], knot_count: int, rng: Generator) -> np.ndarray:
    """Return noise of about unit standard deviation, interpolated from `knot_count` knots along each axis."""
    knots = rng.standard_normal((knot_count,) * 3)
    return ndimage.zoom(knots, np.array(shape) / knot_count, order=2, mode="nearest")
