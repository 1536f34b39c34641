"""The file formats that hold only labels. To add one, implement `LabelSource` in a new module and list it here.

A label map in a volume format needs no entry. DICOM label objects are listed in `shared.io.dicom.label_objects`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shared.io.file_names import match_suffix
from shared.io.labels.slicer import parse_slicer_segmentation
from shared.io.labels.source import LabelSource
from shared.io.validation import translate_read_errors


@dataclass(frozen=True)
class LabelReader:
    """How the files of one label format are identified.

    Attributes:
        suffixes: The lowercase suffixes of the files to parse.
        parse_file: Returns the label source that a file's header describes, or None if the file is in another format.
    """

    suffixes: tuple[str, ...]
    parse_file: Callable[[Path], LabelSource | None]


LABEL_READERS: dict[str, LabelReader] = {
    "slicer": LabelReader((".nrrd", ".nhdr"), parse_slicer_segmentation),
}


def parse_label_file(path: Path) -> LabelSource | None:
    """Return the label source at `path`, or None if no registered label format accepts the file.

    Raises:
        InputError: The file has a registered suffix, but cannot be read.
    """
    for reader in LABEL_READERS.values():
        if match_suffix(path, reader.suffixes):
            with translate_read_errors(path.name):
                if source := reader.parse_file(path):
                    return source
    return None
