"""Inference with a 2D network on a subset of the slices."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from shared.inference.predictor import Predictor
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.preprocessing.interpolation import interpolate_axis


@dataclass(frozen=True)
class SliceSampling:
    """The largest distances between predicted slices."""

    probe_gap_mm: float = 0.0
    """The distance between the probes, which are always predicted. No slice between two empty probes is."""
    foreground_gap_mm: float = 0.0
    """The distance between predicted slices next to a probe that is not empty."""


EVERY_SLICE = SliceSampling()


class SliceSamplingPredictor(Predictor):
    """Predicts the slices that `sampling` selects, and interpolates the probabilities of the others.

    A connected component that reaches a probe is covered whole. One that lies between two empty probes is missed.
    """

    def __init__(self, predictor: SlidingWindowPredictor, sampling: SliceSampling) -> None:
        self.plan = predictor.plan
        self.device_context = predictor.device_context
        self._predictor = predictor
        self._sampling = sampling

    def iterate_probability_slabs(self, image: np.ndarray, slice_spacing: float) -> Iterator[Tensor]:
        """Yield one slab for the first slice, and one for the slices up to each further probe."""
        stride = max(1, int(self._sampling.foreground_gap_mm / slice_spacing))
        probe_stride = max(1, int(self._sampling.probe_gap_mm / slice_spacing / stride)) * stride
        if probe_stride == 1 or self.plan.dimension_count == 3:
            yield from self._predictor.iterate_probability_slabs(image, slice_spacing)
            return
        volume = self.device_context.copy_to_device_async(image)
        probe_indices = [*range(0, image.shape[1] - 1, probe_stride), image.shape[1] - 1]
        remaining_intervals = pairwise(probe_indices)
        probes: list[Tensor] = []
        for probe_slab in self._predictor.iterate_probability_slabs(volume, slice_spacing, probe_indices):
            if not probes:
                yield probe_slab[:, :1]
            probes = [*probes[-1:], *probe_slab.split(1, dim=1)]
            intervals = list(islice(remaining_intervals, len(probes) - 1))
            is_empty = torch.stack([(probe[0] >= probe.amax(0)).all() for probe in probes]).tolist()
            indices_by_interval = [
                range(0) if all(is_empty[index : index + 2]) else range(start + stride, stop, stride)
                for index, (start, stop) in enumerate(intervals)
            ]
            # The slices of all these intervals share batches.
            slices = self._iterate_slices(volume, slice_spacing, [*chain(*indices_by_interval)])
            for (start, stop), (first, last), indices in zip(
                intervals, pairwise(probes), indices_by_interval, strict=True
            ):
                known_slices = torch.cat([first, *islice(slices, len(indices)), last], dim=1)
                positions = np.interp(range(start + 1, stop + 1), [start, *indices, stop], range(len(indices) + 2))
                yield interpolate_axis(known_slices, positions, 1)

    def _iterate_slices(self, volume: Tensor, slice_spacing: float, slice_indices: list[int]) -> Iterator[Tensor]:
        for slab in self._predictor.iterate_probability_slabs(volume, slice_spacing, slice_indices):
            yield from slab.split(1, dim=1)
