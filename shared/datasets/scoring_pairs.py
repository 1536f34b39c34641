"""Pairing of predictions with reference labels."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shared.datasets.case import collect_case_errors
from shared.datasets.discovery import assemble_cases, find_image_directory
from shared.datasets.label_discovery import (
    LabelFile,
    LabelIndex,
    combine_label_files,
    list_colocated_labels,
    list_separate_labels,
)
from shared.datasets.listing import Listing, list_volumes
from shared.datasets.naming import interpret_volume_names
from shared.errors import InputError, raise_input_errors
from shared.io.dicom.series import DicomSeries
from shared.io.labels.source import LabelSource
from shared.io.volume import Volume


@dataclass(frozen=True)
class ScoringPair:
    """The two label sources of a case. `scan` is its image, if one of them is DICOM and the image was found."""

    prediction: LabelSource
    reference: LabelSource
    scan: Volume | None = None


def pair_for_scoring(predictions: Path, references: Path) -> tuple[dict[str, ScoringPair], tuple[str, ...]]:
    """Return each case's pair, and the names of the predictions that have no reference.

    Either side may be in a separate directory, or stored with its scans.
    """
    prediction_listing = list_volumes(predictions)
    reference_listing = list_volumes(references)
    raise_input_errors([*prediction_listing.problems, *reference_listing.problems])
    # A directory of nothing but results is an explicit comparison of two models.
    has_other_labels = not all(source.is_model_output for source in reference_listing.labels)
    if has_other_labels or reference_listing.series or reference_listing.files:
        skip_messages = reference_listing.exclude_model_outputs()
        if skip_messages and not (reference_listing.labels or reference_listing.files):
            raise InputError(f"{references} has no reference labels. Skipped {skip_messages[0]}.")
    reference_files = _list_labels(reference_listing, _list_top_level_names(prediction_listing))
    prediction_files = _list_labels(prediction_listing, {label_file.case_name for label_file in reference_files})
    scan_index = _ScanIndex(prediction_listing, reference_listing)
    if predictions.is_file() and references.is_file() and prediction_files and reference_files:
        name = reference_files[0].case_name
        return {name: scan_index.create_pair(name, prediction_files[0].source, reference_files[0].source)}, ()

    files_by_case: dict[str, list[LabelFile]] = {}
    for label_file in prediction_files:
        files_by_case.setdefault(label_file.case_name, []).append(label_file)
    series_uids = {series.name: series.uid for series in reference_listing.series}
    label_index = LabelIndex(reference_files)
    pairs = {}
    unscored_names = []
    paired_paths: set[Path] = set()
    problems: list[str] = []
    for name, label_files in _merge_cases_of_one_series(files_by_case).items():
        with collect_case_errors(name, problems):
            prediction = combine_label_files(label_files)
            uid = prediction.series_uid or series_uids.get(name)
            matching_files = label_index.find_files(name, [uid] if uid else [])
            if not (matching_files or uid) and any(label_file.source.series_uid for label_file in reference_files):
                series = scan_index.find_series(name)
                matching_files = label_index.find_files(name, [series.uid]) if series else []
            if matching_files:
                paired_paths.update(label_file.source.files[0] for label_file in matching_files)
                pairs[name] = scan_index.create_pair(name, prediction, combine_label_files(matching_files))
            else:
                unscored_names.append(name)
    raise_input_errors(problems)
    missing_names = sorted({file.case_name for file in reference_files if file.source.files[0] not in paired_paths})
    if predictions.is_dir() and missing_names:
        raise InputError(
            f"{len(missing_names)} labeled case(s) have no prediction in {predictions}: "
            f"{', '.join(missing_names[:5])}. Omitting them would bias the mean. Predict them, or remove their labels."
        )
    return pairs, tuple(unscored_names)


def _list_top_level_names(listing: Listing) -> set[str]:
    names = {volume.name for volume in listing.files if volume.path.parent == listing.root}
    return names | {source.name for source in listing.labels}


def _list_labels(listing: Listing, case_names: Collection[str]) -> list[LabelFile]:
    """Return the labels among the scans of `listing` if every scan has some, or else everything in it as labels."""
    entries = interpret_volume_names(listing.volumes, listing.root, listing.label_directories)
    cases, _ = assemble_cases(entries)
    label_files, _ = list_colocated_labels(listing, entries, cases)
    label_index = LabelIndex(label_files)
    is_colocated = any(entry.is_label for entry in entries) or any(
        label_index.find_files(case.name, []) for case in cases
    )
    if label_files and (is_colocated or listing.series):
        return label_files
    return list_separate_labels(listing, case_names)


def _merge_cases_of_one_series(files_by_case: dict[str, list[LabelFile]]) -> dict[str, list[LabelFile]]:
    """Combine DICOM objects that hold different structures of one series, such as liver.dcm and spleen.dcm."""
    merged_files: dict[str, list[LabelFile]] = {}
    names_by_series: dict[str, str] = {}
    for name, label_files in files_by_case.items():
        source = label_files[0].source
        first_name = names_by_series.setdefault(source.series_uid, name) if source.series_uid else name
        structure_names = {
            segment.name for file in merged_files.get(first_name, ()) for segment in file.source.segments
        }
        is_copy = any(segment.name in structure_names for segment in source.segments)
        merged_files.setdefault(name if is_copy else first_name, []).extend(label_files)
    return merged_files


class _ScanIndex:
    """The scans beside either side's labels, or in the image directory of the references' dataset."""

    def __init__(self, *listings: Listing) -> None:
        self._listings = listings
        self._series_by_key: dict[str, DicomSeries] | None = None

    def create_pair(self, name: str, prediction: LabelSource, reference: LabelSource) -> ScoringPair:
        if not (prediction.uses_acquired_slices or reference.uses_acquired_slices):
            return ScoringPair(prediction, reference)
        key = reference.series_uid or prediction.series_uid or name
        return ScoringPair(prediction, reference, self.find_series(key))

    def find_series(self, name_or_uid: str) -> DicomSeries | None:
        if self._series_by_key is None:
            self._series_by_key = self._list_series()
        return self._series_by_key.get(name_or_uid)

    def _list_series(self) -> dict[str, DicomSeries]:
        series_list = [series for listing in self._listings for series in listing.series]
        dataset_root = self._listings[-1].root.resolve().parent
        if (directory := find_image_directory(dataset_root)) != dataset_root:
            with suppress(InputError):  # It holds no scan.
                series_list += list_volumes(directory).series
        return {key: series for series in reversed(series_list) for key in (series.name, series.uid)}
