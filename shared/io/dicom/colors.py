"""Display colors in DICOM's encoding of CIELab (PS3.3 C.10.7.1.1)."""

import numpy as np

_SRGB_TO_XYZ = np.array([(0.4124, 0.3576, 0.1805), (0.2126, 0.7152, 0.0722), (0.0193, 0.1192, 0.9505)])


def convert_to_cielab(color: str) -> list[int]:
    """Convert #RRGGBB to three 16-bit values. The white point is sRGB's D65, which DCMTK and so 3D Slicer assume."""
    srgb = np.array(list(bytes.fromhex(color[1:]))) / 255
    linear = np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
    xyz = _SRGB_TO_XYZ @ linear / _SRGB_TO_XYZ.sum(axis=1)
    x, y, z = np.where(xyz > (6 / 29) ** 3, np.cbrt(xyz), xyz / (3 * (6 / 29) ** 2) + 4 / 29)
    normalized = np.array([(116 * y - 16) / 100, (500 * (x - y) + 128) / 255, (200 * (y - z) + 128) / 255])
    return (normalized * 0xFFFF).round().astype(int).tolist()
