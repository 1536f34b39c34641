"""Locating DICOM patient coordinates in the slices of a scan."""

import numpy as np

from shared.io.scan import LPS_TO_RAS, Geometry


def locate_patient_points(points: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Convert (point_count, 3) LPS+ mm to continuous voxel indices, in the acquired slices of a resampled series."""
    ras_points = points @ LPS_TO_RAS[:3, :3]
    if geometry.slice_stack:
        return geometry.slice_stack.locate_points(ras_points)
    return np.linalg.solve(geometry.affine[:3, :3], (ras_points - geometry.affine[:3, 3]).T).T
