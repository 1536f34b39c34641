"""The output formats. To add one, implement `SegmentationWriter` in a new module and list it here."""

from shared.errors import lookup_choice
from shared.io.writers.base import SegmentationWriter
from shared.io.writers.dicom import DicomSegWriter, RtStructWriter
from shared.io.writers.label_map import LabelMapWriter

WRITERS: dict[str, SegmentationWriter] = {
    "nifti": LabelMapWriter(),
    "dicom-seg": DicomSegWriter(),
    "rtstruct": RtStructWriter(),
}
"""The writer for each value of `--format`."""


def get_writer(output_format: str) -> SegmentationWriter:
    """Return the writer that is registered as `output_format`.

    Raises:
        InputError: No writer has that name.
    """
    return lookup_choice("format", output_format, WRITERS)


def list_output_suffixes() -> tuple[str, ...]:
    """Return every suffix that a segmentation file can have."""
    return tuple(suffix for writer in WRITERS.values() for suffix in writer.suffixes)
