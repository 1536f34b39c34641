"""`target finetune`: from an adapted model and the site's accepted corrections to a new stored model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from protocol.site.directory import Site
from shared.config.options import AdaptationOptions, FinetuningOptions
from shared.datasets.case import Case, collect_case_errors
from shared.errors import InputError, raise_input_errors
from shared.html.model_page import render_model_page
from shared.models.format import WEIGHTS_FILENAME
from shared.models.loading import load_model
from shared.models.patient_count import build_patient_count_file, read_patient_count
from shared.models.store import MODEL_PAGE_FILENAME, StoredModel
from shared.models.weights import serialize_weights
from shared.runtime.device import DeviceContext, translate_out_of_memory_error
from shared.runtime.distributed import DistributedContext
from shared.runtime.job_directory import open_job_directory
from shared.runtime.progress import Progress, track_progress
from shared.storage.digests import compute_cache_key
from shared.training.loop import RunContext
from target_site.corrections.schema import Revision
from target_site.corrections.store import CorrectionStore
from target_site.fetching import FETCH_HINT
from target_site.finetuning.corrected_cases import compute_corrections_key, preprocess_correction
from target_site.finetuning.label_import import import_labels
from target_site.finetuning.site_scans import list_site_scans
from target_site.finetuning.training import DEFAULT_STEP_COUNT, finetune_network, preprocess_unlabeled_cases
from target_site.finetuning.validation import list_validation_patients

_METHOD_NAME = "finetune"
_METRIC_PREFIX = "held-out Dice, "


@dataclass(frozen=True)
class FinetuningResult:
    """The outcome of fine-tuning. The attribute names are the `--json` keys.

    Attributes:
        model: The fine-tuned model. None if the result was rejected, in which case nothing was stored.
        base_model: The number of the model that fine-tuning started from.
        recipe: The name of the kept recipe, or None.
        held_out_dice: The mean Dice of "base" and of each recipe on corrections that it had not learned from. It
            is empty if every accepted mask is the model's own unedited output.
        case_count: The accepted cases that were used.
        patient_count: How many patients they show.
        skipped: The labels and scans that were not used, each with the reason.
    """

    model: StoredModel | None
    base_model: int
    recipe: str | None
    held_out_dice: dict[str, float]
    case_count: int
    patient_count: int
    skipped: tuple[str, ...] = ()


def finetune_model(
    site: Site, labels_path: Path | None, images_path: Path | None, options: FinetuningOptions, progress: Progress
) -> FinetuningResult:
    """Import the labels at `labels_path`, if any, and fine-tune the active model on all accepted corrections.

    Raises:
        InputError: A label cannot be imported, or the site has no accepted correction that the model can use.
    """
    model = site.models.get_model(options.model, empty_hint=FETCH_HINT)
    skipped: tuple[str, ...] = ()
    if labels_path is not None:
        imported = import_labels(site, labels_path, images_path, options, progress)
        raise_input_errors(imported.problems)
        skipped = imported.skipped
    if not CorrectionStore(site.root).list_accepted_revisions():
        raise InputError(
            "This site has no accepted correction. Correct cases with `segbridge target review`, "
            "or give their label files with --corrections."
        )
    cases = list_site_scans(site, images_path, options.channels, model.read_metadata().plan)
    result = finetune_on_corrections(site, model, cases, options, progress)
    raise_input_errors([] if result.case_count else result.skipped)
    return replace(result, skipped=(*skipped, *result.skipped))


def reapply_corrections(
    site: Site,
    model: StoredModel,
    images: Path | Sequence[Case],
    options: AdaptationOptions,
    progress: Progress,
    *,
    standby: bool,
) -> StoredModel:
    """Fine-tune a newly adapted `model`. Return it unchanged if there is no correction, or the result is rejected."""
    if not CorrectionStore(site.root).list_accepted_revisions():
        return model
    finetuning_options = derive_finetuning_options(options)
    plan = model.read_metadata().plan
    cases = list_site_scans(site, images, options.channels, plan) if isinstance(images, Path) else images
    # Under torchrun, the main process works alone.
    result = DeviceContext.detect(options.device).distributed.run_on_main_process(
        lambda: finetune_on_corrections(site, model, cases, finetuning_options, progress, standby=standby)
    )
    return result.model or model


def derive_finetuning_options(options: AdaptationOptions) -> FinetuningOptions:
    """Return the options for fine-tuning after an adaptation. Its step count can only lower the default."""
    step_count = min(options.step_count or DEFAULT_STEP_COUNT, DEFAULT_STEP_COUNT)
    return FinetuningOptions(step_count=step_count, seed=options.seed, device=options.device)


def finetune_on_corrections(
    site: Site,
    model: StoredModel,
    cases: Sequence[Case],
    options: FinetuningOptions,
    progress: Progress,
    *,
    standby: bool = False,
) -> FinetuningResult:
    """Fine-tune `model` on the accepted corrections and the unlabeled `cases`, and store the result if it is better.

    If `model` is itself fine-tuned, its base is used, so that no network is validated on a case that it has learned.
    An interrupted job resumes, and one whose result is the latest model is not repeated.
    """
    base_model = site.models.get_model(model.provenance.base_model_number or model.number)
    store = CorrectionStore(site.root)
    device_context = replace(DeviceContext.detect(options.device), distributed=DistributedContext())
    step_count = options.step_count or DEFAULT_STEP_COUNT
    with site.acquire_lock("adapting"), translate_out_of_memory_error():
        revisions = store.list_accepted_revisions()
        skipped: list[str] = []
        unlabeled_cases = _select_unlabeled_cases(store, cases, skipped)
        job_id = compute_cache_key(
            _METHOD_NAME,
            base_model.provenance.job_id,
            base_model.number,
            compute_corrections_key(revisions),
            sorted(unlabeled_cases),
            step_count,
            options.seed,
        )
        stored_model = site.models.find_latest_by_job_id(job_id)
        if stored_model:
            result = _describe_stored_model(stored_model)
        else:
            with open_job_directory(site.root, job_id, device_context.distributed) as job_directory:
                run = RunContext(device_context, job_directory, options.seed, progress)
                job = _Job(site, base_model, revisions, list(unlabeled_cases.values()), step_count, job_id, run)
                result = _run_job(job, skipped, standby=standby)
        if result.model and not standby:
            site.models.set_active_model(result.model.number)
    return replace(result, skipped=tuple(skipped))


@dataclass(frozen=True)
class _Job:
    site: Site
    base_model: StoredModel
    revisions: Sequence[Revision]
    unlabeled_cases: Sequence[Case]
    step_count: int
    job_id: str
    run: RunContext


def _run_job(job: _Job, skipped: list[str], *, standby: bool) -> FinetuningResult:
    site, base_model, run = job.site, job.base_model, job.run
    model = load_model(base_model)
    release_number = base_model.provenance.parent_model_number or base_model.number
    release_model_numbers = {
        stored.number
        for stored in site.models.list_models()
        if release_number in (stored.number, stored.provenance.parent_model_number)
    }
    corrected_cases = {}
    for revision in track_progress(job.revisions, "Preparing corrections", run.progress):
        with collect_case_errors(revision.case_name, skipped):
            corrected_cases[revision.scan_digest] = preprocess_correction(
                CorrectionStore(site.root), revision, model.plan, release_model_numbers, run.get_path("corrections")
            )
    cases = list(corrected_cases.values())
    patient_count = len({case.patient_key for case in cases})
    rejection = FinetuningResult(None, base_model.number, None, {}, len(cases), patient_count)
    if not list_validation_patients(cases):
        return rejection
    unlabeled_cases = preprocess_unlabeled_cases(job.unlabeled_cases, model.plan, run, skipped)
    outcome = finetune_network(model, cases, unlabeled_cases, job.step_count, run)
    held_out_dice = {name: round(dice, 2) for name, dice in outcome.held_out_dice.items()}
    if outcome.recipe is None:
        return replace(rejection, held_out_dice=held_out_dice)

    # The candidates and the case count still describe the adaptation that this model continues.
    provenance = replace(
        base_model.provenance,
        method=_METHOD_NAME,
        job_id=job.job_id,
        parent_model_number=release_number,
        settings={"recipe": outcome.recipe},
        metrics={_METRIC_PREFIX + name: dice for name, dice in held_out_dice.items()},
        base_model_number=base_model.number,
        corrections_key=compute_corrections_key(job.revisions),
        corrected_scan_digests=tuple(corrected_cases),
        corrected_patient_count=patient_count,
    )
    files = base_model.read_files() | {
        WEIGHTS_FILENAME: serialize_weights(outcome.networks[outcome.recipe], model.auxiliary_networks),
        MODEL_PAGE_FILENAME: render_model_page(base_model.read_metadata(), provenance, run.loss_histories),
    }
    # A lower bound, since the corrected patients can be among those of the adaptation.
    files |= build_patient_count_file(max(read_patient_count(base_model) or 0, patient_count))
    return _describe_stored_model(site.models.add_model(files, provenance, standby=standby))


def _describe_stored_model(model: StoredModel) -> FinetuningResult:
    provenance = model.provenance
    return FinetuningResult(
        model=model,
        base_model=provenance.base_model_number or model.number,
        recipe=provenance.settings["recipe"],
        held_out_dice={name.removeprefix(_METRIC_PREFIX): dice for name, dice in provenance.metrics.items()},
        case_count=len(provenance.corrected_scan_digests),
        patient_count=provenance.corrected_patient_count,
    )


def _select_unlabeled_cases(store: CorrectionStore, cases: Sequence[Case], skipped: list[str]) -> dict[str, Case]:
    """Return the cases without a revision, by scan digest. A reader has replaced or doubted the others' outputs."""
    reviewed_digests = set(store.list_scan_digests())
    unlabeled_cases = {}
    for case in cases:
        with collect_case_errors(case.name, skipped):
            if (scan_digest := case.compute_digest()) not in reviewed_digests:
                unlabeled_cases[scan_digest] = case
    return unlabeled_cases
