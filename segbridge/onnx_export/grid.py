"""`ResamplingGrid` and `Orientation` as ONNX nodes."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from segbridge.onnx_export.graph_builder import Value
from shared.config.preprocessing import PreprocessingConfig
from shared.preprocessing.resampling import MAX_WORKING_VOXELS

_AXIS_ORDERS = tuple(permutations(range(3)))
_MIN_DETERMINANT = 1e-6


@dataclass(frozen=True)
class GraphGrid:
    """The working grid of the input scan. Each vector has three elements, in working axis order.

    Attributes:
        order_index: The scalar index in `_AXIS_ORDERS` of the native axes that become (slices, rows, columns).
        is_flipped: Whether each working axis is reversed.
        native_shape: The scan's shape.
        shape: The shape after resampling.
        spacing: The voxel size in mm after resampling.
    """

    order_index: Value
    is_flipped: Value
    native_shape: Value
    shape: Value
    spacing: Value

    @classmethod
    def from_affine(cls, affine: Value, scan_shape: Value, config: PreprocessingConfig) -> "GraphGrid":
        """Add the nodes of `ResamplingGrid.from_geometry`."""
        graph = affine.graph
        matrix = affine.slice(0, 3, axis=0).slice(0, 3, axis=1)
        scan_spacing = (matrix * matrix).apply("ReduceSum", [0], keepdims=0).apply("Sqrt")
        directions = matrix / scan_spacing
        is_invertible = directions.cast(np.float32).apply("Det").apply("Abs") > _MIN_DETERMINANT
        directions = graph.require(is_invertible, directions, "affine must be finite and invertible")
        cosines = (graph.convert(config.axis_directions) @ directions).reshape(9)
        cosines_by_order = cosines[np.array(_AXIS_ORDERS) + 3 * np.arange(3)]
        order_index = cosines_by_order.apply("Abs").apply("ReduceSum", [1], keepdims=0).apply("ArgMax", keepdims=0)
        axis_order = graph.convert(_AXIS_ORDERS)[order_index]

        native_shape = scan_shape[axis_order]
        native_spacing = scan_spacing[axis_order]
        target_spacing = (native_spacing * [int(config.keep_thick_slices), 0, 0]).maximum(config.spacing)
        extent_mm = native_spacing * native_shape.cast(np.float64)
        sizes = (extent_mm / target_spacing + 0.501).apply("Floor").maximum(1)
        if config.slice_shape:
            sizes = graph.stack([sizes[0], *map(float, config.slice_shape)])
        sizes = graph.require(
            sizes[0] * sizes[1] * sizes[2] <= MAX_WORKING_VOXELS,
            sizes,
            f"the scan must have at most {MAX_WORKING_VOXELS} voxels at the spacing of the model: give affine in mm",
        )
        return cls(
            order_index, cosines_by_order[order_index] < 0, native_shape, sizes.cast(np.int64), extent_mm / sizes
        )

    def reorder_to_scan_axes(self, vector: Value) -> Value:
        """Return a vector with one element for each working axis in the order of the scan's axes."""
        return vector[vector.graph.convert(np.argsort(_AXIS_ORDERS))[self.order_index]]

    def apply_orientation(self, volume: Value) -> Value:
        """Map (channels, i, j, k) to (channels, slices, rows, columns)."""
        return flip_volume(self._transpose_volume(volume, is_inverse=False), self.is_flipped)

    def invert_orientation(self, volume: Value) -> Value:
        """Map (channels, slices, rows, columns) to (channels, i, j, k)."""
        return self._transpose_volume(flip_volume(volume, self.is_flipped), is_inverse=True)

    def _transpose_volume(self, volume: Value, *, is_inverse: bool, first_index: int = 0) -> Value:
        """Add one branch for each axis order from `first_index`, because ONNX's permutation is a constant."""

        def transpose_volume() -> Value:
            order = np.argsort(_AXIS_ORDERS[first_index]) if is_inverse else np.array(_AXIS_ORDERS[first_index])
            return volume.apply("Transpose", perm=[0, *(order + 1).tolist()])

        if first_index == len(_AXIS_ORDERS) - 1:
            return transpose_volume()
        return volume.graph.add_branch(
            self.order_index <= first_index,
            transpose_volume,
            lambda: self._transpose_volume(volume, is_inverse=is_inverse, first_index=first_index + 1),
        )


def flip_volume(volume: Value, is_flipped: Value, stride: Value | int = 1) -> Value:
    """Reverse each spatial axis of (channels, *spatial) for which `is_flipped` is true, and subsample by `stride`."""
    flip_flags = is_flipped.cast(np.int64)
    steps = 1 - 2 * flip_flags
    return volume.apply("Slice", 0 - flip_flags, steps * (1 << 30), [1, 2, 3], steps * stride)
