"""`target suggest`: the cases whose correction would help most."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from protocol.site.directory import Site
from shared.config.options import PredictionOptions, SuggestionOptions
from shared.datasets.case import Case, collect_case_errors
from shared.datasets.reading import read_scan
from shared.errors import InputError, raise_input_errors
from shared.models.store import StoredModel
from shared.runtime.device import DeviceContext, translate_out_of_memory_error
from shared.runtime.progress import Progress, track_progress
from target_site.corrections.schema import SelectionMethod
from target_site.corrections.store import CorrectionStore
from target_site.fetching import FETCH_HINT
from target_site.finetuning.case_selection import CaseFeatures, estimate_uncertainty, extract_features, select_cases
from target_site.finetuning.site_scans import list_site_scans
from target_site.jobs.migration import open_job_store
from target_site.prediction.inference import InferencePipeline
from target_site.prediction.output_registry import parse_output_record
from target_site.quality.schema import CaseQuality


@dataclass(frozen=True)
class SuggestedCase:
    """A case to correct. `quality` is None for one that was chosen at random."""

    name: str
    quality: CaseQuality | None


@dataclass(frozen=True)
class SuggestionResult:
    """The cases to correct, best first. The attribute names are the `--json` keys."""

    model: int
    selection_method: SelectionMethod
    cases: tuple[SuggestedCase, ...]
    candidate_count: int
    """The scans without an accepted correction that they were chosen from."""
    problems: tuple[str, ...]
    """The error message of each scan that could not be considered."""


def suggest_cases(
    site: Site, images_path: Path | None, options: SuggestionOptions, progress: Progress
) -> SuggestionResult:
    """Choose among the scans that have no accepted correction, and record how they were chosen.

    Raises:
        InputError: There is no scan to choose from.
    """
    model = site.models.get_model(None, empty_hint=FETCH_HINT)
    corrections = CorrectionStore(site.root)
    problems: list[str] = []
    cases: dict[str, Case] = {}
    for case in list_site_scans(site, images_path, options.channels, model.read_metadata().plan):
        with collect_case_errors(case.name, problems):
            cases.setdefault(case.compute_digest(), case)
    if not cases:
        raise_input_errors(problems)
        raise InputError("This site has segmented no scan whose files are still there. Give IMAGES.")
    reviewed_digests = {revision.scan_digest for revision in corrections.list_accepted_revisions()}
    method: SelectionMethod = "random" if options.random else "suggested"
    selected: dict[str, CaseQuality | None]
    if options.random:
        candidates = [digest for digest in cases if digest not in reviewed_digests]
        order = np.random.default_rng(options.seed).permutation(len(candidates))
        selected = {candidates[index]: None for index in order[: options.count]}
    else:
        measurements = _measure_cases(site, model, cases, options.device, problems, progress)
        raise_input_errors([] if measurements else problems)
        digests = list(measurements)
        candidates = [digest for digest in digests if digest not in reviewed_digests]
        qualities, features = zip(*measurements.values(), strict=True)
        reviewed_indices = [index for index, digest in enumerate(digests) if digest in reviewed_digests]
        indices = select_cases(features, list(map(estimate_uncertainty, qualities)), options.count, reviewed_indices)
        selected = {digests[index]: qualities[index] for index in indices}
    corrections.record_selection(selected, method)
    suggested_cases = tuple(SuggestedCase(cases[digest].name, quality) for digest, quality in selected.items())
    return SuggestionResult(model.number, method, suggested_cases, len(candidates), tuple(problems))


def _measure_cases(
    site: Site, model: StoredModel, cases: dict[str, Case], device: str, problems: list[str], progress: Progress
) -> dict[str, tuple[CaseQuality, CaseFeatures]]:
    """Return each readable case's measurements by scan digest. A case that `model` has segmented is not run again."""
    plan = model.read_metadata().plan
    get_pipeline = cache(
        lambda: InferencePipeline(site, model, DeviceContext.detect(device), PredictionOptions().overlap)
    )
    measurements = {}
    with open_job_store(site) as store, translate_out_of_memory_error():
        for digest, case in track_progress(list(cases.items()), "Measuring scans", progress):
            with collect_case_errors(case.name, problems):
                job = store.find_job(
                    "scan_digest = ? AND model_number = ? AND record IS NOT NULL", digest, model.number
                )
                quality = parse_output_record(job).quality if job else get_pipeline().segment_case(case)[1]
                measurements[digest] = quality, extract_features(read_scan(case), quality, plan)
    return measurements
