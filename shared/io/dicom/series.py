"""A DICOM series on disk. pydicom is imported only when one is read, because the import is slow."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shared.io.scan import Geometry
from shared.io.validation import translate_read_errors


@dataclass(frozen=True)
class DicomSeries:
    """The files and frames of one volume or radiograph.

    Attributes:
        name: The case name.
        paths: The files, as strings. They need less memory than Path objects, and a cohort can have a million slices.
        uid: The SeriesInstanceUID.
        patient: A digest of PatientID or PatientName. Empty if the files have neither.
        modality: The Modality attribute, such as CT or MR. Empty if the files have none.
        frame_indices: For each file, the frames that belong to this volume. None means all frames of all files.
        is_radiograph: Whether it is one projection image, which is read like a PNG: in 2D, with a nominal scale.
        decoding_revision: 1 if MONOCHROME1, a modality LUT or a padding value applies; otherwise 0.
    """

    name: str
    paths: tuple[str, ...]
    uid: str
    patient_key: str
    modality: str = ""
    frame_indices: tuple[tuple[int, ...], ...] | None = None
    is_radiograph: bool = False
    decoding_revision: int = 0

    @property
    def display_name(self) -> str:
        """How an error message names the series."""
        return f"the DICOM series {self.name}"

    @property
    def files(self) -> tuple[Path, ...]:
        """`paths` as Path objects."""
        return tuple(map(Path, self.paths))

    @property
    def is_raster_image(self) -> bool:
        """Whether the series is a 2D image without physical spacing."""
        return self.is_radiograph

    def read_decoding_revision(self) -> int:
        """Return the decoder's part of the cache key. See `VolumeReader.read_decoding_revision`."""
        return self.decoding_revision

    def read(self, *, as_labels: bool = False) -> tuple[np.ndarray, Geometry]:
        """Return float32 modality values, (1, i, j, k), and their regular grid. See `read_series`."""
        from shared.io.dicom.pixels import read_series

        with translate_read_errors(self.display_name):
            return read_series(self, as_labels=as_labels)

    def find_export_error(self) -> str | None:
        """Return why no SEG or RTSTRUCT can be written for this series, or None if both can. Reads only headers."""
        from shared.io.dicom.source_series import find_export_error

        return find_export_error(self)


def is_dicom_file(path: Path) -> bool:
    """Return whether `path` starts as a DICOM file does.

    A file that cannot be opened is classified by its suffix, so that reading it reports the cause.
    """
    try:
        with path.open("rb") as stream:
            prefix = stream.read(132)
    except OSError:
        return re.fullmatch(r"(\.(dcm|dicom|ima|\d+))?", path.suffix, re.IGNORECASE) is not None
    # Without a preamble, a file starts with a low-numbered element of group 0002 or 0008.
    return prefix[128:] == b"DICM" or (prefix[:2] in (b"\x02\x00", b"\x08\x00") and prefix[3:4] == b"\x00")
