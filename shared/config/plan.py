"""The plan: everything that a site needs to prepare a model's input and interpret its output.

Preprocessed axes are always (slice, row, column). Lengths are in mm, and world directions are RAS+.
A plan is received from another hospital, so each of its parts validates its own limits.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from shared.config.network import MIN_FEATURE_SIDE, NetworkConfig
from shared.config.preprocessing import PreprocessingConfig
from shared.config.structure import MAX_STRUCTURES, Structure, StructureCode
from shared.config.validation import check_condition, check_name, check_range
from shared.storage.digests import digest_schema
from shared.storage.keys import stored_as

Size = Literal["small", "large"]

MAX_CHANNELS = 16
MAX_ACTIVATIONS = 1 << 28
_MAX_NEIGHBOR_SLICES = 4


@digest_schema("Plan", "size channels structures grid patch batch neighbours neighbour_gap network")
@dataclass(frozen=True)
class Plan:
    """A model's channels, classes, preprocessing, patch size and network configuration."""

    size: Size
    channels: tuple[str, ...]
    structures: tuple[Structure, ...]
    preprocessing: PreprocessingConfig = field(metadata=stored_as("grid"))
    patch_size: tuple[int, ...] = field(metadata=stored_as("patch"))
    """(rows, columns) for a 2D network, (slices, rows, columns) for a 3D one."""
    batch_size: int = field(metadata=stored_as("batch"))
    neighbor_slice_count: int = field(metadata=stored_as("neighbours"))
    """The number of slices on each side that a 2D network receives as extra channels."""
    neighbor_gap_mm: float = field(metadata=stored_as("neighbour_gap"))
    network: NetworkConfig

    def __post_init__(self) -> None:
        self._validate_channels_and_structures()
        self._validate_patch_size()
        max_neighbor_slice_count = _MAX_NEIGHBOR_SLICES if self.dimension_count == 2 else 0
        check_range("neighbor_slice_count", self.neighbor_slice_count, 0, max_neighbor_slice_count)
        check_range("neighbor_gap_mm", self.neighbor_gap_mm, 0, 1000)
        check_condition(self.batch_size >= 1, f"batch_size is {self.batch_size}, expected 1 or more")
        activation_count = self.batch_size * math.prod(self.patch_size) * self.network.widths[0]
        check_condition(
            activation_count <= MAX_ACTIVATIONS,
            f"batch_size {self.batch_size} with patch_size {self.patch_size} is too large: "
            f"the first stage has {activation_count:,} activations, expected at most {MAX_ACTIVATIONS:,}",
        )

    def _validate_channels_and_structures(self) -> None:
        check_range("the number of channels", len(self.channels), 1, MAX_CHANNELS)
        for index, channel in enumerate(self.channels):
            check_name(f"channels[{index}]", channel)
        check_range("the number of labels", len(self.structures), 1, MAX_STRUCTURES)
        for attribute in ("value", "name"):
            ((value, count),) = Counter(getattr(structure, attribute) for structure in self.structures).most_common(1)
            check_condition(count == 1, f"label {attribute} {value!r} occurs {count} times, expected once")

    def _validate_patch_size(self) -> None:
        check_range("the length of patch_size", self.dimension_count, 2, 3)
        for stage, strides in enumerate(self.network.strides):
            check_condition(
                len(strides) == self.dimension_count,
                f"strides[{stage}] has {len(strides)} axes, expected {self.dimension_count}",
            )
        for axis, (side, stride) in enumerate(zip(self.patch_size, self.network.total_stride, strict=True)):
            check_condition(
                side % stride == 0, f"patch_size[{axis}] is {side}, expected a multiple of the total stride {stride}"
            )
            check_condition(
                side // stride >= MIN_FEATURE_SIDE,
                f"patch_size[{axis}] is {side}, too small for the network: expected >= {MIN_FEATURE_SIDE * stride}",
            )

    @property
    def dimension_count(self) -> int:
        """The number of spatial axes of the network, 2 or 3."""
        return len(self.patch_size)

    @property
    def class_count(self) -> int:
        """The number of structures, plus one for the background."""
        return len(self.structures) + 1

    @property
    def input_channel_count(self) -> int:
        """The number of channels of the network's input, including those of neighboring slices."""
        return len(self.channels) * (2 * self.neighbor_slice_count + 1)

    @property
    def label_values(self) -> tuple[int, ...]:
        """Each class's voxel value in label files, by class index."""
        return (0, *(structure.value for structure in self.structures))

    def attach_codes(self, codes: Mapping[str, StructureCode | None]) -> "Plan":
        """Return a copy whose structures have `codes`, by name. Codes do not affect preprocessing or training."""
        structures = tuple(replace(structure, code=codes.get(structure.name)) for structure in self.structures)
        return replace(self, structures=structures)

    def describe_channel_mismatch(self, channel_count: int) -> str:
        """Return the error text for a case that has `channel_count` channels instead of the plan's."""
        return (
            f"it has {channel_count} channel(s) but the model takes {len(self.channels)} ({', '.join(self.channels)}). "
            "Give each as CASE_0000, CASE_0001 and so on, or pick among them with --channel. "
            "If files with such endings are separate cases, rename them."
        )

    def compute_neighbor_offsets(self, slice_spacing: float) -> np.ndarray:
        """Return the index offset of each input slice of a 2D network from the slice that it segments."""
        neighbor_indices = np.arange(-self.neighbor_slice_count, self.neighbor_slice_count + 1)
        return self.compute_neighbor_stride(slice_spacing) * neighbor_indices

    def compute_neighbor_stride(self, slice_spacing: float) -> int:
        """Return `neighbor_gap_mm` in whole slices of `slice_spacing` mm, and at least 1."""
        return max(1, round(self.neighbor_gap_mm / slice_spacing))
