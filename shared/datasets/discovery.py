"""Discovery of the cases in a directory, and of their labels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shared.config.options import LabelSelection
from shared.datasets.case import Case, collect_case_errors
from shared.datasets.channels import assemble_case
from shared.datasets.dataset_json import read_dataset_json
from shared.datasets.label_discovery import (
    LabelIndex,
    combine_label_files,
    list_colocated_labels,
    list_separate_labels,
)
from shared.datasets.label_mapping import LabelTable
from shared.datasets.listing import Listing, list_volumes
from shared.datasets.naming import VolumeEntry, interpret_volume_names
from shared.errors import InputError
from shared.io.file_names import escape_file_name
from shared.io.labels.model_outputs import is_unedited_label_map

# Pairs of an image directory name and a label directory name.
_LAYOUTS = (("imagesTr", "labelsTr"), ("images", "labels"), ("images", "masks"), ("img", "label"))


@dataclass(frozen=True)
class Dataset:
    """The result of discovery.

    Attributes:
        cases: The cases, sorted by name.
        problems: An error message for each file that could not be assembled into a case.
        skipped: The files that are not scans, each with the reason.
        labels: The label table. None for an unlabeled dataset.
    """

    cases: tuple[Case, ...]
    problems: tuple[str, ...]
    skipped: tuple[str, ...]
    labels: LabelTable | None = None


def find_images(
    path: Path,
    *,
    file_paths: Sequence[Path] | None = None,
    channels: Sequence[str] = (),
    model_channels: Sequence[str] = (),
) -> Dataset:
    """Return the scans in a file, a directory or a dataset's training images. No label's voxels are read."""
    listing = list_volumes(path, file_paths) if file_paths else list_volumes(find_image_directory(path))
    declared_channels = read_dataset_json(path).channels if channels else ()
    entries = interpret_volume_names(listing.volumes, listing.root, listing.label_directories)
    if listing.label_volumes:
        listing.skipped.append(
            _describe_skipped_labels(listing.label_volumes[0].path, len(listing.label_volumes), listing)
        )
    return _create_dataset(listing, *assemble_cases(entries, channels, declared_channels, model_channels))


def find_dataset(
    path: Path,
    *,
    channels: Sequence[str] = (),
    labels: LabelSelection | None = None,
    model_channels: Sequence[str] = (),
) -> Dataset:
    """Return the scans, paired with their labels if there are any: in a separate directory, or among the scans.

    segbridge's own unreviewed SEG and RTSTRUCT objects are skipped, and its unedited label maps are problems.
    """
    listing = list_volumes(find_image_directory(path))
    listing.skipped += listing.exclude_model_outputs()
    metadata = read_dataset_json(path)
    label_directory = _find_label_directory(path)
    label_listing = list_volumes(label_directory) if label_directory else None
    if label_listing:
        listing.skipped += label_listing.exclude_model_outputs()
    label_names = label_listing.list_names() if label_listing else set()
    entries = interpret_volume_names(listing.volumes, listing.root, listing.label_directories, label_names)
    image_dataset = _create_dataset(listing, *assemble_cases(entries, channels, metadata.channels, model_channels))
    problems = [*image_dataset.problems, *(label_listing.problems if label_listing else ())]

    label_files = list_separate_labels(label_listing, {entry.case for entry in entries}) if label_listing else []
    if not label_files:
        label_files, unpaired_sources = list_colocated_labels(listing, entries, image_dataset.cases)
        if unpaired_sources:
            message = (
                _describe_skipped_labels(unpaired_sources[0].files[0], len(unpaired_sources), listing)
                + " that belong to no scan"
            )
            image_dataset = replace(image_dataset, skipped=(*image_dataset.skipped, message))
    if not label_files:
        return replace(image_dataset, problems=tuple(problems))

    label_index = LabelIndex(label_files)
    labeled_cases = []
    for case in image_dataset.cases:
        with collect_case_errors(case.name, problems):
            case_label_files = label_index.find_files(case.name, [series.uid for series in case.dicom_series])
            if not case_label_files:
                raise InputError("it has no label. Add it, or move the case out of the directory.")
            for label_file in case_label_files:
                if is_unedited_label_map(label_file.source):
                    raise InputError(
                        f"{label_file.source.display_name} is segbridge's own unedited result, which is not a "
                        "reference label. Correct it, or move the case out of the directory."
                    )
            labeled_cases.append((case, combine_label_files(case_label_files)))
    sources = [source for _, source in labeled_cases] or [label_file.source for label_file in label_files]
    label_table = LabelTable.build(metadata, sources, labels)
    cases = tuple(replace(case, label=label_table.map_source(source)) for case, source in labeled_cases)
    return Dataset(cases, tuple(problems), image_dataset.skipped, label_table)


def find_image_directory(path: Path) -> Path:
    """Return the training images' directory if `path` is a dataset, and otherwise `path`."""
    return next((path / image_name for image_name, _ in _LAYOUTS if (path / image_name).is_dir()), path)


def assemble_cases(
    entries: Sequence[VolumeEntry],
    selected_channels: Sequence[str] = (),
    declared_channels: Sequence[str] = (),
    model_channels: Sequence[str] = (),
) -> tuple[list[Case], list[str]]:
    """Return the cases that the image `entries` form, and a problem for each that cannot be formed."""
    entries_by_case = defaultdict(list)
    for entry in entries:
        if not entry.is_label:
            entries_by_case[entry.case].append(entry)
    cases = []
    problems: list[str] = []
    for name, case_entries in sorted(entries_by_case.items()):
        with collect_case_errors(name, problems):
            cases.append(
                assemble_case(
                    name,
                    case_entries,
                    selected_channels=selected_channels,
                    declared_channels=declared_channels,
                    model_channels=model_channels,
                )
            )
    return cases, problems


def _find_label_directory(path: Path) -> Path | None:
    for image_name, label_name in _LAYOUTS:
        if (path / image_name).is_dir() and (path / label_name).is_dir():
            return path / label_name
    return None


def _describe_skipped_labels(example_path: Path, file_count: int, listing: Listing) -> str:
    return escape_file_name(f"{file_count} file(s) such as {example_path.relative_to(listing.root)}: labels")


def _create_dataset(listing: Listing, cases: list[Case], problems: list[str]) -> Dataset:
    if not (cases or problems or listing.problems):
        skipped = "".join(f" Skipped {reason}." for reason in listing.skipped[:3])
        raise InputError(f"{listing.root} holds segmentations but no scan.{skipped}")
    return Dataset(tuple(cases), (*listing.problems, *problems), tuple(listing.skipped))
