"""The steps from a preprocessed image to the label map that `predict` writes, and the work that they may skip."""

import numpy as np

from shared.inference.auxiliary import create_cropped_predictor, create_predictor
from shared.inference.predictor import Predictor
from shared.inference.recording import RecordingPredictor
from shared.inference.slice_sampling import EVERY_SLICE, SliceSampling
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.io.scan import Geometry, LabelMap
from shared.models.model import Model
from shared.networks.segmenter import Segmenter
from shared.postprocessing.connected_components import compute_min_organ_diameter, keep_largest_components
from shared.postprocessing.findings import may_have_findings
from shared.preprocessing.resampling import ResamplingGrid, resample_to_native_grid
from shared.runtime.device import DeviceContext
from target_site.quality.volumes import StructureVolumes

# Both are fractions of the diameter of the smallest plausible organ.
_PROBE_GAP_FRACTION = 2 / 3
_COMPARISON_GAP_FRACTION = 1 / 4


def create_comparison_predictor(
    network: Segmenter, model: Model, device_context: DeviceContext, overlap: float
) -> Predictor:
    """Return the predictor of a network whose label maps are only compared with the results of `model`."""
    if may_have_findings(model.cohort) and network.plan.preprocessing == model.plan.preprocessing:
        return SlidingWindowPredictor(network, device_context, overlap=overlap)  # As for the result.
    diameter_mm = compute_min_organ_diameter(model.cohort)
    sampling = SliceSampling(_PROBE_GAP_FRACTION * diameter_mm, _COMPARISON_GAP_FRACTION * diameter_mm)
    return create_predictor(network, model.plan, device_context, overlap=overlap, sampling=sampling)


class ResultSegmenter:
    """Segments with a model's primary network.

    If a structure may be a finding, every voxel is predicted without quantization, so that no lesion is lost to speed.
    If all are single-component organs, slices between empty probes are skipped, unless an organ is then missing.
    """

    def __init__(self, model: Model, device_context: DeviceContext, overlap: float) -> None:
        self._model = model
        has_finding = may_have_findings(model.cohort)
        predictor = SlidingWindowPredictor(model.network, device_context, overlap=overlap, quantize=not has_finding)
        samplings = [EVERY_SLICE]
        if model.plan.dimension_count == 2 and (diameter_mm := compute_min_organ_diameter(model.cohort)):
            samplings.insert(0, SliceSampling(_PROBE_GAP_FRACTION * diameter_mm))
        self._predictors: list[Predictor] = [
            predictor if has_finding else create_cropped_predictor(predictor, sampling) for sampling in samplings
        ]

    def segment_image(
        self, image: np.ndarray, grid: ResamplingGrid, geometry: Geometry
    ) -> tuple[LabelMap, StructureVolumes, RecordingPredictor]:
        """Return the post-processed labels on the scan's `geometry`, their volumes, and the raw prediction."""
        plan = self._model.plan
        native_spacing = grid.orientation.transform_geometry(geometry).spacing.tolist()
        for predictor in self._predictors:
            recording = RecordingPredictor(predictor)
            raw_label_map = resample_to_native_grid(recording.iterate_probability_slabs(image, grid.spacing[0]), grid)
            label_map = keep_largest_components(raw_label_map, self._model.cohort, native_spacing)
            volumes = StructureVolumes.from_label_maps(raw_label_map, label_map, geometry, len(plan.structures))
            del raw_label_map
            if volumes.kept_ml.all():
                break
        if plan.label_values != tuple(range(plan.class_count)):
            label_map = np.array(plan.label_values, np.min_scalar_type(max(plan.label_values)))[label_map]
        return LabelMap(grid.orientation.apply_inverse(label_map), geometry), volumes, recording
