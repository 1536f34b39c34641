"""Resampling between a scan's native grid and the plan's working grid."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shared.config.plan import Plan
from shared.config.preprocessing import PreprocessingConfig
from shared.errors import InputError
from shared.io.orientation import Orientation
from shared.io.scan import Geometry, LabelMap, Scan, Shape, format_shape
from shared.preprocessing.intensity import create_normalizer
from shared.preprocessing.interpolation import interpolate_label_map
from shared.preprocessing.preprocessed_case import IGNORED_CLASS
from shared.preprocessing.slabs import split_into_slabs

MAX_WORKING_VOXELS = 1 << 28


@dataclass(frozen=True)
class ResamplingGrid:
    """The working grid of one scan. It covers the same bounding box as the native grid.

    Attributes:
        orientation: The permutation and flips from the native axes to (slices, rows, columns).
        native_shape: The scan's shape in working axis order.
        shape: The shape after resampling.
        spacing: The voxel size in mm after resampling.
    """

    orientation: Orientation
    native_shape: Shape
    shape: Shape
    spacing: tuple[float, ...]

    @classmethod
    def from_geometry(cls, geometry: Geometry, config: PreprocessingConfig) -> "ResamplingGrid":
        """Compute the grid with a whole number of voxels whose spacing is closest to `config.spacing`."""
        orientation = Orientation.from_geometry(geometry, config.axis_directions)
        native_geometry = orientation.transform_geometry(geometry)
        shape = compute_resampled_shape(np.array(native_geometry.shape), native_geometry.spacing, config)
        extent_mm = native_geometry.spacing * native_geometry.shape
        return cls(orientation, native_geometry.shape, shape, tuple((extent_mm / shape).tolist()))

    def compute_geometry(self, scan_geometry: Geometry) -> Geometry:
        """Return the working grid's geometry in the world coordinates of `scan_geometry`."""
        scale_factors = np.divide(self.native_shape, self.shape)
        working_to_native = np.diag([*scale_factors, 1])
        working_to_native[:3, 3] = (scale_factors - 1) / 2
        affine = self.orientation.transform_geometry(scan_geometry).affine @ working_to_native
        return Geometry(self.shape, affine, scan_geometry.has_physical_spacing)


def compute_resampled_shape(shape: np.ndarray, spacing: np.ndarray, config: PreprocessingConfig) -> Shape:
    """Return the shape of a volume at `config.spacing`. Raises InputError if it exceeds `MAX_WORKING_VOXELS`."""
    target_spacing = np.array(config.spacing)
    if config.keep_thick_slices:
        target_spacing[0] = max(target_spacing[0], spacing[0])
    extent_mm = spacing * shape
    # The bias of 0.001 makes the rounding of an exact half independent of the last digit in the header.
    resampled_shape = tuple(max(1, int(size + 0.501)) for size in extent_mm / target_spacing)
    if config.slice_shape:
        resampled_shape = (resampled_shape[0], *config.slice_shape)
    if math.prod(resampled_shape) > MAX_WORKING_VOXELS:
        raise InputError(
            f"it spans {format_shape(tuple(map(round, extent_mm)))} mm, which is over {MAX_WORKING_VOXELS:,} "
            "voxels at the model's spacing. Check the spacing and units in its header."
        )
    return resampled_shape


def preprocess_image(scan: Scan, plan: Plan) -> tuple[np.ndarray, ResamplingGrid]:
    """Return the normalized and resampled float16 (channels, slices, rows, columns) image, and its grid."""
    if len(scan.voxels) != len(plan.channels):
        raise InputError(plan.describe_channel_mismatch(len(scan.voxels)))
    grid = ResamplingGrid.from_geometry(scan.geometry, plan.preprocessing)
    image = torch.empty(len(scan.voxels), *grid.shape, dtype=torch.float16)
    for channel, output_channel in zip(scan.voxels, image, strict=True):
        volume = grid.orientation.apply(channel)
        resample_volume(volume, create_normalizer(volume, plan.preprocessing.intensity_normalization), output_channel)
    return image.numpy(), grid


def preprocess_labels(labels: LabelMap, plan: Plan, ignored_mask: np.ndarray | None = None) -> np.ndarray:
    """Return uint8 (slices, rows, columns) class indices. Each voxel has the class with the largest volume fraction.

    A voxel without annotation, by `ignored_mask` on the grid of `labels`, gets IGNORED_CLASS.
    """
    grid = ResamplingGrid.from_geometry(labels.geometry, plan.preprocessing)
    voxels = labels.voxels if ignored_mask is None else np.where(ignored_mask, np.int32(-1), labels.voxels)
    ignored_value = None if ignored_mask is None else -1
    return resample_labels(grid.orientation.apply(voxels), plan.label_values, grid.shape, ignored_value)


def resample_labels(
    volume: np.ndarray, label_values: Sequence[int], shape: Shape, ignored_value: int | None
) -> np.ndarray:
    """Return the uint8 index of each resampled voxel's prevailing value, or IGNORED_CLASS for `ignored_value`."""
    label_map = torch.zeros(shape, dtype=torch.uint8)
    max_fractions = torch.zeros(shape, dtype=torch.float16)
    fractions = torch.zeros_like(max_fractions)
    for class_index, label_value in enumerate(label_values):
        resample_volume(volume, partial(np.equal, label_value), fractions)
        label_map.masked_fill_(fractions > max_fractions, class_index)
        torch.maximum(max_fractions, fractions, out=max_fractions)
    if ignored_value is not None:
        # Half of one native slice is enough, so that downsampling does not erase single annotated slices.
        min_fraction = 0.5 * min(1.0, *np.divide(shape, volume.shape))
        resample_volume(volume, partial(np.not_equal, ignored_value), fractions)
        if not (fractions >= min_fraction).any():
            raise InputError("its annotated part is smaller than a voxel at the model's spacing. Annotate more of it.")
        label_map.masked_fill_(fractions < min_fraction, IGNORED_CLASS)
    return label_map.numpy()


def resample_to_native_grid(slabs: Iterable[Tensor], grid: ResamplingGrid) -> np.ndarray:
    """Return the most probable class at each native voxel, as uint8 in working axis order.

    Probabilities are interpolated, not labels, so boundaries are finer than the working grid.

    Args:
        slabs: Consecutive (classes, slices, rows, columns) probabilities. At most two slabs are in memory at once.
        grid: The grid that the probabilities are on.
    """
    return interpolate_label_map(slabs, grid.shape[0], grid.native_shape)


def resample_volume(volume: np.ndarray, transform: Callable[[np.ndarray], np.ndarray], output: Tensor) -> None:
    """Write `transform(volume)` to `output`, resized first within each slice and then across slices."""
    slice_count, row_count, column_count = output.shape
    planes = output if slice_count == len(volume) else output.new_empty(len(volume), row_count, column_count)
    for slices in split_into_slabs(volume.shape):
        slab = torch.from_numpy(np.ascontiguousarray(transform(volume[slices]), np.float32))
        planes[slices] = _resize_planes(slab, (row_count, column_count))
    if planes is output:
        return
    for rows in split_into_slabs((row_count, max(slice_count, len(planes)), column_count)):
        slab = planes[:, rows].transpose(0, 1).float()
        output[:, rows] = _resize_planes(slab, (slice_count, column_count)).transpose(0, 1)


def _resize_planes(planes: Tensor, shape: Shape) -> Tensor:
    if planes.shape[1:] == shape:
        return planes
    if shape[1] == 1 < shape[0]:  # torch's antialiased kernel gives wrong rows for an output of width 1.
        return _resize_planes(planes.mT, shape[::-1]).mT
    return functional.interpolate(planes[:, None].contiguous(), shape, mode="bilinear", antialias=True)[:, 0]
