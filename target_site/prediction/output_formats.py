"""Applying the writer of an output format to a case."""

from shared.config.plan import Plan
from shared.datasets.case import Case
from shared.html.display import get_structure_color
from shared.io.result_summary import ResultSummary
from shared.io.scan import LabelMap
from shared.io.writers.registry import get_writer
from target_site.quality.clinical_wording import reword_review_reason
from target_site.quality.schema import CaseQuality

MEASUREMENT_REPORT_SUFFIX = ".sr.dcm"


def get_output_suffix(case: Case, output_format: str) -> str:
    """Return the file suffix of the segmentation of `case`.

    Raises:
        InputError: `case` cannot be written in `output_format`.
    """
    return get_writer(output_format).select_suffix(case.images[0])


def encode_output(
    labels: LabelMap, case: Case, output_format: str, plan: Plan, model_number: int, quality: CaseQuality
) -> bytes:
    """Return the contents of the segmentation file of `case`, whose header names the model."""
    summary = _summarize_result(plan, model_number, quality)
    return get_writer(output_format).encode_labels(labels, case.images[0], plan.structures, summary)


def encode_measurement_report(segmentation_file: bytes, plan: Plan, model_number: int, quality: CaseQuality) -> bytes:
    """Return a DICOM SR of the volumes and quality of a SEG or RTSTRUCT that `encode_output` returned."""
    from shared.io.dicom.sr_writing import encode_sr  # Slow to import.

    return encode_sr(segmentation_file, plan.structures, _summarize_result(plan, model_number, quality))


def _summarize_result(plan: Plan, model_number: int, quality: CaseQuality) -> ResultSummary:
    return ResultSummary(
        model_number=model_number,
        colors={structure.name: get_structure_color(index) for index, structure in enumerate(plan.structures)},
        quality_score=quality.score,
        review_reasons=tuple(map(reword_review_reason, quality.reasons)),
        volumes_ml=quality.volumes_ml,
        structure_scores=quality.structures,
    )
