"""A label map or a binary mask in any volume format."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shared.errors import InputError
from shared.io.labels.grids import align_label_map, locate_mask
from shared.io.labels.segments import Segment, SegmentMask
from shared.io.labels.source import LabelSource, RasterizedLabels
from shared.io.labels.values import round_label_values, threshold_soft_edges
from shared.io.scan import Geometry
from shared.io.validation import translate_read_errors
from shared.io.volume import Volume


@dataclass(frozen=True, kw_only=True)
class LabelMapFile(LabelSource):
    """One volume of label values. As one of a case's several files, it is the binary mask of one structure."""

    volume: Volume

    @classmethod
    def from_volume(cls, volume: Volume, value_names: Mapping[int, str] | None = None) -> "LabelMapFile":
        """Wrap `volume`. `value_names` is the label table of its directory, if there is one."""
        segments = tuple(Segment(value, name) for value, name in (value_names or {}).items())
        return cls(name=volume.name, files=volume.files, segments=segments, volume=volume)

    @property
    def display_name(self) -> str:
        """The title of `volume`."""
        return self.volume.display_name

    @property
    def stores_label_values(self) -> bool:
        """True for every label map."""
        return True

    @property
    def has_scan_geometry(self) -> bool:
        """True, because a label map must cover its scan."""
        return True

    def read_masks(self, geometry: Geometry, numbers: Collection[int]) -> Iterator[SegmentMask]:
        """Yield the nonzero voxels as segment 1. The volume must have at most one label value."""
        labels = self._read_values()
        with translate_read_errors(self.display_name):
            if len(values := labels.list_values()) > 1:
                raise InputError(
                    f"it is named after one structure, but has {len(values)} label values, such as {values[0]} and "
                    f"{values[1]}. Give each structure a binary mask, or name the file after its case."
                )
            mask = locate_mask(1, labels.voxels > 0, labels.geometry, geometry)
        if mask:
            yield mask

    def read_geometries(self) -> list[Geometry]:
        """Return the grid of `volume`."""
        return [self.volume.read(as_labels=True)[1]]

    def rasterize(
        self, geometry: Geometry | None, map_value: Callable[[int], int], titles: tuple[str, str]
    ) -> RasterizedLabels:
        """Remap the stored values with a lookup table. See `LabelSource.rasterize`."""
        labels = self._read_values()
        voxels = labels.voxels
        lookup_table = np.array([0, *map(map_value, range(1, int(voxels.max()) + 1))])
        if not np.array_equal(lookup_table, np.arange(len(lookup_table))):
            voxels = lookup_table.astype(np.min_scalar_type(lookup_table.max()))[voxels.T].T
        if geometry:
            voxels = align_label_map(voxels, labels.geometry, geometry, titles)
        return RasterizedLabels(voxels, geometry or labels.geometry, is_thresholded=labels.is_thresholded)

    def _read_values(self) -> RasterizedLabels:
        voxels, geometry = self.volume.read(as_labels=True)
        if len(voxels) != 1:
            raise InputError(
                f"{self.display_name} is in color, or holds several volumes: "
                f"it has {len(voxels)} channels; expected 1. "
                "Export one volume of integers."
            )
        values = round_label_values(voxels[0], self.display_name)
        del voxels
        thresholded = None if self.segments else threshold_soft_edges(values, self.display_name)
        if thresholded is None:
            return RasterizedLabels(values, geometry)
        return RasterizedLabels(thresholded, geometry, is_thresholded=True)
