"""The page of a cross-validation: its metrics, its audit and pictures of its worst cases."""

import base64
import io
from collections.abc import Mapping
from statistics import fmean

from PIL import Image

from protocol.bundle.verdict import PrivacyVerdict
from shared.config.plan import Plan
from shared.html.display import get_structure_color
from shared.html.slice_views import render_three_planes
from shared.html.templates import render_template
from shared.metrics.segmentation import SegmentationMetrics
from shared.metrics.table import EVALUATION_HEADINGS, build_evaluation_rows, describe_evaluation
from source_site.validation.record import ValidationRecord
from source_site.validation.scoring import ScoredCase

_WORST_CASE_COUNT = 6
_VIEW_SIZE = 240


def compute_mean_dice_by_case(cases: Mapping[str, Mapping[str, SegmentationMetrics]]) -> dict[str, float]:
    """Return the mean Dice over the structures of each case that has any, in ascending order."""
    dice = {name: fmean(score.dice for score in scores.values()) for name, scores in cases.items() if scores}
    return dict(sorted(dice.items(), key=lambda item: (item[1], item[0])))


def select_worst_cases(cases: Mapping[str, Mapping[str, SegmentationMetrics]]) -> tuple[str, ...]:
    """Return the names of the cases that the page has pictures of, lowest mean Dice first."""
    return tuple(compute_mean_dice_by_case(cases))[:_WORST_CASE_COUNT]


def render_case_picture(case: ScoredCase, plan: Plan) -> str:
    """Return a PNG data URI of the reference above the prediction, in the slices where they differ most."""
    colors = {structure.value: get_structure_color(index) for index, structure in enumerate(plan.structures)}
    error_mask = case.prediction.voxels != case.reference.voxels
    focus_mask = error_mask if error_mask.any() else case.reference.voxels
    picture = Image.new("RGB", (3 * _VIEW_SIZE, 2 * _VIEW_SIZE))
    for row, labels in enumerate((case.reference, case.prediction)):
        views = render_three_planes(case.scan, labels.voxels, colors.__getitem__, _VIEW_SIZE, focus_mask)
        picture.paste(views, (0, row * _VIEW_SIZE))
    stream = io.BytesIO()
    picture.save(stream, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


def render_validation_page(
    record: ValidationRecord, verdict: PrivacyVerdict, plan: Plan, pictures: Mapping[str, str]
) -> bytes:
    """Return a self-contained HTML page. `pictures` has the data URI of each of the worst cases, by name."""
    evaluation = record.evaluation
    return render_template(
        "source_site.validation",
        "validation.html",
        record=record,
        verdict=verdict,
        headings=EVALUATION_HEADINGS,
        rows=build_evaluation_rows(evaluation),
        caption=describe_evaluation(evaluation),
        colors={structure.name: get_structure_color(index) for index, structure in enumerate(plan.structures)},
        pictures={name: pictures[name] for name in select_worst_cases(evaluation.cases)},
        mean_dice=compute_mean_dice_by_case(evaluation.cases),
        fold_numbers={name: patient.fold_number for patient in record.patients for name in patient.case_names},
    )
