"""Predictions for the target's scans, shared by scoring, case selection and pseudo-labeling."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from shared.config.plan import Plan
from shared.inference.auxiliary import create_predictor
from shared.inference.ensemble import EnsemblePredictor
from shared.inference.perturbation import PerturbedPredictor
from shared.inference.recording import RecordingPredictor
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.storage.atomic import open_atomic_file
from shared.storage.digests import compute_cache_key
from shared.training.checkpoint import serialize_tensors
from shared.training.loop import RunContext

_DIRECTORY_KEY = "reading"


class PredictionCache:
    """The label maps of an ensemble of one or more networks, before post-processing.

    They are cached on disk by the digest of the weights, so a run never segments a scan twice with one network.
    """

    def __init__(self, networks: Sequence[Segmenter], primary_plan: Plan, run: RunContext) -> None:
        self._run = run
        self._predictors = [create_predictor(network, primary_plan, run.device_context) for network in networks]
        self._digests = [hashlib.sha256(serialize_tensors(network.state_dict())).hexdigest() for network in networks]

    def get_raw_prediction(self, case: PreprocessedCase) -> np.ndarray:
        """Return the ensemble's label map. The same pass caches each member's own label map."""

        def predict_label_map() -> np.ndarray:
            if len(self._predictors) == 1:
                return self._predictors[0].predict_label_map(case.load_image(), case.spacing[0])
            members = [RecordingPredictor(predictor) for predictor in self._predictors]
            label_map = EnsemblePredictor(members).predict_label_map(case.load_image(), case.spacing[0])
            for member, digest in zip(members, self._digests, strict=True):
                _load_or_compute(self._get_path(case, digest), member.get_label_map)
            return label_map

        return _load_or_compute(self._get_path(case, *self._digests), predict_label_map)

    def get_perturbed_prediction(self, case: PreprocessedCase) -> np.ndarray:
        """Return the ensemble's label map for a perturbed copy of `case`."""
        predictor = PerturbedPredictor(EnsemblePredictor(self._predictors))
        path = self._get_path(case, "perturbed", *self._digests)
        return _load_or_compute(path, lambda: predictor.predict_label_map(case.load_image(), case.spacing[0]))

    def _get_path(self, case: PreprocessedCase, *keys: str) -> Path:
        return self._run.get_path(f"{_DIRECTORY_KEY} {compute_cache_key(*keys)}") / f"{case.image_file.stem}.npz"


def _load_or_compute(path: Path, compute_label_map: Callable[[], np.ndarray]) -> np.ndarray:
    if path.exists():
        with np.load(path) as archive:
            return archive["classes"]
    label_map = compute_label_map()
    with open_atomic_file(path, private=True) as stream:
        np.savez_compressed(stream, allow_pickle=False, classes=label_map)
    return label_map
