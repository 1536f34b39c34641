"""A PNG overview of a cohort: each case in three planes, with its labels outlined."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin

from shared.errors import InputError
from shared.html.display import get_structure_color
from shared.html.slice_views import render_three_planes
from shared.io.scan import LabelMap, Scan
from shared.storage.atomic import write_atomically

MAX_CASES = 120

# Sizes are in pixels. A tile is one case: a caption above three square views.
_VIEW_SIZE = 160
_LINE_HEIGHT = 18
_MARGIN = 4
_COLUMN_COUNT = 3
_SIGNATURE = ("Software", "segbridge contact sheet")  # A PNG text chunk that marks a file as safe to replace.


class ContactSheet:
    """A grid of every case, or of evenly spaced cases if there are more than MAX_CASES.

    Raises:
        InputError: `path` exists and is not a contact sheet.
    """

    def __init__(self, path: Path, case_names: list[str]) -> None:
        if path.exists() and not _has_signature(path):
            raise InputError(f"{path} exists and is not a contact sheet. Choose another name with --sheet.")
        self._path = path
        self._case_count = len(case_names)
        stride = max(1, math.ceil(len(case_names) / MAX_CASES))
        self._selected_names = set(case_names[::stride])
        self._tiles: list[Image.Image] = []
        self._colors: dict[int, str] = {}

    def add_case(self, name: str, scan: Scan, labels: LabelMap | None) -> None:
        """Render the first channel of a selected case, in the slice with the largest labeled area along each axis."""
        if name not in self._selected_names:
            return
        label_map = labels.voxels if labels else np.broadcast_to(np.uint8(0), scan.voxels[0].shape)
        tile = Image.new("RGB", (3 * _VIEW_SIZE, _VIEW_SIZE + _LINE_HEIGHT))
        tile.paste(render_three_planes(scan, label_map, self._assign_color, _VIEW_SIZE), (0, _LINE_HEIGHT))
        draw = ImageDraw.Draw(tile)
        draw.text((2, 3), name.encode("latin-1", "replace").decode("latin-1"), "white")
        self._tiles.append(tile)

    def write(self, label_names: dict[int, str]) -> None:
        """Save the sheet with mode 0600, with a legend that names each outlined label value."""
        legend = [(f"{len(self._tiles)} of {self._case_count} cases", "white")]
        legend += [(label_names[value], color) for value, color in sorted(self._colors.items())]
        cell_width = 3 * _VIEW_SIZE + 2 * _MARGIN
        cell_height = _VIEW_SIZE + _LINE_HEIGHT + _MARGIN
        sheet_width = _COLUMN_COUNT * cell_width
        legend_column_count = sheet_width // _VIEW_SIZE
        legend_height = _LINE_HEIGHT * math.ceil(len(legend) / legend_column_count) + _MARGIN
        sheet_height = legend_height + cell_height * math.ceil(len(self._tiles) / _COLUMN_COUNT)
        sheet = Image.new("RGB", (sheet_width, sheet_height), "#303030")
        for index, (text, color) in enumerate(legend):
            row, column = divmod(index, legend_column_count)
            ImageDraw.Draw(sheet).text((_MARGIN + column * _VIEW_SIZE, _MARGIN + row * _LINE_HEIGHT), text, color)
        for index, tile in enumerate(self._tiles):
            row, column = divmod(index, _COLUMN_COUNT)
            sheet.paste(tile, (_MARGIN + column * cell_width, legend_height + row * cell_height))
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text(*_SIGNATURE)
        stream = io.BytesIO()
        sheet.save(stream, "PNG", pnginfo=metadata, compress_level=1)
        write_atomically(self._path, stream.getvalue(), private=True)

    def _assign_color(self, label_value: int) -> str:
        return self._colors.setdefault(label_value, get_structure_color(len(self._colors)))


def _has_signature(path: Path) -> bool:
    with path.open("rb") as stream:
        return "\0".join(_SIGNATURE).encode() in stream.read(256)
