"""`target corrections import`: store label files as accepted corrections of their scans."""

import getpass
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from protocol.site.directory import Site
from shared.config.options import LabelImportOptions, PredictionOptions
from shared.datasets.case import Case, collect_case_errors
from shared.datasets.dataset_json import read_dataset_json
from shared.datasets.label_discovery import LabelIndex, combine_label_files, list_separate_labels
from shared.datasets.listing import list_volumes
from shared.datasets.reading import read_scan
from shared.errors import InputError, raise_input_errors
from shared.io.file_names import escape_file_name
from shared.io.labels.model_outputs import is_unedited_label_map
from shared.io.labels.source import LabelSource
from shared.runtime.device import DeviceContext, translate_out_of_memory_error
from shared.runtime.progress import Progress, track_progress
from target_site.corrections.decisions import CorrectionSummary, summarize_revision
from target_site.corrections.label_files import AnnotationReader
from target_site.corrections.store import CorrectionStore, Prediction
from target_site.fetching import FETCH_HINT
from target_site.finetuning.site_scans import list_site_scans
from target_site.prediction.inference import InferencePipeline


@dataclass(frozen=True)
class LabelImportResult:
    """The outcome of an import. The attribute names are the `--json` keys."""

    corrections: tuple[CorrectionSummary, ...]
    """One for each labeled case, also if the site already had the same label."""
    skipped: tuple[str, ...]
    """The files and segments that were not imported, each with the reason."""
    problems: tuple[str, ...]
    """The error message of each label that could not be imported."""


def import_labels(
    site: Site, labels_path: Path, images_path: Path | None, options: LabelImportOptions, progress: Progress
) -> LabelImportResult:
    """Store each label at `labels_path` as accepted, beside the active model's prediction for its scan.

    A label that fails does not stop the others. segbridge's unedited results are skipped.

    Raises:
        InputError: `labels_path` has no label that can be imported.
    """
    model = site.models.get_model(None, empty_hint=FETCH_HINT)
    plan = model.read_metadata().plan
    dataset_directory = labels_path if (labels_path / "dataset.json").is_file() else labels_path.resolve().parent
    annotation_reader = AnnotationReader(
        plan.structures, read_dataset_json(dataset_directory), options.labels, options.sparse_slices
    )
    skipped: list[str] = []
    problems: list[str] = []
    cases = list_site_scans(site, images_path, options.channels, plan)
    labeled_cases = list(_pair_labels(labels_path, cases, skipped, problems))
    if not labeled_cases:
        raise_input_errors(problems)
        raise InputError(f"{labels_path} has no correction.{''.join(f' Skipped {reason}.' for reason in skipped[:3])}")

    corrections = CorrectionStore(site.root)
    pipeline = InferencePipeline(site, model, DeviceContext.detect(options.device), PredictionOptions().overlap)
    summaries = []
    for case, source in track_progress(labeled_cases, "Importing labels", progress):
        with collect_case_errors(case.name, problems), translate_out_of_memory_error():
            scan_digest = case.compute_digest()
            annotation, omitted_names = annotation_reader.read_annotation(source, read_scan(case).geometry)
            skipped += [
                f"the segment {name!r} of case {case.name}: the model has no such structure" for name in omitted_names
            ]
            revision = corrections.get_latest_revision(scan_digest)
            # An earlier revision counts too, so that repeating an import does not undo a later edit in the viewer.
            if revision is None or not corrections.has_annotation(scan_digest, annotation, "file"):
                label_map, quality, *_ = pipeline.segment_case(case)
                revision = corrections.add_revision(
                    scan_digest,
                    expected_revision=revision.number if revision else 0,
                    status="accepted",
                    reader=options.reader or _get_login_name(),
                    origin="file",
                    structures=plan.structures,
                    case=case,
                    annotation=annotation,
                    prediction=Prediction(label_map, model.number, quality),
                )
            summaries.append(summarize_revision(corrections, revision))
    return LabelImportResult(tuple(summaries), tuple(skipped), tuple(problems))


def _get_login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError) as error:  # A container's user ID may have no name.
        raise InputError("The login name is unknown. Give --reader NAME.") from error


def _pair_labels(
    labels_path: Path, cases: Sequence[Case], skipped: list[str], problems: list[str]
) -> Iterator[tuple[Case, LabelSource]]:
    """Yield each case that has a label, and describe every other label file in `skipped` or `problems`."""
    listing = list_volumes(labels_path)
    problems += listing.problems
    skipped += listing.exclude_model_outputs()
    scan_paths = {image.files[0].resolve() for case in cases for image in case.images}
    label_files = []
    unedited_names = []
    for label_file in list_separate_labels(listing, {case.name for case in cases}):
        source = label_file.source
        with collect_case_errors(label_file.case_name, problems):
            if is_unedited_label_map(source):
                unedited_names.append(escape_file_name(source.display_name))
            elif source.files[0].resolve() not in scan_paths:
                label_files.append(label_file)
    if unedited_names:
        skipped.append(
            f"{len(unedited_names)} file(s) such as {unedited_names[0]}: segbridge's own unedited results, "
            "which are not reference labels"
        )
    label_index = LabelIndex(label_files)
    unpaired_files = dict.fromkeys(label_files)
    for case in cases:
        if case_files := label_index.find_files(case.name, [series.uid for series in case.dicom_series]):
            with collect_case_errors(case.name, problems):
                if any(label_file not in unpaired_files for label_file in case_files):
                    raise InputError("its label also matches another scan. Give IMAGES, with only one of the two.")
                for label_file in case_files:
                    del unpaired_files[label_file]
                yield case, combine_label_files(case_files)
    problems += [
        escape_file_name(f"{label_file.source.display_name} matches no scan. Name it after its case, or give IMAGES.")
        for label_file in unpaired_files
    ]
