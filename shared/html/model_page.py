"""The page that `train` and `adapt` store with a model: its loss curves and its candidates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shared.config.cohort import HeldOutDice
from shared.html.templates import render_template
from shared.models.format import ModelMetadata
from shared.models.provenance import Provenance
from shared.training.loop import LossHistory

_MAX_POINT_COUNT = 200


@dataclass(frozen=True)
class _LossChart:
    stage: str
    step_count: int
    max_loss: float
    points: str
    """The coordinates of an SVG polyline in a 100 × 100 view box."""


def render_model_page(
    metadata: ModelMetadata,
    provenance: Provenance,
    loss_histories: Sequence[LossHistory],
    held_out_dice: HeldOutDice | None = None,
) -> bytes:
    """Return a self-contained HTML page, with one chart for each of `loss_histories`."""
    return render_template(
        "shared.html",
        "model.html",
        metadata=metadata,
        provenance=provenance,
        charts=[_build_loss_chart(history) for history in loss_histories],
        held_out_dice=held_out_dice,
    )


def _build_loss_chart(history: LossHistory) -> _LossChart:
    step_count = len(history.losses)
    bins = np.array_split(history.losses, min(_MAX_POINT_COUNT, step_count))
    mean_losses = np.array([losses.mean() for losses in bins])
    max_loss = max(float(mean_losses.max()), 1e-9)
    points = zip(np.linspace(0, 100, len(mean_losses)), 100 - 100 * mean_losses / max_loss, strict=True)
    return _LossChart(history.stage, step_count, max_loss, " ".join(f"{x:.1f},{y:.1f}" for x, y in points))
