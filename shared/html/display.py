"""Display conventions for scans and structures."""

import colorsys

DISPLAY_DIRECTIONS = ((0, 0, -1), (0, -1, 0), (-1, 0, 0))
"""The RAS+ directions of the display axes in radiological convention: inferior, posterior and left."""
PLANE_NAMES = ("Axial", "Coronal", "Sagittal")
EDGE_LABELS = ("RLAP", "RLSI", "APSI")
"""For each plane, the anatomical direction at its left, right, top and bottom edge."""

# The Okabe-Ito palette, which color-blind readers can distinguish.
_COLORS = ("#E69F00", "#56B4E9", "#009E73", "#CC79A7", "#F0E442", "#D55E00", "#0072B2")
BASE_COLOR_COUNT = len(_COLORS)
_HUE_STEP = 0.381966  # The golden angle as a fraction of a turn, which keeps consecutive hues far apart.
_LIGHTNESSES = (0.82, 0.6, 0.42)


def get_structure_color(structure_index: int) -> str:
    """Return the #RRGGBB color of the structure with this zero-based index. No two of the first 255 are equal."""
    if structure_index < BASE_COLOR_COUNT:
        return _COLORS[structure_index]
    offset = structure_index - BASE_COLOR_COUNT
    channels = colorsys.hls_to_rgb((0.72 + offset * _HUE_STEP) % 1, _LIGHTNESSES[offset % len(_LIGHTNESSES)], 0.9)
    return "#" + bytes(round(255 * channel) for channel in channels).hex().upper()
