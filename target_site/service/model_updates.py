"""Adapt each new release, apply the site's corrections, and decide whether the result replaces the active model."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from protocol.site.directory import Site
from shared.config.options import ServiceOptions
from shared.config.plan import Plan
from shared.datasets.case import Case
from shared.datasets.discovery import find_images
from shared.datasets.reading import read_scan
from shared.errors import InputError, SiteError
from shared.models.provenance import MIN_PLAUSIBLE_SCORE
from shared.models.store import StoredModel
from shared.preprocessing.resampling import ResamplingGrid
from shared.runtime.events import emit_event
from shared.runtime.progress import Progress
from target_site.adaptation.pipeline import adapt_to_cases, score_stored_model
from target_site.corrections.store import CorrectionStore
from target_site.fetching import list_fetched_models
from target_site.finetuning.corrected_cases import compute_corrections_key
from target_site.finetuning.pipeline import derive_finetuning_options, finetune_on_corrections, reapply_corrections
from target_site.finetuning.site_scans import list_site_scans
from target_site.jobs.inputs import find_available_case
from target_site.jobs.store import JobStore

_SUFFICIENT_CASE_COUNT = 16
_MAX_CASE_COUNT = 32
_DECISION_TIME_PROPERTY = "learned_decision_time"
_ATTEMPT_PROPERTY = "finetuning_attempt"
_REQUEST_PROPERTY = "adaptation_requested"


def request_adaptation(store: JobStore) -> None:
    """Make the next `adapt_pending_release` run, whatever the number of scans."""
    store.set_property(_REQUEST_PROPERTY, "yes")


def adapt_pending_release(
    site: Site, store: JobStore, options: ServiceOptions, progress: Progress, is_accepted: Callable[[Case], bool]
) -> None:
    """Adapt the latest release if it never was, or was adapted to fewer than 16 scans and their number has doubled.

    The scans are those of `options.images`, or else the latest usable ones for which `is_accepted` is true.
    """
    if not (fetched_models := list_fetched_models(site)):
        return
    release = fetched_models[-1]
    adapted_case_count = max(
        (
            model.provenance.case_count
            for model in site.models.list_models()
            if model.provenance.parent_model_number == release.number and _is_decided(store, model)
        ),
        default=0,
    )
    if store.get_property(_REQUEST_PROPERTY):
        adapted_case_count = 0
    if adapted_case_count >= (1 if options.images else _SUFFICIENT_CASE_COUNT):
        return
    plan = release.read_metadata().plan
    min_case_count = max(1, 2 * adapted_case_count)
    if options.images:
        cases = list(find_images(options.images, channels=options.channels, model_channels=plan.channels).cases)
    else:
        has_active_model = site.models.get_active_model() is not None
        cases = list(islice(_iterate_job_cases(store, is_accepted, has_active_model), _MAX_CASE_COUNT))[::-1]
        if len(cases) < min_case_count:
            return
    cases = [case for case in cases if _is_usable(case, plan, progress)]
    if len(cases) >= min_case_count:
        _update_model(site, store, cases, options, progress)
        store.set_property(_REQUEST_PROPERTY, "")
    elif options.images:
        raise SiteError("The directory of --images has no readable scan that is compatible with the model.")


def learn_new_corrections(site: Site, store: JobStore, options: ServiceOptions, progress: Progress) -> None:
    """Fine-tune the active model if the accepted corrections have changed, and then not for `options.poll_seconds`."""
    corrections = CorrectionStore(site.root)
    decision_time = corrections.read_decision_time()
    is_handled = not decision_time or store.get_property(_DECISION_TIME_PROPERTY) == str(decision_time)
    if is_handled or time.time() < decision_time + options.poll_seconds:
        return
    if (model := site.models.get_active_model()) is None:
        return
    revisions = corrections.list_accepted_revisions()
    corrections_key = compute_corrections_key(revisions)
    attempt_key = f"{model.number} {corrections_key}"
    is_new = (
        corrections_key != model.provenance.corrections_key and store.get_property(_ATTEMPT_PROPERTY) != attempt_key
    )
    if revisions and is_new:
        emit_event("finetuning", corrections=len(revisions))
        cases = list_site_scans(site, options.images, options.channels, model.read_metadata().plan)
        result = finetune_on_corrections(site, model, cases, derive_finetuning_options(options), progress)
        if result.model:
            emit_event("model-in-use", model=result.model.number)
        else:
            emit_event("finetuning-rejected", model=result.base_model)
        store.set_property(_ATTEMPT_PROPERTY, attempt_key)
    store.set_property(_DECISION_TIME_PROPERTY, str(decision_time))


def _iterate_job_cases(store: JobStore, is_accepted: Callable[[Case], bool], has_active_model: bool) -> Iterator[Case]:
    """Yield the latest scans first. Without an active model, no job can finish, so queued scans are used."""
    condition = "is_adaptable = 1" if has_active_model else "state = 'queued'"
    for (job_id,) in store.execute(f"SELECT id FROM jobs WHERE {condition} ORDER BY id DESC LIMIT 1000"):
        if (case := find_available_case(store, job_id)) and (has_active_model or is_accepted(case)):
            yield case


def _is_usable(case: Case, plan: Plan, progress: Progress) -> bool:
    progress("Checking scans", 0, 1)
    try:
        scan = read_scan(case)
        ResamplingGrid.from_geometry(scan.geometry, plan.preprocessing)
    except InputError:
        return False
    return len(scan.voxels) == len(plan.channels)


def _update_model(
    site: Site, store: JobStore, cases: Sequence[Case], options: ServiceOptions, progress: Progress
) -> None:
    emit_event("adapting", scans=len(cases))
    active_model = site.models.get_active_model()
    new_model = adapt_to_cases(site, cases, options, progress, standby=True)
    adapted_model_number = new_model.number
    decision_time = CorrectionStore(site.root).read_decision_time()
    new_model = reapply_corrections(site, new_model, cases, options, progress, standby=True)
    if not new_model.provenance.is_plausible:
        emit_event("implausible", logging.WARNING, model=new_model.number, reason="no candidate suits these scans")
    should_activate = True
    score_fields = {}
    if active_model is not None and not options.always_newest:
        active_score = round(score_stored_model(site, active_model, cases, options, progress), 1)
        new_score = round(score_stored_model(site, new_model, cases, options, progress), 1)
        # Scans that neither model can segment are no evidence for another release.
        active_release_number = active_model.provenance.parent_model_number or active_model.number
        is_improvement = active_release_number == new_model.provenance.parent_model_number and new_score > active_score
        should_activate = is_improvement or new_score >= max(active_score, MIN_PLAUSIBLE_SCORE)
        score_fields = {"evidence": new_score, "evidence_in_use": active_score}
    if should_activate:
        site.models.set_active_model(new_model.number)
        store.set_property(_DECISION_TIME_PROPERTY, str(decision_time))
    event_name = "model-in-use" if should_activate else "model-on-standby"
    emit_event(event_name, logging.INFO, model=new_model.number, **score_fields)
    for model_number in (adapted_model_number, new_model.number):
        store.set_property(f"decided-{model_number}")


def _is_decided(store: JobStore, model: StoredModel) -> bool:
    """Return False for a model that the service stored just before it was killed. An operator's needs no decision."""
    return not model.standby or store.get_property(f"decided-{model.number}") is not None
