"""The default output format: a label map file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shared.config.structure import Structure
from shared.io.file_names import match_suffix
from shared.io.result_summary import ResultSummary
from shared.io.scan import LabelMap
from shared.io.writers.base import SegmentationWriter

if TYPE_CHECKING:
    from shared.io.volume import Volume

_TIFF_SUFFIXES = (".tif", ".tiff")


class LabelMapWriter(SegmentationWriter):
    """Writes NIfTI for a volume, TIFF for a TIFF, and PNG for any other 2D image."""

    suffixes = (".nii.gz", ".png", *_TIFF_SUFFIXES)

    def select_suffix(self, image: "Volume") -> str:
        """Accept any image."""
        if not image.is_raster_image:
            return ".nii.gz"
        return match_suffix(image.files[0], _TIFF_SUFFIXES) or ".png"

    def encode_labels(
        self, labels: LabelMap, image: "Volume", structures: Sequence[Structure], summary: ResultSummary
    ) -> bytes:
        """Store the label values only. These formats have no field for structure names."""
        from shared.io.formats import nifti, raster  # Slow to import.
        from shared.io.labels.model_outputs import describe_label_map

        description = describe_label_map(summary.model_description, labels.voxels)
        if image.is_raster_image:
            return raster.encode_image(labels.voxels, self.select_suffix(image), description)
        return nifti.encode_volume(labels.voxels, labels.geometry, description)
