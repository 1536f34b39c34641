"""`preprocess_image` as ONNX nodes. The functions mirror those of `shared.preprocessing.intensity`."""

from typing import NamedTuple

import numpy as np

from segbridge.onnx_export.graph_builder import Value
from segbridge.onnx_export.grid import GraphGrid, flip_volume
from shared.config.plan import Plan
from shared.config.preprocessing import Intensity
from shared.io.padding import _SAMPLE_VOXEL_COUNT, MIN_PADDING_GAP_FRACTION, WINDOW_PERCENTILES
from shared.preprocessing.intensity import _CT_WINDOW, _MAX_MR_INTENSITY


class _Normalization(NamedTuple):
    """NaN becomes `nan_value`, voxels are clipped to `max_value`, and the bounds then map to 0 and 1."""

    lower_bound: Value
    upper_bound: Value
    nan_value: Value
    max_value: Value


def preprocess_voxels(voxels: Value, grid: GraphGrid, plan: Plan) -> Value:
    """Map float32 (channels, i, j, k) to the normalized float16 (channels, slices, rows, columns) image.

    The scan is read one plane at a time and reoriented after resampling, so it is never copied whole.
    """
    graph = voxels.graph
    channel_count = len(plan.channels)
    voxel_count = grid.native_shape.apply("ReduceProd", keepdims=0).cast(np.float64)
    stride = (voxel_count / _SAMPLE_VOXEL_COUNT).apply("Pow", 1 / 3).apply("Round").maximum(1).cast(np.int64)
    samples = flip_volume(voxels, grid.reorder_to_scan_axes(grid.is_flipped), stride)
    normalizations = [
        _compute_normalization(
            _sort_finite_values(samples[channel], channel), plan.preprocessing.intensity_normalization
        )
        for channel in range(channel_count)
    ]
    lower_bound, upper_bound, nan_value, max_value = (
        graph.stack(values).cast(np.float32).reshape(-1, 1, 1) for values in zip(*normalizations, strict=True)
    )
    shape = grid.reorder_to_scan_axes(grid.shape)

    def resample_plane(index: Value) -> list[Value]:
        plane = voxels.gather(index, axis=1)
        plane = plane.apply("IsNaN").select(nan_value, plane).minimum(max_value)
        plane = ((plane - lower_bound) / (upper_bound - lower_bound)).maximum(0).minimum(1)
        return [_resize_planes(plane, channel_count, shape[1], shape[2]).cast(np.float16)]

    (planes,) = graph.add_loop(voxels.shape[1], [], resample_plane)  # (i, channels, resampled j, resampled k)

    def resample_across_planes(index: Value) -> list[Value]:
        cross_section = planes.gather(index, axis=2).cast(np.float32).apply("Transpose", perm=[1, 0, 2])
        return [_resize_planes(cross_section, channel_count, shape[0], shape[2]).cast(np.float16)]

    (cross_sections,) = graph.add_loop(shape[1], [], resample_across_planes)
    return grid.apply_orientation(cross_sections.apply("Transpose", perm=[1, 2, 0, 3]))


def _resize_planes(planes: Value, channel_count: int, row_count: Value, column_count: Value) -> Value:
    """Resize (channels, rows, columns) as torch's antialiased bilinear interpolation does."""
    sizes = planes.graph.stack([1, channel_count, row_count, column_count])
    batch = planes.apply("Unsqueeze", [0])
    return batch.apply("Resize", None, None, sizes, mode="linear", antialias=1, exclude_outside=1)[0]


def _sort_finite_values(volume: Value, channel: int) -> Value:
    graph = volume.graph
    values = volume.reshape(-1)
    values = values.apply("Compress", values.apply("Abs") < np.inf)
    is_not_blank = values.apply("ReduceMin", keepdims=0) < values.apply("ReduceMax", keepdims=0)
    value_count = graph.require(is_not_blank, values.shape, f"channel {channel} of voxels must not be blank")
    sorted_values, _ = graph.add_multi_output_node("TopK", [values, value_count], 2, largest=0)
    return sorted_values.cast(np.float64)


def _compute_normalization(sample: Value, method: Intensity) -> _Normalization:
    """Return the parameters of `create_normalizer`, from an ascending sample."""
    if method == "standard-score":
        max_intensity = _compute_percentile(sample, 98)
        clipped_sample = sample.minimum(max_intensity)
        mean = clipped_sample.apply("ReduceMean", keepdims=0)
        deviations = clipped_sample - mean
        standard_deviation = (deviations * deviations).apply("ReduceMean", keepdims=0).apply("Sqrt")
        half_width = 4 * (max_intensity <= sample[0]).select(1, standard_deviation)
        return _Normalization(mean - half_width, mean + half_width, sample[0], max_intensity)
    compute_window = {"percentiles": _compute_intensity_window, "window": _select_modality_window}[method]
    lower_bound, upper_bound = compute_window(sample)
    return _Normalization(lower_bound, upper_bound, lower_bound, upper_bound)


def _compute_intensity_window(sample: Value) -> tuple[Value, Value]:
    tissue_sample = _remove_minimum(sample)
    tissue_range = _compute_percentile(tissue_sample, WINDOW_PERCENTILES[1]) - tissue_sample[0]
    has_padding = (tissue_sample[0] - sample[0] > MIN_PADDING_GAP_FRACTION * tissue_range) & (tissue_range > 0)
    unpadded_sample = sample.graph.add_branch(
        has_padding, lambda: _remove_minimum(tissue_sample), lambda: tissue_sample
    )
    lower_bound, upper_bound = (_compute_percentile(unpadded_sample, percent) for percent in WINDOW_PERCENTILES)
    return (lower_bound < upper_bound).select(lower_bound, sample[0]), upper_bound


def _select_modality_window(sample: Value) -> tuple[Value, Value]:
    is_ct = sample[0] < -100
    mr_upper_bound = sample[-1].minimum(_MAX_MR_INTENSITY).maximum(sample[0] + 1)
    return is_ct.select(_CT_WINDOW[0], sample[0]), is_ct.select(_CT_WINDOW[1], mr_upper_bound)


def _remove_minimum(sorted_values: Value) -> Value:
    return sorted_values.apply("Compress", sorted_values > sorted_values[0])


def _compute_percentile(sorted_values: Value, percent: float) -> Value:
    """Interpolate linearly between the two nearest ranks, as `numpy.percentile` does."""
    last_index = sorted_values.shape[0] - 1
    position = last_index.cast(np.float64) * (percent / 100)
    lower_index = position.cast(np.int64)
    lower_value, upper_value = sorted_values[lower_index], sorted_values[(lower_index + 1).minimum(last_index)]
    return lower_value + (upper_value - lower_value) * (position - lower_index.cast(np.float64))
