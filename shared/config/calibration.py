"""The source's calibration: how a segmentation's agreement with the auxiliary networks predicts its Dice."""

from dataclasses import dataclass

import numpy as np

from shared.config.validation import check_condition, check_range

INTERVAL_QUANTILES = (0.1, 0.9)
_MIN_ERROR_SCALE = 5.0


def compute_error_scale(expected_dice: np.ndarray | float) -> np.ndarray | float:
    """Return the unit of an estimate's error, in Dice points. The lower the estimate, the less certain it is."""
    return np.maximum(100 - expected_dice, _MIN_ERROR_SCALE)


@dataclass(frozen=True)
class DiceCalibration:
    """A line from agreement to Dice, pooled over the structures and patients of the source, and its errors."""

    patient_count: int
    intercept: float
    slope: float
    structure_errors: tuple[float, float]
    """The `INTERVAL_QUANTILES` of a structure's true minus expected Dice, in units of `compute_error_scale`."""
    case_errors: tuple[float, float]
    """The same for a case's mean over its structures."""

    def __post_init__(self) -> None:
        check_condition(self.patient_count > 0, f"patient_count is {self.patient_count}, expected 1 or more")
        check_range("intercept", self.intercept, -1000, 100)
        check_range("slope", self.slope, 0, 10)
        for name, (lower, upper) in (("structure_errors", self.structure_errors), ("case_errors", self.case_errors)):
            check_range(f"{name}[0]", lower, -20, 0)
            check_range(f"{name}[1]", upper, 0, 20)

    def estimate_dice(self, agreement: np.ndarray) -> np.ndarray:
        """Return the expected Dice for each `agreement`, both from 0 to 100. NaN stays NaN."""
        return np.clip(self.intercept + self.slope * agreement, 0, 100)
