"""The interface that every label format implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shared.io.labels.compositing import Overlap, composite_masks
from shared.io.labels.segments import Segment, SegmentMask
from shared.io.scan import Geometry, LabelMap


@dataclass(frozen=True, eq=False)
class RasterizedLabels(LabelMap):
    """A label map, and the corrections that were applied in reading it.

    Attributes:
        overlaps: The voxels that were in several structures.
        is_thresholded: Whether a mask with interpolated edges was thresholded.
        ignored_mask: Boolean (i, j, k), true where nothing was annotated. `voxels` is 0 there.
    """

    overlaps: tuple[Overlap, ...] = ()
    is_thresholded: bool = False
    ignored_mask: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class LabelSource(ABC):
    """The labels of one case: one or several files that hold segments, each of which is a mask.

    Attributes:
        name: The name that pairs the source with a case.
        files: Every file that reading depends on.
        segments: The segments that the source describes. Empty for a label map whose values have no names.
        series_uid: The DICOM series that the source references, or empty.
        is_model_output: Whether it is a DICOM object of segbridge that nobody has edited or approved.
    """

    name: str
    files: tuple[Path, ...]
    segments: tuple[Segment, ...] = ()
    series_uid: str = ""
    is_model_output: bool = False

    @property
    def display_name(self) -> str:
        """How an error message names the source."""
        return self.files[0].name

    @property
    def stores_label_values(self) -> bool:
        """Whether the segment numbers are the voxel values of one label map."""
        return False

    @property
    def has_scan_geometry(self) -> bool:
        """Whether the source is stored on the whole grid of its scan, so that `rasterize` needs no geometry."""
        return False

    @property
    def uses_acquired_slices(self) -> bool:
        """Whether the masks of a resampled DICOM series lie on its acquired slices, and not on its regular grid."""
        return False

    @property
    def is_contour_based(self) -> bool:
        """Whether the source stores contours, and not voxels."""
        return False

    @abstractmethod
    def read_masks(self, geometry: Geometry, numbers: Collection[int]) -> Iterator[SegmentMask]:
        """Yield the masks of the segments with these `numbers`, in voxel indices of the scan's `geometry`."""

    @abstractmethod
    def read_geometries(self) -> list[Geometry]:
        """Return grids that together contain every segment, for use without the scan. Contours have none."""

    def rasterize(
        self, geometry: Geometry | None, map_value: Callable[[int], int], titles: tuple[str, str]
    ) -> RasterizedLabels:
        """Return one label map on `geometry`.

        Args:
            geometry: The scan's grid. None requires `has_scan_geometry`.
            map_value: The label value for a segment number or stored value. 0 omits it.
            titles: How an error message names the labels and the grid.
        """
        if geometry is None:
            raise ValueError(f"geometry is None, but {self.display_name} does not store the grid of its scan")
        slice_stack = geometry.slice_stack if self.uses_acquired_slices else None
        masks = self.read_masks(geometry, {segment.number for segment in self.segments if map_value(segment.number)})
        voxels, overlaps = composite_masks(masks, (slice_stack or geometry).shape, map_value)
        if slice_stack:
            voxels = slice_stack.resample_labels_to_grid(voxels)
        return RasterizedLabels(voxels, geometry, overlaps)
