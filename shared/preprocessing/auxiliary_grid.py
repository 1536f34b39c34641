"""Resampling between the primary network's working grid and an auxiliary network's."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shared.config.auxiliary import get_axis_order
from shared.config.plan import Plan
from shared.io.scan import Shape
from shared.preprocessing.interpolation import interpolate_label_map, iterate_interpolated_slabs
from shared.preprocessing.preprocessed_case import IGNORED_CLASS, PreprocessedCase, save_array
from shared.preprocessing.resampling import compute_resampled_shape, resample_labels, resample_volume


@dataclass(frozen=True)
class AuxiliaryGrid:
    """The auxiliary grid of one case. It covers the same bounding box as the primary grid.

    Attributes:
        axis_order: For each auxiliary axis, the index of that axis on the primary grid.
        primary_shape: The shape on the primary grid.
        shape: The shape on the auxiliary grid.
        spacing: The auxiliary voxel size in mm.
    """

    axis_order: tuple[int, ...]
    primary_shape: Shape
    shape: Shape
    spacing: tuple[float, ...]

    @classmethod
    def from_plans(cls, plan: Plan, primary_plan: Plan, primary_shape: Shape, slice_spacing: float) -> "AuxiliaryGrid":
        """Return the grid of `plan` for a case that was preprocessed according to `primary_plan`."""
        axis_order = get_axis_order(plan, primary_plan)
        input_shape = np.take(primary_shape, axis_order)
        input_spacing = np.take((slice_spacing, *primary_plan.preprocessing.spacing[1:]), axis_order)
        shape = compute_resampled_shape(input_shape, input_spacing, plan.preprocessing)
        return cls(axis_order, tuple(primary_shape), shape, tuple((input_shape * input_spacing / shape).tolist()))

    def resample_image(self, image: np.ndarray) -> np.ndarray:
        """Convert a float16 (channels, slices, rows, columns) image from the primary grid."""
        resampled = torch.empty(len(image), *self.shape, dtype=torch.float16)
        for channel, output_channel in zip(image, resampled, strict=True):
            resample_volume(channel.transpose(self.axis_order), np.asarray, output_channel)
        return resampled.numpy()

    def iterate_primary_slabs(self, probabilities: Tensor) -> Iterator[Tensor]:
        """Yield (classes, *shape) `probabilities` on the primary grid, as consecutive float32 slabs of slices."""
        volume = self._permute_to_primary_axes(probabilities)
        return iterate_interpolated_slabs([volume], volume.shape[1], self.primary_shape)

    def compute_primary_label_map(self, probabilities: Tensor) -> np.ndarray:
        """Return the uint8 argmax of `iterate_primary_slabs`."""
        volume = self._permute_to_primary_axes(probabilities)
        return interpolate_label_map([volume], volume.shape[1], self.primary_shape)

    def _permute_to_primary_axes(self, probabilities: Tensor) -> Tensor:
        return probabilities.permute(0, *(np.argsort(self.axis_order) + 1).tolist()).contiguous()


def resample_case(case: PreprocessedCase, plan: Plan, primary_plan: Plan, directory: Path) -> PreprocessedCase:
    """Return `case` on the grid of the auxiliary `plan`. Its arrays are saved in `directory`, and reused from there."""
    grid = AuxiliaryGrid.from_plans(plan, primary_plan, case.shape, case.spacing[0])
    image_file = directory / case.image_file.name
    if not image_file.exists():
        save_array(image_file, grid.resample_image(case.load_image()))
    resampled_case = PreprocessedCase(case.name, image_file, grid.spacing)
    if case.label_file is None:
        return resampled_case
    label_file = directory / case.label_file.parent.name / case.label_file.name
    if not label_file.exists():
        ignored_value = None if case.annotated_coordinates is None else IGNORED_CLASS
        targets = case.load_targets().transpose(grid.axis_order)
        save_array(label_file, resample_labels(targets, range(plan.class_count), grid.shape, ignored_value))
    return resampled_case.attach_label_map(label_file)
