"""Inference for one case: its label map, its quality scores and its slice views."""

from functools import partial

import numpy as np

from protocol.site.directory import Site
from shared.datasets.case import Case
from shared.datasets.reading import read_scan
from shared.inference.perturbation import PerturbedPredictor
from shared.inference.predictor import Predictor
from shared.io.scan import LabelMap
from shared.models.loading import load_model
from shared.models.provenance import MIN_PLAUSIBLE_SCORE
from shared.models.store import StoredModel
from shared.postprocessing.connected_components import keep_largest_components
from shared.preprocessing.resampling import preprocess_image
from shared.runtime.device import DeviceContext
from target_site.prediction.baseline_model import find_baseline_model
from target_site.prediction.result_segmenter import ResultSegmenter, create_comparison_predictor
from target_site.quality.case_quality import estimate_case_quality
from target_site.quality.indicators import compute_quality_indicators
from target_site.quality.schema import CaseQuality
from target_site.report.views import CaseViews, render_views


class InferencePipeline:
    """Segments cases with a stored model. If the model is adapted, its unadapted parent runs too, for comparison."""

    def __init__(self, site: Site, stored_model: StoredModel, device_context: DeviceContext, overlap: float) -> None:
        self.model = load_model(stored_model)
        self._segmenter = ResultSegmenter(self.model, device_context, overlap)
        create_predictor = partial(
            create_comparison_predictor, model=self.model, device_context=device_context, overlap=overlap
        )
        self._comparison_predictors = list(map(create_predictor, self.model.auxiliary_networks)) or [
            PerturbedPredictor(create_predictor(self.model.network))
        ]
        baseline_model = find_baseline_model(site, stored_model)
        self._baseline_predictor = create_predictor(load_model(baseline_model).network) if baseline_model else None
        # Self-training makes a network stable even where it is wrong. Without auxiliary networks, the only other
        # prediction is that of the unadapted model, which is always the first candidate.
        self._compares_with_baseline = not self.model.auxiliary_networks and any(
            candidate.score >= MIN_PLAUSIBLE_SCORE for candidate in stored_model.provenance.candidates[:1]
        )

    def segment_case(self, case: Case) -> tuple[LabelMap, CaseQuality, CaseViews]:
        """Segment `case`. The label map is on the scan's native grid, and has the source's label values."""
        plan = self.model.plan
        cohort = self.model.cohort
        scan = read_scan(case)
        geometry = scan.geometry
        image, grid = preprocess_image(scan, plan)
        del scan  # Free the largest array.
        label_map, volumes, recording = self._segmenter.segment_image(image, grid, geometry)

        def predict_label_map(predictor: Predictor) -> np.ndarray:
            return keep_largest_components(predictor.predict_label_map(image, grid.spacing[0]), cohort, grid.spacing)

        working_label_map = keep_largest_components(recording.get_label_map(), cohort, grid.spacing)
        other_label_maps = list(map(predict_label_map, self._comparison_predictors))
        baseline_label_map = predict_label_map(self._baseline_predictor) if self._baseline_predictor else None
        if baseline_label_map is not None and self._compares_with_baseline:
            other_label_maps.append(baseline_label_map)
        indicators = compute_quality_indicators(working_label_map, other_label_maps, image, grid.spacing, cohort)
        quality = estimate_case_quality(indicators, recording.get_mean_probabilities(), volumes, self.model)
        working_geometry = grid.compute_geometry(geometry)
        views = render_views(image[0], working_label_map, baseline_label_map, working_geometry, geometry)
        return label_map, quality, views
