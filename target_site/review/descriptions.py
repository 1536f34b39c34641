"""The JSON that describes a case to the viewer. Its keys are private to this package, and are never stored."""

from functools import lru_cache
from typing import Any

import numpy as np

from shared.datasets.scan_identity import ScanIdentity
from shared.html.display import EDGE_LABELS, get_structure_color
from shared.io.scan import Geometry
from target_site.corrections.schema import Revision
from target_site.quality.schema import CaseQuality, DiceEstimate
from target_site.report.presentation import format_dice_estimate, format_review_reason, format_structure_name
from target_site.report.views import format_slice_position, get_plane_title
from target_site.review.catalog import ReviewEntry
from target_site.review.history import ReviewState
from target_site.review.loading import LoadedCase
from target_site.review.runs import encode_runs, locate_run_centers

_CT_WINDOWS = {"Soft tissue": (40, 400), "Lung": (-600, 1500), "Bone": (400, 1800), "Brain": (40, 80)}
"""Level and width, in Hounsfield units."""
_MAX_AIR_HOUNSFIELD_UNITS = -800
_MAX_SAMPLES_PER_AXIS = 64
_SCORE_NOTE = "The quality score runs from 0 to 100 and ranks this model's results. It is not an accuracy."
_ESTIMATE_NOTE = (
    "Estimated Dice is computed without reference contours, and is not a measurement. "
    "The range is expected to hold the true Dice in 4 of 5 cases."
)
_format_reason = lru_cache(maxsize=1024)(format_review_reason)  # It would take a fifth of a long list's time.


def summarize_case(entry: ReviewEntry, state: ReviewState) -> dict[str, Any]:
    """Return a case's row in the list."""
    quality = entry.quality
    identity = entry.identity or ScanIdentity()
    accession = identity.accession_number and f"accession {identity.accession_number}"
    date = identity.study_date
    if len(date) == len("YYYYMMDD"):
        date = f"{date[:4]}-{date[4:6]}-{date[6:]}"
    return {
        "id": entry.id,
        "name": entry.name,
        "patient": identity.patient_id and f"Patient {identity.patient_id}",
        "study": " · ".join(filter(None, (date, identity.series_description, accession))),
        "model_number": entry.model_number,
        "quality": _describe_case_quality(quality),
        "reasons": list(map(_format_reason, quality.reasons)) if quality else [],
        "status": state.status,
        "status_description": state.description + _describe_coverage(state.revision),
    }


def describe_case(loaded: LoadedCase, mask: np.ndarray, quality: CaseQuality | None) -> dict[str, Any]:
    """Return the grid, windows and structures of a case, and `mask` as runs. All are on the display axes."""
    orientation = loaded.orientation
    geometry = orientation.transform_geometry(loaded.scan.geometry)
    runs = encode_runs(orientation.apply(mask), loaded.plan.label_values)
    centers = locate_run_centers(runs, geometry.shape)
    plane_axes = _list_plane_axes(geometry)
    # Distance across the first plane counts more, so that a hollow structure opens at its middle and not at its cap.
    distance_scales = geometry.spacing * np.where(np.arange(3) == plane_axes[0], 10, 1)
    scores = quality.structures if quality else {}
    estimates = quality.structure_expected_dice if quality else {}
    # Under the heading of an estimate, a plain score would read as a Dice.
    shown_scores = {} if quality and quality.expected_dice else scores
    structures: list[dict[str, Any]] = []
    for index, structure in enumerate(loaded.plan.structures):
        is_selected = runs[:, 2] == index + 1
        structures.append(
            {
                "name": format_structure_name(structure.name),
                "color": get_structure_color(index),
                "quality": _format_quality(shown_scores.get(structure.name), estimates.get(structure.name)),
                "position": _find_central_position(centers[is_selected], runs[is_selected, 1], distance_scales),
            }
        )
    worst_index = min(
        (index for index, structure in enumerate(structures) if structure["position"]),
        key=lambda index: scores.get(loaded.plan.structures[index].name) or 0,
        default=0,
    )
    is_dicom_ct = {series.modality for series in loaded.case.dicom_series} == {"CT"}
    has_spacing = geometry.has_physical_spacing
    return {
        "shape": geometry.shape,
        "spacing": geometry.spacing.tolist() if has_spacing else [1, 1, 1],
        "voxel_ml": float(abs(np.linalg.det(geometry.affine))) / 1000 if has_spacing else None,
        "planes": [_describe_plane(axis, geometry) for axis in plane_axes],
        "channels": [
            {"name": name, "windows": _compute_windows(orientation.apply(channel), centers, is_dicom_ct)}
            for name, channel in zip(loaded.plan.channels, loaded.scan.voxels, strict=True)
        ],
        "structures": structures,
        "initial_position": structures[worst_index]["position"] or [size // 2 for size in geometry.shape],
        "quality_note": "" if not quality else _ESTIMATE_NOTE if quality.expected_dice else _SCORE_NOTE,
        "runs": runs.ravel().tolist(),
    }


def _describe_case_quality(quality: CaseQuality | None) -> str:
    if not (quality and (figures := _format_quality(quality.score, quality.expected_dice))):
        return "No quality score"
    return f"{'Estimated Dice' if quality.expected_dice else 'Quality score'} {figures}"


def _format_quality(score: float | None, estimate: DiceEstimate | None) -> str:
    if estimate:
        return format_dice_estimate(estimate)
    return "" if score is None else f"{score:.0f}"


def _describe_coverage(revision: Revision | None) -> str:
    if revision is None or revision.is_complete:
        return ""
    coverage = revision.coverage
    structures = ", ".join(coverage.structures or ["all structures"])
    slices = f" on {len(coverage.slice_indices)} slice(s)" if coverage.slice_indices else ""
    ignored = ", except where marked as not annotated" if revision.ignored_mask_digest else ""
    return f". Partial: it covers {structures}{slices}{ignored}, and edits outside that are not learned from"


def _list_plane_axes(geometry: Geometry) -> list[int]:
    """Return the display axis across each plane. The first is the axial one, unless another has far fewer slices."""
    if 1 in geometry.shape:
        return [geometry.shape.index(1)]
    first_axis = int(np.argmin(geometry.shape)) if 2 * min(geometry.shape) < np.median(geometry.shape) else 0
    return sorted(range(3), key=lambda axis: axis != first_axis)


def _describe_plane(axis: int, geometry: Geometry) -> dict[str, Any]:
    return {
        "axis": axis,
        "title": get_plane_title(axis, geometry),
        "edge_labels": EDGE_LABELS[axis] if geometry.has_physical_spacing else "",
        "slice_positions": [format_slice_position(index, axis, geometry) for index in range(geometry.shape[axis])],
    }


def _find_central_position(positions: np.ndarray, weights: np.ndarray, scales: np.ndarray) -> list[int] | None:
    """Return the position nearest to the centroid, which itself may lie outside a curved or divided structure."""
    if not len(positions):
        return None
    offsets = (positions - np.average(positions, axis=0, weights=weights)) * scales
    return positions[np.linalg.norm(offsets, axis=1).argmin()].tolist()


def _compute_windows(
    channel: np.ndarray, contour_positions: np.ndarray, is_dicom_ct: bool
) -> dict[str, tuple[float, float]]:
    """Return the level and width of each preset. The first is the default. Outside DICOM, air reveals a CT."""
    samples = channel[tuple(slice(None, None, max(1, size // _MAX_SAMPLES_PER_AXIS)) for size in channel.shape)]
    samples = samples[np.isfinite(samples)]
    min_value, low, high, max_value = np.percentile(samples if samples.size else 0, (0, 0.5, 99.5, 100)).tolist()
    presets: dict[str, tuple[float, float]] = {}
    if is_dicom_ct or low < _MAX_AIR_HOUNSFIELD_UNITS:
        # The soft-tissue window, widened to include contrast-filled or aerated structures.
        presets = dict(_CT_WINDOWS)
        values = channel[tuple(contour_positions.T)]
        values = values[np.isfinite(values)]
        contour_low, contour_high = np.percentile(values if values.size else 0, (5, 95)).tolist()
        low, high = min(-160, contour_low - 100), max(240, contour_high + 100)
    full_range = ((min_value + max_value) / 2, max_value - min_value or 1)
    automatic = ((low + high) / 2, high - low) if high > low else full_range
    return {"Automatic": automatic, **presets, "Full range": full_range}
