"""`SlidingWindowPredictor` and `resample_to_native_grid` as ONNX nodes, streaming in slabs of slices as they do."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, TensorProto

from segbridge.onnx_export.graph_builder import Value
from segbridge.onnx_export.grid import GraphGrid
from shared.config.options import PredictionOptions
from shared.config.plan import Plan
from shared.inference.sliding_window import _MAX_WINDOW_SCALE
from shared.networks.segmenter import Segmenter


@dataclass(frozen=True)
class _AxisTiling:
    """The windows along one axis of (channels, slices, rows, columns), as in `Tiling`."""

    axis: int
    image_side: Value
    window_side: Value
    starts: Value
    weights: Value
    """The Gaussian blending weights, shaped to broadcast along `axis`."""

    @classmethod
    def from_network(cls, network: Segmenter, shape: Value, axis: int) -> "_AxisTiling":
        graph, plan = shape.graph, network.plan
        image_side = shape[axis - 1]
        patch_side = (1, *plan.patch_size)[axis - 4]
        window_side = graph.convert(patch_side)
        if network.accepts_larger_windows and 4 - axis <= plan.dimension_count:
            stride = plan.network.total_stride[axis - 4]
            max_side = int(_MAX_WINDOW_SCALE[plan.dimension_count] * patch_side)
            is_enlarged = (image_side > patch_side) & (image_side <= max_side)
            window_side = is_enlarged.select((image_side + (stride - 1)) / stride * stride, window_side)
        side = window_side.cast(np.float64)
        last_start = image_side.cast(np.float64) - side
        step_count = (last_start / (side * (1 - PredictionOptions().overlap)).maximum(1)).apply("Ceil").maximum(0)
        starts = graph.add_node("Range", 0.0, step_count + 1, 1.0) * (last_start / step_count.maximum(1))
        starts = starts.apply("Round") + (last_start / 2).apply("Floor").minimum(0)
        distances = (graph.add_node("Range", 0.0, side, 1.0) - (side - 1) / 2) / (side / 6)
        weights = (-0.5 * distances * distances).apply("Exp").cast(np.float32).reshape(-1, *[1] * (3 - axis))
        return cls(axis, image_side, window_side, starts.cast(np.int64), weights)

    def blend_windows(self, volume: Value, predict_window: Callable[[Value], Value]) -> Value:
        """Return the weighted sum of `predict_window` over the zero-padded windows of `volume` along this axis."""

        def add_window(index: Value, weighted_sum: Value) -> list[Value]:
            before = self.starts[index]
            after = self.image_side - before - self.window_side
            probabilities = predict_window(volume.pad(0 - before, 0 - after, axis=self.axis))
            return [weighted_sum + (probabilities * self.weights).pad(before, after, axis=self.axis)]

        return volume.graph.add_loop(self.starts.shape[0], [_create_zeros(volume, 1, 1, 1, 1)], add_window)[0]


def predict_on_scan_grid(
    image: Value, grid: GraphGrid, network: Segmenter, network_graph: GraphProto, class_indices: Value
) -> tuple[Value, Value]:
    """Return the label values (i, j, k), and the float32 probabilities (classes, i, j, k) of `class_indices`."""
    graph, plan = image.graph, network.plan
    slices, rows, columns = (_AxisTiling.from_network(network, grid.shape, axis) for axis in (1, 2, 3))
    depth, slice_count = slices.window_side, slices.image_side
    slice_offsets = _compute_slice_offsets(plan, grid.spacing[0], depth)
    stops = graph.add_node("Concat", slices.starts, slice_count.reshape(1), axis=0)

    def predict_window(window: Value) -> Value:
        if plan.dimension_count == 2:
            batch = window.reshape(1, plan.input_channel_count, rows.window_side, columns.window_side)
        else:
            batch = window.apply("Unsqueeze", [0])
        probabilities = graph.inline_graph(network_graph, batch).apply("Softmax", axis=1)
        return probabilities.reshape(plan.class_count, depth, rows.window_side, columns.window_side)

    def predict_slab(
        index: Value, pending_sum: Value, previous_slice: Value, label_slices: Value, selected_slabs: Value
    ) -> list[Value]:
        start, stop = slices.starts[index], stops[index + 1]  # No later window reaches the slices before `stop`.
        slab = image.gather((start + slice_offsets).maximum(0).minimum(slice_count - 1), axis=1).cast(np.float32)
        weighted_sum = rows.blend_windows(slab, lambda strip: columns.blend_windows(strip, predict_window))
        weighted_sum = weighted_sum * slices.weights + pending_sum.pad(0, depth - pending_sum.shape[1], axis=1)
        first_slice = start.maximum(0)
        finished_sum = weighted_sum.slice(first_slice - start, stop - start, axis=1)
        probabilities = finished_sum / finished_sum.apply("ReduceSum", [0])
        buffer = graph.add_node("Concat", previous_slice, probabilities, axis=1)
        return [
            weighted_sum.slice(stop - start, depth, axis=1),
            probabilities.gather([-1], axis=1),
            _append_label_slices(label_slices, buffer, first_slice, stop, grid, plan),
            selected_slabs.apply("SequenceInsert", probabilities[class_indices]),
        ]

    zero_slice = _create_zeros(image, plan.class_count, 1, rows.image_side, columns.image_side)
    sequences = [graph.add_node("SequenceEmpty", dtype=dtype) for dtype in (TensorProto.UINT8, TensorProto.FLOAT)]
    *_, label_slices, selected_slabs = graph.add_loop(
        slices.starts.shape[0], [zero_slice, zero_slice, *sequences], predict_slab
    )
    label_map = grid.invert_orientation(label_slices.apply("ConcatFromSequence", axis=1))
    return _convert_to_label_values(label_map, plan), _resample_probabilities(selected_slabs, class_indices, grid)


def _compute_slice_offsets(plan: Plan, slice_spacing: Value, depth: Value) -> Value:
    """Return the offsets of a window's input slices from its start: the neighbors in 2D, and consecutive in 3D."""
    graph = depth.graph
    if plan.dimension_count == 3:
        return graph.add_node("Range", 0, depth, 1)
    stride = (graph.convert(float(plan.neighbor_gap_mm)) / slice_spacing).apply("Round").maximum(1).cast(np.int64)
    return stride * np.arange(-plan.neighbor_slice_count, plan.neighbor_slice_count + 1)


def _append_label_slices(
    label_slices: Value, buffer: Value, first_slice: Value, stop: Value, grid: GraphGrid, plan: Plan
) -> Value:
    """Append the class indices of each native slice that can be interpolated once working slice `stop` - 1 is known.

    `buffer` holds the probabilities of the working slices from `first_slice` - 1 to `stop` - 1.
    """
    graph = buffer.graph
    slice_count, native_slice_count = grid.shape[0].cast(np.float64), grid.native_shape[0].cast(np.float64)
    positions = (graph.add_node("Range", 0.0, native_slice_count, 1.0) + 0.5) * slice_count / native_slice_count - 0.5
    positions = positions.maximum(0).minimum(slice_count - 1)
    lower_indices, upper_indices = positions.cast(np.int64), positions.apply("Ceil").cast(np.int64)
    fractions = (positions - positions.apply("Floor")).cast(np.float32)
    completed_count = (upper_indices < first_slice).count_true()
    sizes = graph.stack([plan.class_count, 1, grid.native_shape[1], grid.native_shape[2]])

    def append_slice(offset: Value, sequence: Value) -> list[Value]:
        index = (completed_count + offset).reshape(1)
        lower, upper = (
            buffer.gather(indices[index] - first_slice + 1, axis=1) for indices in (lower_indices, upper_indices)
        )
        probabilities = (lower + (upper - lower) * fractions[index]).apply("Resize", None, None, sizes, mode="linear")
        return [sequence.apply("SequenceInsert", probabilities.apply("ArgMax", axis=0).cast(np.uint8))]

    return graph.add_loop((upper_indices < stop).count_true() - completed_count, [label_slices], append_slice)[0]


def _convert_to_label_values(label_map: Value, plan: Plan) -> Value:
    """Map class indices (1, i, j, k) to uint16 (i, j, k), by plane because ONNX's indices take 4 bytes or more."""
    label_values = label_map.graph.convert(np.array(plan.label_values, np.uint16))
    return label_map.graph.add_loop(
        label_map.shape[1], [], lambda index: [label_values[label_map.gather(index, axis=1)[0].cast(np.int32)]]
    )[0]


def _resample_probabilities(slabs: Value, class_indices: Value, grid: GraphGrid) -> Value:
    graph = slabs.graph
    sizes = graph.add_node("Concat", class_indices.shape, grid.reorder_to_scan_axes(grid.native_shape), axis=0)

    def resize_volume() -> Value:
        volume = grid.invert_orientation(slabs.apply("ConcatFromSequence", axis=1)).apply("Unsqueeze", [0])
        batch_sizes = graph.add_node("Concat", [1], sizes, axis=0)
        return volume.apply("Resize", None, None, batch_sizes, mode="linear").apply("Squeeze", [0])

    return graph.add_branch(class_indices.shape[0] > 0, resize_volume, lambda: sizes.apply("ConstantOfShape"))


def _create_zeros(reference: Value, *shape: Value | int) -> Value:
    """Return float32 zeros in the graph of `reference`."""
    return reference.graph.stack(shape).apply("ConstantOfShape")
