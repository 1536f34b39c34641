"""Listing of the volumes and label files under a path, in every supported format."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shared.datasets.naming import get_owner_directory, is_structure_mask_name
from shared.errors import InputError
from shared.io.dicom.series import DicomSeries, is_dicom_file
from shared.io.file_names import escape_file_name
from shared.io.labels.registry import parse_label_file
from shared.io.labels.source import LabelSource
from shared.io.volume import Volume
from shared.io.volume_file import VolumeFile

_IGNORED_NAMES = ("__MACOSX", "DICOMDIR", "Thumbs.db", "lost+found", "contact-sheet.png")


@dataclass
class Listing:
    """The contents of a directory.

    Attributes:
        root: The directory.
        series: The DICOM series.
        labels: The files that their contents identify as labels.
        files: Every other volume file.
        volumes: The series and files that may be scans.
        label_volumes: The files that their path identifies as labels, such as CASE/segmentations/liver.nii.gz.
        skipped: The files that are not used as scans, each with the reason.
        problems: The files that cannot be read.
    """

    root: Path
    series: list[DicomSeries] = field(default_factory=list)
    labels: list[LabelSource] = field(default_factory=list)
    files: list[VolumeFile] = field(default_factory=list)
    volumes: list[Volume] = field(default_factory=list)
    label_volumes: list[VolumeFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def label_directories(self) -> set[Path]:
        """The directories that own one of `label_volumes`."""
        return {get_owner_directory(volume.path, self.root) for volume in self.label_volumes}

    def exclude_model_outputs(self) -> list[str]:
        """Remove segbridge's unreviewed results from `labels`, and return a skip message if there were any."""
        outputs = [source for source in self.labels if source.is_model_output]
        if not outputs:
            return []
        self.labels = [source for source in self.labels if not source.is_model_output]
        example_path = escape_file_name(str(outputs[0].files[0].relative_to(self.root)))
        return [
            f"{len(outputs)} file(s) such as {example_path}: segbridge's own unreviewed results, "
            "which are not reference labels"
        ]

    def list_names(self) -> set[str]:
        """Return the name of every series and file, and of every directory that holds a file."""
        names = {item.name for items in (self.series, self.labels, self.files) for item in items}
        return names | {escape_file_name(file.path.parent.name) for file in self.files}


def list_volumes(path: Path, file_paths: Sequence[Path] | None = None) -> Listing:
    """List the scans and labels under `path`, or among `file_paths` if it is given.

    DICOM and labels are found at any depth. Other files in subdirectories are scans only if there is nothing else,
    so that results or screenshots among the scans are never taken for more scans.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    listing = Listing(path if path.is_dir() else path.parent)
    dicom_paths = []
    for file in file_paths or (iterate_visible_files(path) if path.is_dir() else [path]):
        try:
            label_source = parse_label_file(file)
        except InputError as error:
            listing.problems.append(str(error))
            continue
        if label_source:
            listing.labels.append(label_source)
        elif volume := VolumeFile.from_path(file):
            listing.files.append(volume)
        elif (file.is_file() or not file.exists()) and is_dicom_file(file):
            dicom_paths.append(str(file))
    if dicom_paths:
        from shared.io.dicom.grouping import group_files  # Slow to import.

        grouped = group_files(map(Path, dicom_paths), listing.root)
        listing.series = [replace(series, name=escape_file_name(series.name)) for series in grouped.series]
        listing.labels += grouped.label_sources
        listing.skipped += grouped.skipped
        listing.problems += grouped.problems
    _select_scans(listing)
    listing.skipped = list(map(escape_file_name, listing.skipped))
    listing.problems = list(map(escape_file_name, listing.problems))
    if not (listing.series or listing.files or listing.labels or listing.problems):
        skipped = "".join(f" Skipped {reason}." for reason in listing.skipped[:3])
        raise InputError(f"No NIfTI, NRRD, MetaImage, DICOM, PNG or TIFF volume was found in {path}.{skipped}")
    return listing


def _select_scans(listing: Listing) -> None:
    """Set `volumes` and `label_volumes`. Only the files of the lowest rank are scans, and DICOM has rank 0."""
    # A structure's mask lies beside its only scan. Among several scans, mask_NAME is one more case.
    has_several_root_scans = (
        sum(file.path.parent == listing.root and not is_structure_mask_name(file.name) for file in listing.files) > 1
    )

    def is_label(file: VolumeFile) -> bool:
        is_among_scans = has_several_root_scans and file.path.parent == listing.root
        is_structure_mask = is_structure_mask_name(file.name) and not is_among_scans
        is_in_label_directory = get_owner_directory(file.path, listing.root) != file.path.parent
        return is_in_label_directory or file.suffix.startswith(".seg.") or is_structure_mask

    def compute_rank(file: VolumeFile) -> int:
        return 2 * file.is_raster_image + (file.path.parent != listing.root)

    candidates = [file for file in listing.files if not is_label(file)]
    if candidates or listing.series:
        listing.label_volumes = list(filter(is_label, listing.files))
    else:
        candidates = listing.files
    min_rank = 0 if listing.series else min(map(compute_rank, candidates), default=0)
    listing.volumes = [*listing.series, *(file for file in candidates if compute_rank(file) == min_rank)]
    if skipped_files := [file for file in candidates if compute_rank(file) != min_rank]:
        example_path = skipped_files[0].path.relative_to(listing.root)
        listing.skipped.append(
            f"{len(skipped_files)} file(s) such as {example_path}: 2D images or subdirectories beside the scans"
        )


def is_visible_name(name: str) -> bool:
    """Return False for the name of a hidden file or a system file."""
    return not name.startswith(".") and name not in _IGNORED_NAMES


def iterate_visible_files(root: Path) -> Iterator[Path]:
    """Yield the files under `root` in sorted order, following links, without hidden files and system files."""

    def select_visible_names(names: list[str]) -> list[str]:
        return sorted(name for name in names if is_visible_name(name))

    def raise_error(error: OSError) -> None:
        raise error

    for directory, subdirectory_names, file_names in os.walk(root, onerror=raise_error, followlinks=True):
        # A link to an ancestor directory would cause an infinite loop.
        resolved_directory = Path(directory).resolve()
        subdirectory_names[:] = [
            name
            for name in select_visible_names(subdirectory_names)
            if not resolved_directory.is_relative_to((resolved_directory / name).resolve())
        ]
        yield from (Path(directory, name) for name in select_visible_names(file_names))
