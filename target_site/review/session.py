"""The operations of the viewer, independent of HTTP. Every method is thread-safe."""

from collections import OrderedDict
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
from pydantic import BaseModel, ConfigDict

from protocol.site.directory import Site
from shared.config.plan import Plan
from shared.errors import SegbridgeError
from shared.io.scan import LabelMap
from target_site.corrections.schema import Coverage, Revision
from target_site.corrections.store import Annotation, CorrectionStore, Prediction, RevisionConflictError
from target_site.jobs.store import JobStore
from target_site.prediction.baseline_model import find_baseline_model
from target_site.review.catalog import Catalog, NotFoundError, ReviewEntry
from target_site.review.descriptions import describe_case, summarize_case
from target_site.review.history import ReviewState, get_review_state
from target_site.review.loading import LoadedCase, load_case
from target_site.review.model_layers import load_or_compute_layer
from target_site.review.runs import apply_runs, convert_to_class_indices, encode_runs

Layer = Literal["scan", "prediction", "baseline", "uncertainty"]

_DECISIONS = ("accepted", "rejected")
_MAX_LOADED_CASE_COUNT = 3
"""The open case, the previous one and the prefetched next one."""


class ConflictError(SegbridgeError):
    """A save that is based on contours that have since been replaced."""


class SaveRequest(BaseModel):
    """An edit or a decision.

    Attributes:
        base_revision: The revision that the viewer shows, and that `runs` changes.
        result_key: `ReviewEntry.result_key` of the result that the viewer shows.
        runs: The changed voxels; see `target_site.review.runs`.
    """

    model_config = ConfigDict(extra="forbid", strict=True)

    base_revision: int
    result_key: str
    status: Literal["accepted", "rejected", "edited"]
    reader: str
    runs: list[int]


class ReviewSession:
    """The cases of one server, with the latest few in memory."""

    def __init__(self, site: Site, jobs: JobStore, output_directory: Path | None) -> None:
        self._site = site
        self._jobs = jobs
        self._corrections = CorrectionStore(site.root)
        self._catalog = Catalog(site, jobs, self._corrections, output_directory)
        self._loaded_cases: OrderedDict[str, LoadedCase] = OrderedDict()
        self._cache_lock = Lock()
        self._loading_locks: WeakValueDictionary[str, Lock] = WeakValueDictionary()
        self._inference_lock = Lock()
        self._get_plan = cache(self._read_plan)

    def list_cases(self) -> list[dict[str, Any]]:
        """Return the summary of each case, worst first."""
        entries = self._catalog.list_entries()
        return [summarize_case(entry, self._get_state(entry, revision)) for entry, revision in entries]

    def list_problems(self) -> list[str]:
        """See `Catalog.list_problems`."""
        return self._catalog.list_problems()

    def prefetch_case(self, case_id: str) -> None:
        """Read a case into memory, so that `open_case` does not wait for its files. That method reports any error."""
        with suppress(SegbridgeError, OSError):
            self._load_case(self._catalog.get_entry(case_id))

    def prefetch_first_case(self) -> None:
        """Prefetch the case that the viewer opens first."""
        with suppress(SegbridgeError, OSError):
            summaries = self.list_cases()
            if case_ids := [summary["id"] for summary in summaries if summary["status"] not in _DECISIONS]:
                self.prefetch_case(case_ids[0])

    def open_case(self, case_id: str) -> dict[str, Any]:
        """Return all that the viewer needs besides slices, including the current mask and its revision."""
        entry = self._catalog.get_entry(case_id)
        loaded = self._load_case(entry)
        state = self._get_state(entry, self._corrections.get_latest_revision(entry.scan_digest))
        baseline_model = find_baseline_model(self._site, self._site.models.get_model(entry.model_number))
        return describe_case(loaded, self._load_mask(loaded, state), entry.quality) | {
            "summary": summarize_case(entry, state),
            "revision": state.revision_number,
            "result_key": entry.result_key,
            "has_prediction": "prediction" in loaded.layers,
            "baseline_model_number": baseline_model.number if baseline_model else None,
        }

    def prepare_layer(self, case_id: str, layer: Layer) -> list[int]:
        """Compute a layer if necessary. Return the voxel count of each foreground class, after a 0, if it has any."""
        entry = self._catalog.get_entry(case_id)
        loaded = self._load_case(entry)
        voxels = self._get_layer(entry, loaded, layer)
        if layer == "uncertainty":
            return []
        label_values = loaded.plan.label_values
        runs = encode_runs(voxels.ravel(order="K"), label_values)
        return np.bincount(runs[:, 2], runs[:, 1], len(label_values)).astype(int).tolist()

    def read_slice(self, case_id: str, layer: Layer, axis: int, slice_index: int, channel: int) -> bytes:
        """Return a slice across a display axis, in C order: float32 intensities, or uint8 classes or uncertainty."""
        entry = self._catalog.get_entry(case_id)
        loaded = self._load_case(entry)
        if not 0 <= channel < len(loaded.scan.voxels):
            raise NotFoundError(f"channel is {channel}, expected 0 to {len(loaded.scan.voxels) - 1}.")
        native_volume = loaded.scan.voxels[channel] if layer == "scan" else self._get_layer(entry, loaded, layer)
        volume = loaded.orientation.apply(native_volume)
        if not (0 <= axis < volume.ndim and 0 <= slice_index < volume.shape[axis]):
            raise NotFoundError(f"There is no slice {slice_index} on axis {axis} of the shape {volume.shape}.")
        pixels = np.moveaxis(volume, axis, 0)[slice_index]
        if layer in ("prediction", "baseline"):
            pixels = convert_to_class_indices(pixels, loaded.plan.label_values)
        return pixels.tobytes()

    def save_revision(self, case_id: str, request: SaveRequest) -> dict[str, Any]:
        """Store the mask that the reader sees, with their decision. Return the case's new summary and revision.

        Raises:
            ConflictError: The case has a later revision or another result. Nothing was stored.
            InputError: `request` is invalid. Nothing was stored.
        """
        entry = self._catalog.get_entry(case_id)
        if request.result_key != entry.result_key:
            raise ConflictError(f"Model {entry.model_number} has segmented this scan again since you opened it.")
        state = self._get_state(entry, self._corrections.get_latest_revision(entry.scan_digest))
        if request.base_revision != state.revision_number:
            raise self._create_conflict_error(entry)
        loaded = self._load_case(entry)
        orientation = loaded.orientation
        geometry = loaded.scan.geometry
        mask = apply_runs(orientation.apply(self._load_mask(loaded, state)), request.runs, loaded.plan.label_values)
        previous = state.revision
        prediction = None
        # A mask stays paired with the model output that it was first made from.
        if not (previous and previous.prediction) and "prediction" in loaded.layers:
            prediction = Prediction(LabelMap(loaded.layers["prediction"], geometry), entry.model_number, entry.quality)
        try:
            revision = self._corrections.add_revision(
                entry.scan_digest,
                expected_revision=request.base_revision,
                status=request.status,
                reader=request.reader,
                origin="viewer",
                structures=loaded.plan.structures,
                case=loaded.case,
                annotation=Annotation(
                    LabelMap(orientation.apply_inverse(mask), geometry),
                    previous.coverage if previous else Coverage(),
                    self._corrections.load_ignored_mask(previous) if previous else None,
                ),
                prediction=prediction,
            )
        except RevisionConflictError as error:
            raise self._create_conflict_error(entry) from error
        return {"summary": summarize_case(entry, self._get_state(entry, revision)), "revision": revision.number}

    def _create_conflict_error(self, entry: ReviewEntry) -> ConflictError:
        revision = self._corrections.get_latest_revision(entry.scan_digest)
        author = revision.reader or "An import" if revision else "A purge"
        return ConflictError(f"{author} has changed this case elsewhere since you opened it.")

    def _read_plan(self, model_number: int) -> Plan:
        return self._site.models.get_model(model_number).read_metadata().plan

    def _get_state(self, entry: ReviewEntry, latest_revision: Revision | None) -> ReviewState:
        structures = self._get_plan(entry.model_number).structures if latest_revision else ()
        label_values = {structure.name: structure.value for structure in structures}
        return get_review_state(entry, latest_revision, label_values, self._corrections)

    def _load_mask(self, loaded: LoadedCase, state: ReviewState) -> np.ndarray:
        mask = self._corrections.load_mask(state.revision) if state.revision else None
        if mask is None:
            mask = loaded.layers.get("prediction")
        return np.zeros(loaded.scan.geometry.shape, np.uint8) if mask is None else mask

    def _find_loaded_case(self, key: str) -> LoadedCase | None:
        with self._cache_lock:
            if key in self._loaded_cases:
                self._loaded_cases.move_to_end(key)
            return self._loaded_cases.get(key)

    def _load_case(self, entry: ReviewEntry) -> LoadedCase:
        """Concurrent requests for one case read it once."""
        key = f"{entry.id}-{entry.result_key}"
        with self._cache_lock:
            loading_lock = self._loading_locks.setdefault(key, Lock())
        with loading_lock:
            if loaded := self._find_loaded_case(key):
                return loaded
            loaded = load_case(entry, self._get_plan(entry.model_number), self._jobs, self._corrections)
            with self._cache_lock:
                self._loaded_cases[key] = loaded
                if len(self._loaded_cases) > _MAX_LOADED_CASE_COUNT:
                    self._loaded_cases.popitem(last=False)
            return loaded

    def _get_layer(self, entry: ReviewEntry, loaded: LoadedCase, layer: Layer) -> np.ndarray:
        if layer in loaded.layers:
            return loaded.layers[layer]
        result_model = self._site.models.get_model(entry.model_number)
        model = find_baseline_model(self._site, result_model) if layer == "baseline" else result_model
        if model is None or layer == "scan" or layer == "prediction":
            raise NotFoundError(f"This case has no layer {layer!r}.")
        with self._inference_lock:
            if layer not in loaded.layers:
                loaded.layers[layer] = load_or_compute_layer(
                    self._site, model, layer, loaded.scan, entry.scan_digest, lambda: self._catalog.get_entry(entry.id)
                )
        return loaded.layers[layer]
