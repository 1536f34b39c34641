"""Detect the padding value outside a scan's field of view."""

import numpy as np

WINDOW_PERCENTILES = (0.5, 99.5)
MIN_PADDING_GAP_FRACTION = 0.2  # Padding lies at least this fraction of the range below all other values.
_SAMPLE_VOXEL_COUNT = 2_000_000


def find_padding_value(volume: np.ndarray) -> float | None:
    """Return the minimum of `volume` if it is far below every other value, as CT padding is; otherwise None."""
    sample = sample_finite_voxels(volume)
    tissue = remove_minimum(sample)
    if not tissue.size:
        return None
    tissue_range = np.percentile(tissue, WINDOW_PERCENTILES[1]) - tissue.min()
    gap = tissue.min() - sample.min()
    return float(sample.min()) if gap > MIN_PADDING_GAP_FRACTION * tissue_range > 0 else None


def sample_finite_voxels(volume: np.ndarray) -> np.ndarray:
    """Return the finite values of a strided sample of about two million voxels, as a 1D array."""
    stride = max(1, round((volume.size / _SAMPLE_VOXEL_COUNT) ** (1 / 3)))
    sample = volume[::stride, ::stride, ::stride]
    return sample[np.isfinite(sample)]


def remove_minimum(values: np.ndarray) -> np.ndarray:
    """Return `values` without any occurrence of their minimum, as a 1D array."""
    return values[values > values.min(initial=np.inf)]
