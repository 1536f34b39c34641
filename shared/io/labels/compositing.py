"""Combining segment masks, which may overlap, into one label map."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from shared.io.labels.segments import SegmentMask
from shared.io.scan import Shape


@dataclass(frozen=True)
class Overlap:
    """`voxel_count` voxels of the structure `value` that were assigned to the smaller structure `smaller_value`."""

    value: int
    smaller_value: int
    voxel_count: int


@dataclass(frozen=True, eq=False)
class _PackedMask:
    """A mask at one bit per voxel, so that a hundred structures of a whole-body scan fit in memory."""

    start: np.ndarray
    shape: Shape
    bits: np.ndarray

    @classmethod
    def from_mask(cls, start: np.ndarray, mask: np.ndarray) -> "_PackedMask":
        return cls(start, mask.shape, np.packbits(mask.ravel(order="F")))

    def unpack_mask(self) -> np.ndarray:
        return np.unpackbits(self.bits, count=math.prod(self.shape)).view(bool).reshape(self.shape, order="F")

    def get_region(self, volume: np.ndarray, volume_start: np.ndarray | int = 0) -> np.ndarray:
        offset = self.start - volume_start
        return volume[*map(slice, offset, offset + self.shape)]


def composite_masks(
    masks: Iterable[SegmentMask], shape: Shape, map_value: Callable[[int], int]
) -> tuple[np.ndarray, tuple[Overlap, ...]]:
    """Return the label values on a grid of `shape`, and the overlaps that were resolved.

    `map_value` gives the label value of a segment number. Segments with one value form one structure, and a voxel in
    several structures is assigned to the one with the fewest voxels.
    """
    masks_by_value = defaultdict(list)
    for segment_mask in masks:
        packed = _PackedMask.from_mask(segment_mask.start, segment_mask.mask)
        masks_by_value[map_value(segment_mask.number)].append(packed)
    structures = {value: _merge_masks(packed_masks) for value, packed_masks in masks_by_value.items()}
    volume = np.zeros(shape, np.min_scalar_type(max(structures, default=0)), order="F")
    overlaps = []
    for value in sorted(structures, key=lambda value: (np.bitwise_count(structures[value].bits).sum(), value)):
        mask = structures[value].unpack_mask()
        region = structures[value].get_region(volume)
        is_assigned = mask & (region > 0)
        smaller_values, voxel_counts = np.unique(region[is_assigned], return_counts=True)
        for smaller_value, voxel_count in zip(smaller_values.tolist(), voxel_counts.tolist(), strict=True):
            overlaps.append(Overlap(value, smaller_value, voxel_count))
        np.copyto(region, value, where=mask ^ is_assigned)
    return volume, tuple(overlaps)


def _merge_masks(packed_masks: list[_PackedMask]) -> _PackedMask:
    if len(packed_masks) == 1:
        return packed_masks[0]
    start = np.min([packed.start for packed in packed_masks], axis=0)
    stop = np.max([packed.start + packed.shape for packed in packed_masks], axis=0)
    union = np.zeros(stop - start, bool, order="F")
    for packed in packed_masks:
        region = packed.get_region(union, start)
        region |= packed.unpack_mask()
    return _PackedMask.from_mask(start, union)
