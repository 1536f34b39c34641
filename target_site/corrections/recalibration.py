"""Recalibration of the expected Dice from the true Dice that readers' corrections gave at this site."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shared.models.store import ModelStore
from target_site.corrections.store import CorrectionStore
from target_site.corrections.verified_accuracy import list_verifying_revisions
from target_site.quality.schema import CASE_REVIEW_DICE, CaseQuality, DiceEstimate

DicePair = tuple[float, float]
"""An expected Dice and the true Dice of the same case."""

_PRIOR_CASE_COUNT = 3.0
"""The source's calibration weighs as much as this many of the site's cases."""
_BANDWIDTH_DICE = 15.0
_NORMAL_QUANTILE_90 = 1.2816
_LOW_ESTIMATE_REASON = "Similar cases needed large corrections"


def recalibrate_estimate(estimate: DiceEstimate, pairs: Sequence[DicePair]) -> DiceEstimate:
    """Shift `estimate` by the mean residual of `pairs`, shrunk toward 0, and widen its interval to cover their spread.

    Pairs are weighted by a Gaussian kernel on the expected Dice: reviewed cases are usually the worst, and their
    residuals say little about a good case. The interval is never narrowed, since they are not a random sample.
    """
    if not pairs:
        return estimate
    expected_dice, true_dice = np.array(pairs).T
    weights = np.exp(-0.5 * np.square((expected_dice - estimate.value) / _BANDWIDTH_DICE))
    total_weight = weights.sum() + _PRIOR_CASE_COUNT
    residuals = true_dice - expected_dice
    offset = weights @ residuals / total_weight
    squared_margin_sum = _NORMAL_QUANTILE_90**2 * weights @ np.square(residuals - offset)

    def widen_margin(margin: float) -> float:
        return max(margin, math.sqrt((_PRIOR_CASE_COUNT * margin**2 + squared_margin_sum) / total_weight))

    value = np.clip(estimate.value + offset, 0, 100)
    bounds = (
        value - widen_margin(estimate.value - estimate.lower),
        value + widen_margin(estimate.upper - estimate.value),
    )
    lower, upper = np.clip(bounds, 0, 100).round(1).tolist()
    return DiceEstimate(value=float(value.round(1)), lower=lower, upper=upper)


@dataclass(frozen=True)
class SiteCalibration:
    """One model's pairs of the source-calibrated expected Dice and the true Dice, for whole cases and by structure."""

    case_pairs: Sequence[DicePair]
    structure_pairs: dict[str, list[DicePair]]

    @classmethod
    def from_corrections(cls, store: CorrectionStore, models: ModelStore, model_number: int) -> "SiteCalibration":
        """Collect the accepted cases that model `model_number` segmented and had not learned from.

        An output that was accepted without an edit has no independent reference, so its residual counts as 0.
        """
        case_pairs = []
        structure_pairs = defaultdict(list)
        for revision in list_verifying_revisions(store, models).get(model_number, ()):
            quality = revision.prediction.quality if revision.prediction else None
            if quality is None or revision.coverage.slice_indices or revision.ignored_mask_digest:
                continue
            quality = _restore_source_estimates(quality)
            if (estimate := quality.expected_dice) and revision.is_complete and revision.mean_dice is not None:
                case_pairs.append((estimate.value, revision.mean_dice if revision.is_modified else estimate.value))
            for name, dice in revision.dice.items():
                if estimate := quality.structure_expected_dice.get(name):
                    structure_pairs[name].append((estimate.value, dice if revision.is_modified else estimate.value))
        return cls(case_pairs, dict(structure_pairs))

    def recalibrate_quality(self, quality: CaseQuality) -> CaseQuality:
        """Return `quality` with this site's estimates. Any earlier recalibration is replaced, not compounded.

        An estimate that falls below the review limit flags the case. One that rises above it clears no flag.
        """
        quality = _restore_source_estimates(quality)
        if quality.expected_dice is None or not (self.case_pairs or self.structure_pairs):
            return quality
        structure_estimates = {
            name: recalibrate_estimate(estimate, self.structure_pairs.get(name, ()))
            for name, estimate in quality.structure_expected_dice.items()
        }
        case_estimate = recalibrate_estimate(quality.expected_dice, self.case_pairs)
        return quality.model_copy(
            update={
                "expected_dice": case_estimate,
                "reasons": quality.reasons or (_LOW_ESTIMATE_REASON,) * (case_estimate.value < CASE_REVIEW_DICE),
                "structure_expected_dice": structure_estimates,
                "source_expected_dice": quality.expected_dice,
                "source_structure_expected_dice": quality.structure_expected_dice,
            }
        )


def _restore_source_estimates(quality: CaseQuality) -> CaseQuality:
    if quality.source_expected_dice is None:
        return quality
    return quality.model_copy(
        update={
            "expected_dice": quality.source_expected_dice,
            "structure_expected_dice": quality.source_structure_expected_dice,
            "reasons": tuple(reason for reason in quality.reasons if reason != _LOW_ESTIMATE_REASON),
            "source_expected_dice": None,
            "source_structure_expected_dice": {},
        }
    )
