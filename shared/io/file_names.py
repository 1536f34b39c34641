"""Escaping file names, and matching their suffixes."""

import re
from collections.abc import Iterable
from pathlib import Path

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def escape_file_name(text: str) -> str:
    """Replace each byte of a file name that is not UTF-8 with %XX, so that `text` can be written to any document."""
    return _UNDECODED_BYTE.sub(lambda match: f"%{ord(match[0]) - 0xDC00:02X}", text)


def match_suffix(path: Path, suffixes: Iterable[str]) -> str | None:
    """Return the longest of the lowercase `suffixes` that `path` ends with in any case, or None."""
    return max(filter(path.name.lower().endswith, suffixes), key=len, default=None)
