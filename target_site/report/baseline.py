"""The unadapted model's label map, which a report keeps so that `evaluate --report` can score it without the site."""

import base64
import math
import zlib
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from shared.errors import InputError
from shared.io.orientation import Orientation
from shared.io.scan import Geometry, LabelMap
from shared.io.validation import check_volume_size
from shared.postprocessing.masks import count_voxels_by_class, iterate_class_masks
from target_site.report.stored_grid import StoredGrid, VolumeShape

_MAX_SLAB_VOXELS = 1 << 22


class BaselineLabelMap(StoredGrid):
    """Class indices on the working grid. They are resampled only when scored, which keeps `predict` fast."""

    native_shape: VolumeShape
    """The scan's shape in working axis order. Both grids cover the same bounding box."""
    volumes_ml: tuple[float, ...]
    """The volume of each class from 1 to the highest that is present."""
    encoded_voxels: Annotated[str, Field(repr=False)]
    """uint8 in C order, compressed with zlib and encoded as Base64."""

    @classmethod
    def from_label_map(cls, label_map: np.ndarray, geometry: Geometry, native_geometry: Geometry) -> Self:
        """Compress `label_map`, which holds class indices on `geometry`."""
        voxel_ml = abs(np.linalg.det(geometry.affine)) / 1000
        orientation = Orientation.from_geometry(native_geometry, geometry.directions)
        return cls(
            **dict(StoredGrid.from_geometry(geometry)),
            native_shape=orientation.transform_geometry(native_geometry).shape,
            volumes_ml=(count_voxels_by_class(label_map, 0) * voxel_ml).round(3).tolist(),
            encoded_voxels=base64.b64encode(zlib.compress(label_map.astype(np.uint8).tobytes())).decode(),
        )

    def resample_to_native_grid(self) -> LabelMap:
        """Return the class with the largest linearly interpolated mask at each native voxel, in working axis order.

        Raises:
            InputError: `encoded_voxels` is damaged, or a shape exceeds the limit for a scan.
        """
        check_volume_size(self.shape)
        check_volume_size(self.native_shape)
        scale_factors = np.divide(self.shape, self.native_shape)
        native_to_working = np.diag([*scale_factors, 1])
        native_to_working[:3, 3] = (scale_factors - 1) / 2
        geometry = Geometry(self.native_shape, np.array(self.affine) @ native_to_working, self.has_physical_spacing)
        label_map = self._decode_voxels()
        if self.shape == self.native_shape:
            return LabelMap(label_map, geometry)
        weights = [_build_interpolation_matrix(*sizes) for sizes in zip(self.shape, self.native_shape, strict=True)]
        native_label_map = np.empty(self.native_shape, np.uint8)
        thickness = max(1, _MAX_SLAB_VOXELS // math.prod(self.native_shape[1:]))
        for start in range(0, len(native_label_map), thickness):
            slice_weights = weights[0][start : start + thickness]
            is_used = slice_weights.any(axis=0)
            slab_weights = [slice_weights[:, is_used], *weights[1:]]
            native_label_map[start : start + thickness] = _interpolate_labels(label_map[is_used], slab_weights)
        return LabelMap(native_label_map, geometry)

    def _decode_voxels(self) -> np.ndarray:
        try:
            contents = zlib.decompressobj().decompress(base64.b64decode(self.encoded_voxels), math.prod(self.shape))
            return np.frombuffer(contents, np.uint8).reshape(self.shape)
        except (ValueError, zlib.error) as error:
            raise InputError(f"the report's unadapted label map is damaged: {error}. Repeat `predict`.") from error


def _build_interpolation_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Return the (output_size, input_size) weights of linear interpolation between grids with the same extent."""
    positions = ((np.arange(output_size) + 0.5) * input_size / output_size - 0.5).clip(0, input_size - 1)
    return np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(input_size))).astype(np.float32)


def _interpolate_labels(label_map: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
    """Return the argmax over the class masks, each multiplied along every axis by that axis's `weights`."""
    shape = tuple(len(matrix) for matrix in weights)
    output = np.zeros(shape, np.uint8)
    max_fractions = np.zeros(shape, np.float32)
    background_fractions = np.ones(shape, np.float32)
    for class_index, box, mask in iterate_class_masks(label_map):
        fractions = mask.astype(np.float32)
        for matrix, axis_range in zip(weights, box, strict=True):
            fractions = np.tensordot(fractions, matrix[:, axis_range], (0, 1))
        output[fractions > max_fractions] = class_index
        np.maximum(max_fractions, fractions, out=max_fractions)
        background_fractions -= fractions
    return output * (max_fractions > background_fractions)
