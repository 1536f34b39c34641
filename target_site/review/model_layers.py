"""The layers that need a network. `predict` does not store them at full resolution, so they are made on request."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal
from zipfile import BadZipFile

import numpy as np

from protocol.site.directory import Site
from shared.config.options import PredictionOptions
from shared.io.scan import Scan
from shared.models.store import StoredModel
from shared.storage.atomic import open_atomic_file
from shared.storage.digests import compute_cache_key
from target_site.prediction.baseline_model import compute_weights_digest

ModelLayer = Literal["baseline", "uncertainty"]

_CACHE_VERSION = 2  # Increment it when the same scan and weights would give another layer.


def load_or_compute_layer(
    site: Site, model: StoredModel, layer: ModelLayer, scan: Scan, scan_digest: str, check_listed: Callable[[], object]
) -> np.ndarray:
    """Return `model`'s label values or uncertainty on the native grid of `scan`, from the site's cache if possible.

    `adapt`, `purge` and the retention period empty that cache. `check_listed` must raise if the scan has been purged,
    so that a computation that overlaps a purge leaves nothing on disk.
    """
    key = compute_cache_key(_CACHE_VERSION, layer, compute_weights_digest(model), scan_digest, scan.geometry.shape)
    cache_path = site.root / "cache" / f"{key}.review.npz"
    with suppress(OSError, EOFError, ValueError, BadZipFile), np.load(cache_path) as archive:
        return archive["voxels"]
    voxels = _compute_layer(model, layer, scan)
    check_listed()
    with suppress(OSError):  # The layer can be shown without its cache file.
        cache_path.parent.mkdir(mode=0o700, exist_ok=True)
        with open_atomic_file(cache_path, private=True) as stream:
            np.savez_compressed(stream, voxels=voxels)
    return voxels


def _compute_layer(stored_model: StoredModel, layer: ModelLayer, scan: Scan) -> np.ndarray:
    """The baseline is what `predict` writes with this model. Uncertainty is 255 where no class is above 50%."""
    import torch  # Slow to import, and not needed until a reader asks for one of these layers.

    from shared.inference.sliding_window import SlidingWindowPredictor
    from shared.models.loading import load_model
    from shared.preprocessing.interpolation import iterate_interpolated_slabs
    from shared.preprocessing.resampling import preprocess_image
    from shared.runtime.device import DeviceContext, translate_out_of_memory_error
    from target_site.prediction.result_segmenter import ResultSegmenter

    options = PredictionOptions()
    model = load_model(stored_model)
    device_context = DeviceContext.detect(options.device)
    image, grid = preprocess_image(scan, model.plan)
    with translate_out_of_memory_error():
        if layer == "baseline":
            segmenter = ResultSegmenter(model, device_context, options.overlap)
            return segmenter.segment_image(image, grid, scan.geometry)[0].voxels
        predictor = SlidingWindowPredictor(model.network, device_context, overlap=options.overlap)
        slabs = predictor.iterate_probability_slabs(image, grid.spacing[0])
        uncertainty = (2 * (1 - torch.cat([slab.amax(0, keepdim=True).cpu() for slab in slabs], dim=1))).clamp(0, 1)
    native_slabs = iterate_interpolated_slabs([255 * uncertainty], grid.shape[0], grid.native_shape)
    return grid.orientation.apply_inverse(torch.cat([slab[0].round_().byte() for slab in native_slabs]).numpy())
