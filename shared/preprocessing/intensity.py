"""Per-scan intensity normalization. A window fixed at the source site would not transfer to another modality."""

from collections.abc import Callable
from functools import partial

import numpy as np

from shared.config.preprocessing import Intensity
from shared.errors import InputError
from shared.io.padding import (
    WINDOW_PERCENTILES,
    find_padding_value,
    remove_minimum,
    sample_finite_voxels,
)

Normalizer = Callable[[np.ndarray], np.ndarray]

_CT_WINDOW = (-160.0, 240.0)
_MAX_MR_INTENSITY = 1200.0


def create_normalizer(volume: np.ndarray, method: Intensity) -> Normalizer:
    """Return a function that maps any part of `volume` to [0, 1], using statistics of the whole volume."""
    if method == "percentiles":
        return partial(normalize_intensities, window=compute_intensity_window(volume))
    sample = sample_finite_voxels(volume)
    if method == "window":
        return partial(normalize_intensities, window=_select_modality_window(sample))
    return _create_z_score_normalizer(sample)


def compute_intensity_window(volume: np.ndarray) -> tuple[float, float]:
    """Return the intensities that map to 0 and 1.

    The percentiles exclude the padding value and then the minimum, which is clipped air or a masked background,
    because their voxel counts vary between scans.
    """
    sample = sample_finite_voxels(volume)
    tissue_sample = remove_minimum(sample)
    if not tissue_sample.size:
        raise InputError("the image is blank: nearly every voxel has one value. Export it again.")
    if find_padding_value(volume) is not None:
        tissue_sample = remove_minimum(tissue_sample)
    lower_bound, upper_bound = np.percentile(tissue_sample, WINDOW_PERCENTILES)
    return (
        (float(lower_bound), float(upper_bound))
        if lower_bound < upper_bound
        else (float(sample.min()), float(upper_bound))
    )


def normalize_intensities(voxels: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Return a C-contiguous float32 copy with `window` mapped to [0, 1] and clipped. NaN becomes 0."""
    lower_bound, upper_bound = window
    scaled = np.subtract(voxels, lower_bound, dtype=np.float32, order="C")
    scaled /= upper_bound - lower_bound
    return np.fmin(np.fmax(scaled, 0, out=scaled), 1, out=scaled)


def _select_modality_window(sample: np.ndarray) -> tuple[float, float]:
    """Return DDFP's fixed window for CT or MR. Only CT has intensities far below zero."""
    min_intensity = float(sample.min())
    if min_intensity < -100:
        return _CT_WINDOW
    max_intensity = min(float(sample.max()), _MAX_MR_INTENSITY)
    return min_intensity, max(max_intensity, min_intensity + 1)


def _create_z_score_normalizer(sample: np.ndarray) -> Normalizer:
    """Return 3D-SFUDA's normalization: clip the top 2%, and encode the z-score as 0.5 + z / 8."""
    max_intensity = np.percentile(sample, 98)
    clipped_sample = np.minimum(sample, max_intensity, dtype=float)
    mean = float(clipped_sample.mean())
    standard_deviation = float(clipped_sample.std()) or 1.0
    window = (mean - 4 * standard_deviation, mean + 4 * standard_deviation)
    background_intensity = float(sample.min())

    def normalize_voxels(voxels: np.ndarray) -> np.ndarray:
        # NaN is replaced first, because the background does not map to 0 under this method.
        voxels = np.where(np.isnan(voxels), background_intensity, voxels)
        return normalize_intensities(np.minimum(voxels, max_intensity), window)

    return normalize_voxels
