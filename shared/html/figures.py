"""Helpers for matplotlib figures that are saved as PNG files."""

from pathlib import Path

from matplotlib.figure import Figure

from shared.errors import InputError
from shared.html.display import get_structure_color
from shared.storage.atomic import open_atomic_file

_BACKGROUND_COLOR = "#999999"


def get_class_color(class_index: int) -> str:
    """Return the #RRGGBB color of a class. Class 0, the background, is gray."""
    return get_structure_color(class_index - 1) if class_index else _BACKGROUND_COLOR


def escape_mathtext(text: str) -> str:
    """Escape a user's text so that matplotlib does not parse it as mathematics."""
    return text.replace("$", r"\$")


def save_figure(figure: Figure, output_path: Path) -> Path:
    """Write `figure` atomically, and return `output_path`.

    Raises:
        InputError: `output_path` does not end in .png.
    """
    if output_path.suffix.lower() != ".png":
        raise InputError(f"The output path must end in .png, got {output_path}.")
    with open_atomic_file(output_path) as stream:
        figure.savefig(stream, format="png", dpi=130)
    return output_path
