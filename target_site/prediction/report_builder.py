"""Build a report on all of this site's results in a directory, whichever run wrote them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from protocol.bundle.model_card import ModelCard
from protocol.site.directory import Site
from shared.config.cohort import StructureStatistics
from shared.errors import InputError
from shared.html.display import get_structure_color
from shared.io.file_names import match_suffix
from shared.io.writers.registry import list_output_suffixes
from shared.models.format import ModelMetadata
from shared.models.store import StoredModel
from shared.storage.digests import compute_cache_key
from target_site.corrections.store import CorrectionStore
from target_site.corrections.verified_accuracy import compute_verified_accuracy
from target_site.fetching import read_release_metadata
from target_site.jobs.migration import open_job_store
from target_site.jobs.store import Job
from target_site.prediction.measurement_reports import is_measurement_report
from target_site.prediction.output_registry import OutputRegistry, get_location, parse_output_record
from target_site.report.reviews import StoredReview, describe_edited_file
from target_site.report.schema import CaseEntry, Report, StructureLegend
from target_site.report.views import PlaneView
from target_site.report.writer import read_report, write_report

MAX_IMAGE_BYTES = 40_000_000
MAX_BASELINE_BYTES = 15_000_000
_KEY_SLICE_BYTES = 30_000
"""The size that is reserved for the key slices of one case."""


@dataclass(frozen=True)
class _Result:
    """A segmentation file. `edited_path` is its path if another program has changed it."""

    job_id: int
    entry: CaseEntry
    stored_review: StoredReview | None
    edited_path: Path | None


def build_report(
    site: Site, model: StoredModel, registry: OutputRegistry, output_directory: Path, problems: Sequence[str]
) -> Report:
    """Collect the results in `output_directory`: cases that need review first, then by ascending quality score."""
    fetched_model = site.models.get_model(model.provenance.parent_model_number or model.number)
    metadata = model.read_metadata()
    release_metadata = read_release_metadata(fetched_model) if site.card.role == "target" else None
    corrections = CorrectionStore(site.root)
    results = sorted(
        _iterate_results(output_directory, registry, corrections),
        key=lambda result: (not result.entry.needs_review, result.entry.quality.score or 0),
    )
    label_values = {structure.name: structure.value for structure in metadata.plan.structures}
    return Report(
        created_at=datetime.now(UTC).replace(microsecond=0),
        model_number=model.number,
        provenance=model.provenance,
        bundle_sha256=fetched_model.provenance.job_id,
        release_metadata=release_metadata,
        model_card=tuple(ModelCard.from_metadata(metadata, release_metadata).to_rows()) if release_metadata else (),
        structures=tuple(_iterate_legends(metadata)),
        cases=tuple(_attach_views(results, registry, label_values)),
        problems=tuple(problems),
        verified_accuracy=compute_verified_accuracy(corrections, site.models, model.number),
    )


def refresh_report(site: Site, output_directory: Path) -> Path:
    """Rewrite the directory's report with readers' current decisions, and return its path.

    Its model, failed scans, notices and true Dice are kept.

    Raises:
        InputError: The directory has no valid report, or that of another site.
    """
    lock = site.acquire_lock("writing to that folder", compute_cache_key(output_directory.resolve()))
    with lock, open_job_store(site) as store:
        return write_report(_rebuild_report(site, OutputRegistry(store), output_directory), output_directory)


def _rebuild_report(site: Site, registry: OutputRegistry, output_directory: Path) -> Report:
    previous_report = read_report(output_directory)
    model = site.models.get_model(previous_report.model_number)
    if model.provenance.job_id != previous_report.provenance.job_id:
        raise InputError(f"{output_directory} holds the results of another site than {site.root}.")
    report = build_report(site, model, registry, output_directory, previous_report.problems)
    baseline_dice = {case.file_name: case.baseline_dice for case in previous_report.cases}
    cases = tuple(
        case.model_copy(update={"baseline_dice": baseline_dice.get(case.file_name, {})}) for case in report.cases
    )
    update = {"cases": cases, "scores": previous_report.scores, "notices": previous_report.notices}
    return report.model_copy(update=update)


def count_image_bytes(planes: Sequence[PlaneView]) -> int:
    """Return the total length of the data URIs of `planes`."""
    return sum(
        len(uri or "")
        for plane in planes
        for uri in (plane.scan_uri, plane.adapted_overlay_uri, plane.baseline_overlay_uri, plane.corrected_overlay_uri)
    )


def get_case_name(output_path: Path) -> str:
    """Return the name of a segmentation file without its suffix."""
    return output_path.name.removesuffix(match_suffix(output_path, list_output_suffixes()) or "")


def _iterate_results(output_directory: Path, registry: OutputRegistry, store: CorrectionStore) -> Iterator[_Result]:
    suffixes = list_output_suffixes()
    reviewed_digests = set(store.list_scan_digests())
    for path in sorted(output_directory.glob("*")):
        if not path.name.endswith(suffixes) or not path.is_file() or is_measurement_report(path):
            continue
        unedited_job = registry.find_job(path)
        if (job := unedited_job or _find_last_job_at(registry, path)) is None:
            continue
        record = parse_output_record(job)
        stored_review = None
        if record.scan_digest in reviewed_digests:
            stored_review = StoredReview.from_store(store, record.scan_digest, record.model_number)
        # A correction of an edited file has normally been imported from it, and names its reader.
        is_edited = unedited_job is None and not (stored_review and stored_review.status == "corrected")
        if is_edited:
            stored_review = None
        entry = CaseEntry(
            name=get_case_name(path),
            file_name=path.name,
            model_number=record.model_number,
            quality=record.quality,
            identity=job.parse_identity(),
            review=stored_review.describe_review() if stored_review else None,
        )
        yield _Result(job.id, entry, stored_review, path if is_edited else None)


def _find_last_job_at(registry: OutputRegistry, output_path: Path) -> Job | None:
    """Return the job whose result was last written to `output_path`, whatever the file now contains."""
    query = "SELECT job_id FROM outputs WHERE directory = ? AND file_name = ? ORDER BY rowid DESC LIMIT 1"
    return registry.store.find_job(f"id = ({query}) AND record IS NOT NULL", *get_location(output_path))


def _attach_views(
    results: Sequence[_Result], registry: OutputRegistry, label_values: dict[str, int]
) -> Iterator[CaseEntry]:
    """Give the first cases slice stacks, for as long as the size limit still allows key slices for the others."""
    remaining_bytes = MAX_IMAGE_BYTES
    remaining_baseline_bytes = MAX_BASELINE_BYTES
    stacks_fit = True
    for case_number, result in enumerate(results, start=1):
        case = result.entry
        views = registry.find_views(result.job_id) if remaining_bytes > 0 or result.edited_path else None
        if views and remaining_bytes > 0:
            reserved_bytes = (len(results) - case_number) * _KEY_SLICE_BYTES
            stacks_fit &= remaining_bytes - count_image_bytes(views.stacks) > reserved_bytes
            baseline = views.baseline if remaining_baseline_bytes > 0 else None
            remaining_baseline_bytes -= len(baseline.encoded_voxels) if baseline else 0
            planes = views.stacks if stacks_fit else views.key_slices
            case = case.model_copy(update={"planes": planes, "baseline": baseline})
        grid = views.native_grid if views else None
        if result.edited_path:
            case = describe_edited_file(case, result.edited_path, label_values, grid)
        elif result.stored_review:
            case = result.stored_review.add_overlays(case, grid)
        remaining_bytes -= count_image_bytes(case.planes)
        yield case


def _iterate_legends(metadata: ModelMetadata) -> Iterator[StructureLegend]:
    structures = zip(metadata.plan.structures, metadata.cohort.structures, strict=True)
    for index, (structure, statistics) in enumerate(structures):
        yield StructureLegend(
            name=structure.name,
            value=structure.value,
            color=get_structure_color(index),
            reference_volumes_ml=_compute_reference_volumes(statistics) if statistics else None,
        )


def _compute_reference_volumes(statistics: StructureStatistics) -> tuple[float, float, float]:
    lower, mean, upper = (
        math.exp(statistics.log_volume_mean + z_score * statistics.log_volume_std) for z_score in (-2, 0, 2)
    )
    return lower, mean, upper
