"""Random, augmented patches of preprocessed cases.

In both 2D and 3D, a patch is first extracted as (channels, slices, rows, columns). For a 2D network, the slices are
the one to segment and its neighbors, which are folded into the channels last. Patches are never mirrored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from shared.augmentation.copy_paste import apply_copy_paste
from shared.augmentation.intensity import NO_INTENSITY_AUGMENTATION, IntensityAugmentationConfig, augment_intensity
from shared.config.plan import Plan
from shared.networks.matmul import multiply_matrices
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.device import DeviceContext
from shared.storage.digests import digest_schema
from shared.storage.keys import stored_as

_COPY_PASTE_PROBABILITY = 0.5
_ELASTIC_GRID_SIZE = 5
_GPU_CACHE_FRACTION = 0.2  # Of the GPU's memory. Cases that do not fit are transferred a few slices at a time.


@digest_schema("Pose", "degrees zoom bend")
@dataclass(frozen=True)
class SpatialAugmentationConfig:
    """The ranges of in-plane rotation, scaling and elastic deformation."""

    max_rotation_degrees: float = field(default=25.0, metadata=stored_as("degrees"))
    max_zoom_factor: float = field(default=1.3, metadata=stored_as("zoom"))
    elastic_magnitude: float = field(default=0.025, metadata=stored_as("bend"))
    """The standard deviation of the control points' displacement, as a fraction of the patch's side."""


NO_SPATIAL_AUGMENTATION = SpatialAugmentationConfig(
    max_rotation_degrees=0.0, max_zoom_factor=1.0, elastic_magnitude=0.0
)


@dataclass(frozen=True)
class Batch:
    """Network inputs, their label maps, and the case and position of each patch."""

    images: Tensor
    """(batch, input channels, *patch_size)"""
    classes: Tensor
    """int64 (batch, *patch_size). IGNORED_CLASS where nothing is annotated, and 0 for a case without labels."""
    case_indices: list[int]
    centers: np.ndarray
    """(batch, 3), in voxels of each case's preprocessed image."""


@dataclass(frozen=True)
class PatchSampler:
    """Samples batches of patches from `cases`, on the device."""

    cases: Sequence[PreprocessedCase]
    plan: Plan
    device_context: DeviceContext
    spatial_augmentation: SpatialAugmentationConfig = NO_SPATIAL_AUGMENTATION
    intensity_augmentation: IntensityAugmentationConfig = NO_INTENSITY_AUGMENTATION
    foreground_probability: float = 0.0
    """The probability that a patch is forced to contain a labeled structure. All structures are equally likely."""
    copy_paste_classes: tuple[int, ...] = ()
    """The classes that are copied between the patches of a batch."""
    _gpu_cache: dict[int, list[Tensor]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def draw(self, rng: Generator, size: int | None = None) -> Batch:
        """Return `size` patches of random cases. The default is the plan's batch size divided among the processes."""
        return self.sample_from_cases(self._sample_case_indices(rng, size), rng)

    def sample_from_cases(self, case_indices: list[int], rng: Generator) -> Batch:
        """Return one patch for each entry of `case_indices`."""
        images, label_maps, centers = self._extract_from_cases(case_indices, rng)
        with self.device_context.fork_rng(rng):
            images, label_maps = self.augment_patches(images, label_maps)
        return Batch(images, label_maps, case_indices, centers)

    def extract_patches(self, rng: Generator) -> tuple[Tensor, Tensor]:
        """Return spatially augmented images and label maps: the part of `draw` that depends on the cases' shapes."""
        images, label_maps, _ = self._extract_from_cases(self._sample_case_indices(rng, None), rng)
        return images, label_maps

    def augment_patches(self, images: Tensor, label_maps: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the result of `extract_patches` to inputs and targets: the part of `draw` with fixed shapes."""
        if self.copy_paste_classes:
            images, label_maps = apply_copy_paste(images, label_maps, self.copy_paste_classes, _COPY_PASTE_PROBABILITY)
        channel_label_maps = label_maps[:, None].expand(images.shape).flatten(0, 1)
        augmented_channels = augment_intensity(images.flatten(0, 1), channel_label_maps, self.intensity_augmentation)
        images = augmented_channels.unflatten(0, images.shape[:2])
        if self.plan.dimension_count == 2:
            images = images.flatten(1, 2)
            label_maps = label_maps[:, self.plan.neighbor_slice_count]
        return self.device_context.move_batch_to_device(images), label_maps.long()

    def _sample_case_indices(self, rng: Generator, batch_size: int | None) -> list[int]:
        if not batch_size:
            patches_per_process = math.ceil(self.plan.batch_size / self.device_context.distributed.world_size)
            batch_size = min(self.plan.batch_size, max(2, patches_per_process))
        return rng.integers(len(self.cases), size=batch_size).tolist()

    def _extract_from_cases(self, case_indices: list[int], rng: Generator) -> tuple[Tensor, Tensor, np.ndarray]:
        cases = [self.cases[index] for index in case_indices]
        volumes = [self._load_volumes(index) for index in case_indices]
        shapes = np.array([image.shape[1:] for image, *_ in volumes])
        centers = np.array([self._sample_center(case, shape, rng) for case, shape in zip(cases, shapes, strict=True)])
        zooms = self.spatial_augmentation.max_zoom_factor ** rng.uniform(-1, 1, len(cases))
        grids = self._sample_in_plane_grids(centers[:, 1:], shapes[:, 1:], zooms, rng).split(1)
        image_patches = []
        label_patches = []
        for case, (image, *label_maps), center, zoom, grid in zip(cases, volumes, centers, zooms, grids, strict=True):
            slice_positions = np.clip(center[0] + self._sample_slice_offsets(case, zoom, rng), 0, image.shape[1] - 1)
            thickness = self.intensity_augmentation.sample_slice_thickness(case.spacing, rng)
            image_patch = self._resample_volume(image, slice_positions, thickness, grid, "bilinear")
            if label_maps:
                label_patch = self._resample_volume(label_maps[0][None], np.rint(slice_positions), 1, grid, "nearest")[
                    0
                ]
            else:
                label_patch = torch.zeros_like(image_patch[0])
            image_patches.append(image_patch)
            label_patches.append(label_patch)
        return torch.stack(image_patches), torch.stack(label_patches).byte(), centers

    def _load_volumes(self, case_index: int) -> list[Tensor]:
        """Return a case's image, followed by its label map if it has one. A GPU caches the cases that fit."""
        if case_index in self._gpu_cache:
            return self._gpu_cache[case_index]
        case = self.cases[case_index]
        volumes = [torch.from_numpy(case.load_image())]
        if case.label_file:
            volumes.append(torch.from_numpy(case.load_targets()))
        if self.device_context.is_gpu:
            required_bytes = sum(volume.nbytes for entry in (volumes, *self._gpu_cache.values()) for volume in entry)
            memory_bytes = torch.cuda.get_device_properties(self.device_context.device).total_memory
            if required_bytes < _GPU_CACHE_FRACTION * memory_bytes:
                volumes = [self.device_context.copy_to_device_async(volume) for volume in volumes]
                self._gpu_cache[case_index] = volumes
        return volumes

    def _resample_volume(
        self, volume: Tensor, slice_positions: np.ndarray, thickness: float, grid: Tensor, mode: str
    ) -> Tensor:
        """Average `thickness` slices around each position, and sample them at `grid`. 1 interpolates linearly."""
        distances = np.abs(slice_positions[:, None] - np.arange(volume.shape[1]))
        weights = np.clip((thickness + 1) / 2 - distances, 0, 1)
        first_slice, last_slice = np.flatnonzero(weights.any(axis=0))[[0, -1]]
        slice_range = slice(first_slice, last_slice + 1)
        normalized_weights = (weights[:, slice_range] / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        slices = self.device_context.copy_to_device_async(volume[:, slice_range]).float()
        averaged = multiply_matrices(self.device_context.copy_to_device_async(normalized_weights), slices.flatten(2))
        averaged = averaged.unflatten(2, slices.shape[2:])
        return functional.grid_sample(averaged, grid.expand(len(averaged), -1, -1, -1), mode, align_corners=False)

    def _sample_center(self, case: PreprocessedCase, shape: np.ndarray, rng: Generator) -> np.ndarray:
        """Return the center of a patch that is inside the image, or that contains it along a shorter axis."""
        patch_shape = np.array((1, *self.plan.patch_size)[-3:])
        margin = shape - patch_shape
        start = rng.integers(np.minimum(margin, 0), np.maximum(margin, 0), endpoint=True)
        required_voxel = None
        if case.foreground_coordinates and rng.random() < self.foreground_probability:
            required_voxel = rng.choice(case.foreground_coordinates[rng.integers(len(case.foreground_coordinates))])
        elif case.annotated_coordinates is not None:  # A patch without an annotated voxel has no gradient.
            required_voxel = rng.choice(case.annotated_coordinates)
        if required_voxel is not None:
            start = np.clip(start, required_voxel - patch_shape + 1, required_voxel)
        return start + (patch_shape - 1) / 2

    def _sample_slice_offsets(self, case: PreprocessedCase, zoom: float, rng: Generator) -> np.ndarray:
        if self.plan.dimension_count == 3:
            slice_count = self.plan.patch_size[0]
            return (np.arange(slice_count) - (slice_count - 1) / 2) * zoom
        # Another site's slice spacing rarely divides the planned gap, so the gap varies more than the zoom.
        spacing_factor = self.spatial_augmentation.max_zoom_factor ** rng.uniform(-2, 2)
        return self.plan.compute_neighbor_offsets(case.spacing[0] * spacing_factor)

    def _sample_in_plane_grids(
        self, centers: np.ndarray, slice_shapes: np.ndarray, zooms: np.ndarray, rng: Generator
    ) -> Tensor:
        """Return each patch's sampling grid in `grid_sample` coordinates: (column, row), from -1 to 1."""
        config = self.spatial_augmentation
        patch_count = len(centers)
        plane_shape = self.plan.patch_size[-2:]
        patch_sides = np.array(plane_shape[::-1])
        pixel_sizes = 2 / slice_shapes[:, ::-1, None]
        angles = math.radians(config.max_rotation_degrees) * rng.uniform(-1, 1, patch_count)
        rotations = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]]).transpose(2, 0, 1)
        axis_zooms = config.max_zoom_factor ** rng.uniform(-0.3, 0.3, (patch_count, 1, 2))
        half_extents = zooms[:, None, None] * axis_zooms * patch_sides / 2
        translations = (centers[:, ::-1, None] + 0.5) * pixel_sizes - 1
        affines = np.concatenate([rotations * half_extents * pixel_sizes, translations], axis=2)
        grids = functional.affine_grid(
            self.device_context.copy_to_device_async(affines).float(),
            [patch_count, 1, *plane_shape],
            align_corners=False,
        )
        if config.elastic_magnitude:
            noise = rng.normal(size=(patch_count, 2, _ELASTIC_GRID_SIZE, _ELASTIC_GRID_SIZE))
            displacements = noise * (patch_sides[:, None] * pixel_sizes)[..., None] * config.elastic_magnitude
            control_points = self.device_context.copy_to_device_async(displacements).float()
            grids += functional.interpolate(control_points, plane_shape, mode="bicubic").permute(0, 2, 3, 1)
        return grids
