"""Comparison of the channels, spacing and field of view of scans with a model's training data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shared.config.cohort import CohortStatistics
from shared.config.plan import Plan
from shared.datasets.fingerprint import CaseFingerprint
from shared.io.orientation import Orientation
from shared.io.scan import Geometry

_MAX_SPACING_RATIO = 3.0
_MIN_COVERAGE_FRACTION = 0.6
_AXIS_DESCRIPTIONS = ("across slices", "down a slice", "along a row")


@dataclass(frozen=True)
class CompatibilityReport:
    """The differences between scans and a model's training data.

    Attributes:
        problems: A message for each scan that the model cannot process.
        warnings: A message for each difference that may reduce accuracy.
    """

    problems: tuple[str, ...]
    warnings: tuple[str, ...]


def check_model_compatibility(
    fingerprints: Sequence[CaseFingerprint], plan: Plan, cohort: CohortStatistics
) -> CompatibilityReport:
    """Report a different channel count as a problem, and coarse spacing or a small field of view as a warning."""
    problems = []
    warnings = []
    for fingerprint in fingerprints:
        prefix = f"case {fingerprint.case.name}: "
        if fingerprint.channel_count != len(plan.channels):
            problems.append(prefix + plan.describe_channel_mismatch(fingerprint.channel_count))
        warnings += [prefix + warning for warning in _collect_geometry_warnings(fingerprint.geometry, plan, cohort)]
    return CompatibilityReport(tuple(problems), tuple(warnings))


def _collect_geometry_warnings(native_geometry: Geometry, plan: Plan, cohort: CohortStatistics) -> list[str]:
    orientation = Orientation.from_geometry(native_geometry, plan.preprocessing.axis_directions)
    geometry = orientation.transform_geometry(native_geometry)
    training_spacing = np.array([cohort.slice_spacing, *plan.preprocessing.spacing[1:]])
    spacing_warnings = [
        f"its spacing {_AXIS_DESCRIPTIONS[axis]} is {geometry.spacing[axis]:.3g} mm, "
        f"and the model was trained at {training_spacing[axis]:.3g} mm."
        for axis in np.flatnonzero(geometry.spacing > _MAX_SPACING_RATIO * training_spacing)
    ]
    extent_mm = geometry.spacing * geometry.shape
    structure_extent_mm = np.array(cohort.bounding_box_size_mm)
    coverage_warnings = [
        f"it covers {extent_mm[axis]:.0f} mm {_AXIS_DESCRIPTIONS[axis]}, "
        f"and the structures usually span {structure_extent_mm[axis]:.0f} mm."
        for axis in np.flatnonzero(extent_mm < _MIN_COVERAGE_FRACTION * structure_extent_mm)
    ]
    return spacing_warnings + coverage_warnings
