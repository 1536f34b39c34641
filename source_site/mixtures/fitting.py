"""Fitting the position-aware mixture bank (3D-SFUDA's Algorithm 1, lines 10 to 17)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from shared.config.validation import check_condition
from shared.mixtures.bank import COVARIANCE_RIDGE, MAX_COMPONENTS, MixtureBank, SufficientStatistics
from shared.networks.segmenter import Segmenter
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.progress import track_progress
from shared.storage.digests import digest_schema
from shared.storage.keys import stored_as
from shared.training.loop import RunContext
from source_site.mixtures.crops import DEFAULT_CONFIDENCE_THRESHOLD, CropStatistics, extract_crop_features
from source_site.perturbation import perturb_mixture_bank

_DEFAULT_CELLS_PER_AXIS = {2: 6, 3: 3}  # By the network's number of spatial dimensions.
_MAX_CELLS_PER_AXIS = 32
_MIN_POOLED_3D_OVERLAP = 0.5
"""A 3D crop is wider than a cell. With less overlap, many cells contain the crop centers of too few patients."""
_EM_SEED_KEY = "EM"

Cell = tuple[int, ...]
"""The index of a cell in the grid that divides the foreground bounding box."""


@digest_schema("BankSettings", "cells overlap components confidence")
@dataclass(frozen=True)
class BankSettings:
    """The hyperparameters that `source train --set` changes."""

    cells_per_axis: int | None = field(default=None, metadata=stored_as("cells"))
    """A pooled bank's grid size along each axis on which crop positions vary. 1 gives a single mixture."""
    crop_overlap: float = field(default=0.0, metadata=stored_as("overlap"))
    """The overlap of neighboring crops. A higher value makes a per-crop bank larger.

    A pooled 3D bank with several cells uses at least 0.5.
    """
    component_count: int = field(default=1, metadata=stored_as("components"))
    """The number of Gaussian components for each class."""
    min_confidence: float = field(default=DEFAULT_CONFIDENCE_THRESHOLD, metadata=stored_as("confidence"))
    """The confidence threshold for a voxel to contribute: the paper's ρ."""

    def __post_init__(self) -> None:
        check_condition(
            self.cells_per_axis is None or 1 <= self.cells_per_axis <= _MAX_CELLS_PER_AXIS,
            f"cells must be 1 to {_MAX_CELLS_PER_AXIS}, got {self.cells_per_axis}",
        )
        check_condition(0 <= self.crop_overlap < 1, f"overlap must be at least 0 and below 1, got {self.crop_overlap}")
        check_condition(
            1 <= self.component_count <= MAX_COMPONENTS,
            f"components must be 1 to {MAX_COMPONENTS}, got {self.component_count}",
        )
        check_condition(
            0 <= self.min_confidence < 1, f"confidence must be at least 0 and below 1, got {self.min_confidence}"
        )


DEFAULT_BANK_SETTINGS = BankSettings()


class CellStatistics:
    """Running sufficient statistics by grid cell and class. Individual crops are not retained."""

    def __init__(self, class_count: int, feature_count: int) -> None:
        self.class_count = class_count
        self.feature_count = feature_count
        self._moments: dict[Cell, SufficientStatistics] = defaultdict(
            lambda: SufficientStatistics.zeros(class_count, feature_count=feature_count)
        )
        self._voxel_counts: dict[Cell, np.ndarray] = defaultdict(lambda: np.zeros(class_count))
        self._patients: dict[tuple[Cell, int], set[str]] = defaultdict(set)

    def add_crop(self, cell: Cell, patient: str, moments: SufficientStatistics, voxel_counts: np.ndarray) -> None:
        """Accumulate one crop's per-class `moments` and `voxel_counts` into `cell`."""
        self._moments[cell].accumulate((), moments)
        self._voxel_counts[cell] += voxel_counts
        for class_index in np.flatnonzero(voxel_counts).tolist():
            self._patients[cell, class_index].add(patient)

    def build_pooled_bank(self, grid_shape: tuple[int, ...], min_patient_count: int) -> MixtureBank:
        """Return a bank in which every component pools at least `min_patients` patients.

        A component with fewer patients is merged into the nearest sufficient one of its class. The components thus
        partition the crops, so no difference between them isolates a small group. A class that has fewer than
        `min_patients` patients in total is omitted.
        """
        cells = sorted(self._moments)
        positions = (np.array(cells) + 0.5) / grid_shape
        moments = SufficientStatistics.zeros(len(cells), self.class_count, feature_count=self.feature_count)
        voxel_counts = np.zeros_like(moments.count)
        patient_counts = np.zeros(moments.count.shape, np.int64)
        for class_index in range(self.class_count):
            cell_patients = [self._patients[cell, class_index] for cell in cells]
            if len(set().union(*cell_patients)) < min_patient_count:
                continue
            merged_indices = _find_merge_targets(positions, cell_patients, min_patient_count)
            merged_patients: dict[int, set[str]] = defaultdict(set)
            for cell, patients, merged_index in zip(cells, cell_patients, merged_indices, strict=True):
                moments.accumulate((merged_index, class_index), self._moments[cell][class_index])
                voxel_counts[merged_index, class_index] += self._voxel_counts[cell][class_index]
                merged_patients[merged_index] |= patients
            for merged_index, patients in merged_patients.items():
                patient_counts[merged_index, class_index] = len(patients)
        means, covariances = moments.estimate_gaussians(ridge=COVARIANCE_RIDGE)
        is_used = voxel_counts.any(axis=1)
        weights = voxel_counts[is_used] / voxel_counts[is_used].sum(axis=1, keepdims=True)
        return MixtureBank(positions[is_used], weights, means[is_used], covariances[is_used], patient_counts[is_used])


def _find_merge_targets(positions: np.ndarray, cell_patients: Sequence[set[str]], min_patients: int) -> np.ndarray:
    """Return, for each cell, the index of the nearest cell with `min_patients`, or else of the one with the most."""
    patient_counts = np.array([len(patients) for patients in cell_patients])
    dense_indices = np.flatnonzero(patient_counts >= min_patients)
    if not dense_indices.size:
        dense_indices = np.array([patient_counts.argmax()])
    distances = np.linalg.norm(positions[:, None] - positions[dense_indices], axis=-1)
    return dense_indices[distances.argmin(axis=1)]


def fit_pooled_bank(
    network: Segmenter,
    cases: Sequence[PreprocessedCase],
    patients: Sequence[str],
    run: RunContext,
    settings: BankSettings = DEFAULT_BANK_SETTINGS,
    *,
    min_patient_count: int,
) -> MixtureBank:
    """Return a perturbed bank with one mixture for each grid cell. `patients` gives each case's patient ID."""
    plan = network.plan
    cell_count = settings.cells_per_axis or _DEFAULT_CELLS_PER_AXIS[plan.dimension_count]
    grid_shape = (cell_count, 1, 1) if plan.dimension_count == 2 else (cell_count,) * 3
    is_divided_axis = np.array(grid_shape) > 1
    if is_divided_axis.all():
        settings = replace(settings, crop_overlap=max(settings.crop_overlap, _MIN_POOLED_3D_OVERLAP))
    statistics = CellStatistics(plan.class_count * settings.component_count, network.backbone.feature_count)
    for case_index, crop in _iterate_crop_statistics(network, cases, run, settings, skip_slices=True):
        # Crops outside the bounding box go to one additional cell on each side.
        cell = np.where(is_divided_axis, np.clip(np.floor(crop.position * grid_shape), -1, grid_shape), 0)
        statistics.add_crop(tuple(cell.astype(int).tolist()), patients[case_index], crop.moments, crop.voxel_counts)
    return perturb_mixture_bank(statistics.build_pooled_bank(grid_shape, min_patient_count))


def fit_per_crop_bank(
    network: Segmenter,
    cases: Sequence[PreprocessedCase],
    run: RunContext,
    settings: BankSettings = DEFAULT_BANK_SETTINGS,
) -> MixtureBank:
    """Return the paper's bank, with one mixture for each crop of each case. It can identify patients."""
    crops = [crop for _, crop in _iterate_crop_statistics(network, cases, run, settings, skip_slices=False)]
    positions = np.array([crop.position for crop in crops])
    voxel_counts = np.array([crop.voxel_counts for crop in crops])
    weights = voxel_counts / voxel_counts.sum(axis=1, keepdims=True)
    moments = SufficientStatistics.stack([crop.moments for crop in crops])
    means, covariances = moments.estimate_gaussians(ridge=COVARIANCE_RIDGE)
    return MixtureBank(positions, weights, means, covariances, (voxel_counts > 0).astype(np.int64))


def _iterate_crop_statistics(
    network: Segmenter, cases: Sequence[PreprocessedCase], run: RunContext, settings: BankSettings, *, skip_slices: bool
) -> Iterator[tuple[int, CropStatistics]]:
    """Yield the case index and the statistics of every crop."""
    fused_network = run.device_context.move_module_to_device(network.fuse_for_inference())
    extract_crops = partial(extract_crop_features, fused_network, skip_slices=skip_slices)
    class_count = network.plan.class_count
    mixtures = None
    if settings.component_count > 1:
        from source_site.mixtures.class_conditional import ClassConditionalMixtures  # scikit-learn is slow to import.

        labeled_crops = (
            (crop.features, crop.get_confident_labels(settings.min_confidence))
            for case in track_progress(cases, "Running EM", run.progress)
            for crop in extract_crops(case, run.device_context)
        )
        rng = run.create_rng(_EM_SEED_KEY)
        mixtures = ClassConditionalMixtures(labeled_crops, class_count, settings.component_count, rng)
    for case_index, case in enumerate(track_progress(cases, "Fitting mixtures", run.progress)):
        for crop in extract_crops(case, run.device_context, settings.crop_overlap):
            yield case_index, crop.compute_statistics(class_count, settings.min_confidence, mixtures)
