"""The label tables of ITK-SNAP and 3D Slicer that `predict` writes beside its segmentations."""

import re
from pathlib import Path

from shared.io.labels.segments import parse_numbered_name

# ITK-SNAP's table comes first, because its names keep their spaces.
_ROW_PATTERNS = {
    "labels-itksnap.txt": re.compile(r'^[ \t]*(\d{1,5})[ \t][^"\n]*"(.+)"', re.MULTILINE),
    "labels.ctbl": re.compile(r"^[ \t]*(\d{1,5})[ \t]+(\S+)", re.MULTILINE),
}


def read_label_table(directory: Path) -> dict[int, str]:
    """Return the name of each label value in the directory's table. Empty if there is none, or only default names."""
    for file_name, pattern in _ROW_PATTERNS.items():
        if (path := directory / file_name).is_file():
            rows = pattern.findall(path.read_text(encoding="utf-8-sig", errors="backslashreplace"))
            names = {int(value): name for value, name in rows if int(value)}
            return names if any(parse_numbered_name(name) != value for value, name in names.items()) else {}
    return {}
