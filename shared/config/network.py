"""The configuration of a network."""

import math
import re
import reprlib
from dataclasses import dataclass

from shared.config.validation import check_condition, check_range
from shared.storage.digests import digest_schema

# torch 2.13's CPU bfloat16 Conv3d computes wrong weight gradients when its input's depth is 2.
# No plan allows a feature map that short along any axis.
MIN_FEATURE_SIDE = 4
SFUDA_CROP = (32, 32, 32)
REGISTRY_NAME_PATTERN = r"^[a-z0-9-]{1,40}$"
"""The names of networks and presets."""


def check_registry_name(parameter: str, name: str) -> None:
    """Raise ValueError unless `name` is a valid name for a network or a preset."""
    if not re.fullmatch(REGISTRY_NAME_PATTERN, name):
        raise ValueError(f"{parameter} is {reprlib.repr(name)}, expected 1 to 40 lowercase letters, digits or hyphens")


@digest_schema("Architecture", "widths strides kind")
@dataclass(frozen=True)
class NetworkConfig:
    """The name of a network, and the sizes of its stages."""

    widths: tuple[int, ...]
    """The channel count of each stage, from the highest resolution."""
    strides: tuple[tuple[int, ...], ...]
    """The downsampling factor of each axis at the input of each stage. The first stage's are all 1."""
    kind: str = "unet"
    """A key of the network registry. It is only looked up, and never imported."""

    def __post_init__(self) -> None:
        check_registry_name("kind", self.kind)
        stage_count = len(self.widths)
        check_range("the length of widths", stage_count, 1, 8)
        check_condition(
            len(self.strides) == stage_count, f"strides has {len(self.strides)} stages, expected {stage_count}"
        )
        for stage, (width, strides) in enumerate(zip(self.widths, self.strides, strict=True)):
            check_range(f"widths[{stage}]", width, 1, 1024, "channels")
            check_condition(set(strides) <= {1, 2}, f"strides[{stage}] is {strides}, expected 1 or 2 for each axis")
        check_condition(set(self.strides[0]) == {1}, f"strides[0] is {self.strides[0]}, expected 1 for each axis")

    @property
    def total_stride(self) -> tuple[int, ...]:
        """The product of all stages' strides, by axis. Each side of an input must be a multiple of it."""
        return tuple(math.prod(axis_strides) for axis_strides in zip(*self.strides, strict=True))


PAPER_NETWORK_CONFIGS = {
    "classic-unet": NetworkConfig((64, 128, 256, 512, 1024), ((1, 1), *[(2, 2)] * 4), "classic-unet"),
    "deeplab-resnet50": NetworkConfig((64, 64, 64, 128, 256), ((1, 1), *[(2, 2)] * 4), "deeplab-resnet50"),
    "deeplab-vgg16": NetworkConfig((64, 128, 256, 512, 512), ((1, 1, 1), *[(2, 2, 2)] * 3, (1, 1, 1)), "deeplab-vgg16"),
}
