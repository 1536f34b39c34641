"""Inference with an auxiliary network, on the primary network's grid."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from shared.config.plan import Plan
from shared.inference.body_crop import BodyCropPredictor
from shared.inference.predictor import Predictor
from shared.inference.slice_sampling import EVERY_SLICE, SliceSampling, SliceSamplingPredictor
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.networks.segmenter import Segmenter
from shared.preprocessing.auxiliary_grid import AuxiliaryGrid
from shared.runtime.device import DeviceContext

_OVERLAP = 0.25


class AuxiliaryPredictor(Predictor):
    """Resamples an image of `primary_plan` to the network's own grid, and the probabilities back.

    It holds the probabilities of a whole scan on the auxiliary grid, which is coarse, in float16.
    With `sampling`, it saves work as `create_predictor` describes. Without, it predicts every voxel.
    """

    def __init__(
        self,
        network: Segmenter,
        primary_plan: Plan,
        device_context: DeviceContext,
        sampling: SliceSampling | None = None,
    ) -> None:
        self.plan = primary_plan
        self.device_context = device_context
        predictor = SlidingWindowPredictor(network, device_context, overlap=_OVERLAP, quantize=sampling is not None)
        self._predictor = predictor if sampling is None else create_cropped_predictor(predictor, sampling)

    def iterate_probability_slabs(self, image: np.ndarray, slice_spacing: float) -> Iterator[Tensor]:
        """Yield slabs of (classes, slices, rows, columns) probabilities on the grid of `image`."""
        grid, probabilities = self._predict_on_auxiliary_grid(image, slice_spacing)
        yield from grid.iterate_primary_slabs(probabilities)

    def predict_label_map(self, image: np.ndarray, slice_spacing: float) -> np.ndarray:
        """Return the most probable class of each voxel of `image`."""
        grid, probabilities = self._predict_on_auxiliary_grid(image, slice_spacing)
        return grid.compute_primary_label_map(probabilities)

    def _predict_on_auxiliary_grid(self, image: np.ndarray, slice_spacing: float) -> tuple[AuxiliaryGrid, Tensor]:
        grid = AuxiliaryGrid.from_plans(self._predictor.plan, self.plan, image.shape[1:], slice_spacing)
        slabs = self._predictor.iterate_probability_slabs(grid.resample_image(image), grid.spacing[0])
        return grid, torch.cat([slab.half() for slab in slabs], dim=1)


def create_cropped_predictor(predictor: SlidingWindowPredictor, sampling: SliceSampling) -> Predictor:
    """Return a predictor that runs `predictor` only within the body, and on the slices that `sampling` selects."""
    return BodyCropPredictor(SliceSamplingPredictor(predictor, sampling))


def create_predictor(
    network: Segmenter,
    primary_plan: Plan,
    device_context: DeviceContext,
    *,
    overlap: float = 0.5,
    sampling: SliceSampling = EVERY_SLICE,
) -> Predictor:
    """Return the fast predictor for images of `primary_plan`: quantized, and cropped to the body.

    If `network` has another grid, it resamples the images, and `overlap` does not apply.
    """
    if network.plan.preprocessing != primary_plan.preprocessing:
        return AuxiliaryPredictor(network, primary_plan, device_context, sampling)
    predictor = SlidingWindowPredictor(network, device_context, overlap=overlap, quantize=True)
    return create_cropped_predictor(predictor, sampling)
