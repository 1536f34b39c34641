"""Discovery of the label files of each case: one for the whole case, or one for each structure."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shared.datasets.case import Case
from shared.datasets.label_tables import read_label_table
from shared.datasets.listing import Listing
from shared.datasets.naming import VolumeEntry, get_owner_directory, get_pairing_key, strip_label_words
from shared.io.file_names import escape_file_name
from shared.io.labels.file_group import LabelFileGroup
from shared.io.labels.label_map_file import LabelMapFile
from shared.io.labels.segments import normalize_name
from shared.io.labels.source import LabelSource

_STRUCTURE_SUFFIX = re.compile(r"[_.-]+(?=[^\W\d_])")


@dataclass(frozen=True)
class LabelFile:
    """A label source, the case that its path implies, and the structure that its path implies, if any."""

    case_name: str
    source: LabelSource
    structure_name: str = ""


class LabelIndex:
    """An index of label files, for looking up the labels of a case by its DICOM series or its name."""

    def __init__(self, label_files: Iterable[LabelFile]) -> None:
        self._files: dict[tuple[str, str], list[LabelFile]] = defaultdict(list)
        for label_file in label_files:
            self._files["name", label_file.case_name].append(label_file)
            self._files["key", get_pairing_key(label_file.case_name)].append(label_file)
            self._files["series", label_file.source.series_uid].append(label_file)

    def find_files(self, case_name: str, series_uids: Sequence[str]) -> list[LabelFile]:
        """Return the files that reference one of `series_uids`, or else those named after the case."""
        referencing_files = [label_file for uid in series_uids if uid for label_file in self._files["series", uid]]
        named_files = self._files["name", case_name] or self._files["key", get_pairing_key(case_name)]
        if series_uids:  # An object that references another series is not this one's label, whatever its name.
            named_files = [
                label_file for label_file in named_files if label_file.source.series_uid in ("", *series_uids)
            ]
        if not referencing_files:
            return named_files
        # Copies of one series under several names each have a separate label file.
        matching_files = [
            label_file for label_file in referencing_files if label_file in named_files
        ] or referencing_files
        files_without_reference = [label_file for label_file in named_files if not label_file.source.series_uid]
        if all(label_file.source.is_contour_based for label_file in matching_files):
            return matching_files + files_without_reference
        return matching_files + [label_file for label_file in files_without_reference if label_file.structure_name]


def combine_label_files(label_files: Sequence[LabelFile]) -> LabelSource:
    """Return the files of one case as one source. Contours are omitted where voxels hold the same structure."""
    label_files = [label_file for label_file in label_files if not _is_superseded(label_file, label_files)]
    first_file, *other_files = label_files
    if not other_files and not first_file.structure_name:
        return first_file.source
    sources = []
    for label_file in label_files:
        file_stem = escape_file_name(label_file.source.files[0].name).partition(".")[0]
        default_name = _parse_structure_name(file_stem, first_file.case_name) if label_file.source.segments else ""
        sources.append((label_file.source, label_file.structure_name or default_name))
    return LabelFileGroup.from_sources(first_file.case_name, sources)


def list_separate_labels(listing: Listing, case_names: Collection[str]) -> list[LabelFile]:
    """Return the labels in a directory that holds nothing else.

    A file for one structure is CASE/STRUCTURE, CASE/segmentations/STRUCTURE, STRUCTURE/CASE or CASE_STRUCTURE.
    `case_names` are the cases that are known to exist.
    """
    value_names = read_label_table(listing.root)
    sources = [*(LabelMapFile.from_volume(volume, value_names) for volume in listing.series), *listing.labels]
    sources += [LabelMapFile.from_volume(volume, value_names) for volume in listing.files]
    if value_names:  # `predict` moves replaced results there.
        sources = [source for source in sources if source.files[0].parent != listing.root / "earlier"]
    case_keys = {get_pairing_key(name) for name in case_names}
    name_counts = Counter(source.name for source in sources)
    top_level_keys = {get_pairing_key(source.name) for source in sources if source.files[0].parent == listing.root}
    label_files = []
    for source in sources:
        path = source.files[0]
        case_directory = get_owner_directory(path, listing.root)
        directory_name = "" if case_directory == listing.root else escape_file_name(case_directory.name)
        if (source.series_uid or not directory_name) and get_pairing_key(source.name) in case_keys:
            label_files.append(LabelFile(source.name, source))
        elif source.series_uid:
            label_files.append(LabelFile(_find_case_prefix(source.name, case_keys) or source.name, source))
        elif get_pairing_key(source.name) in case_keys:
            if get_pairing_key(source.name) not in top_level_keys:
                is_structure = name_counts[source.name] > 1 and get_pairing_key(directory_name) not in case_keys
                label_files.append(LabelFile(source.name, source, directory_name if is_structure else ""))
        elif directory_name and (get_pairing_key(directory_name) in case_keys or case_directory != path.parent):
            label_files.append(_create_label_file(directory_name, source))
        elif directory_name and top_level_keys:  # A subdirectory of other files.
            continue
        elif prefix := _find_case_prefix(source.name, case_keys - top_level_keys):
            label_files.append(_create_label_file(prefix, source))
        elif directory_name and name_counts[source.name] > 1:
            label_files.append(_create_label_file(directory_name, source))
        else:
            label_files.append(LabelFile(source.name, source))
    return label_files


def list_colocated_labels(
    listing: Listing, entries: Sequence[VolumeEntry], cases: Sequence[Case]
) -> tuple[list[LabelFile], list[LabelSource]]:
    """Return the labels that are stored with their scans, and the label sources that belong to none of `cases`."""
    label_files = [LabelFile(entry.case, LabelMapFile.from_volume(entry.volume)) for entry in entries if entry.is_label]
    case_keys = {get_pairing_key(case.name) for case in cases}
    cases_by_directory = _index_cases_by_directory(cases, listing.root)
    unpaired_sources = []
    for source in [*listing.labels, *map(LabelMapFile.from_volume, listing.label_volumes)]:
        path = source.files[0]
        case_directory = get_owner_directory(path, listing.root)
        directory_case_names = cases_by_directory.get(case_directory, [])
        if source.series_uid:
            label_files.append(LabelFile(source.name, source))
        elif len(directory_case_names) == 1 and (
            case_directory != listing.root or not _is_other_case(source.name, directory_case_names[0])
        ):
            label_files.append(_create_label_file(directory_case_names[0], source))
        elif get_pairing_key(source.name) in case_keys and (source.segments or case_directory != listing.root):
            label_files.append(LabelFile(source.name, source))
        elif prefix := _find_case_prefix(source.name, case_keys):
            label_files.append(_create_label_file(prefix, source))
        else:
            unpaired_sources.append(source)
    return label_files, unpaired_sources


def _is_other_case(name: str, case_name: str) -> bool:
    """Return whether `name` is `case_name` with another number, as case2 is for case1."""
    key = get_pairing_key(name)
    case_key = get_pairing_key(case_name)
    return key != case_key and re.sub(r"\d+", "", key) == re.sub(r"\d+", "", case_key)


def _index_cases_by_directory(cases: Sequence[Case], root: Path) -> Mapping[Path, list[str]]:
    case_names = defaultdict(list)
    for case in cases:
        for directory in case.images[0].files[0].relative_to(root).parents:
            case_names[root / directory].append(case.name)
    return case_names


def _create_label_file(case_name: str, source: LabelSource) -> LabelFile:
    return LabelFile(case_name, source, "" if source.segments else _parse_structure_name(source.name, case_name))


def _parse_structure_name(file_stem: str, case_name: str) -> str:
    """Return "liver" for liver, mask_liver or CASE_liver_seg, and an empty string for CASE or segmentation."""
    if get_pairing_key(case_name) in (get_pairing_key(file_stem), strip_label_words(file_stem)):
        return ""
    return strip_label_words(re.sub(rf"^{re.escape(case_name)}[_.-]+", "", file_stem))


def _find_case_prefix(name: str, case_keys: Collection[str]) -> str | None:
    prefixes = [name[: match.start()] for match in _STRUCTURE_SUFFIX.finditer(name)]
    return next((prefix for prefix in reversed(prefixes) if get_pairing_key(prefix) in case_keys), None)


def _is_superseded(label_file: LabelFile, label_files: Sequence[LabelFile]) -> bool:
    """Return whether `label_file` holds contours of a structure that another file stores as voxels."""
    if not label_file.source.is_contour_based:
        return False
    keys = {normalize_name(segment.name) for segment in label_file.source.segments}
    for other_file in label_files:
        other_names = [segment.name for segment in other_file.source.segments] or [other_file.structure_name]
        if not other_file.source.is_contour_based and (not keys or {"", *keys} & {*map(normalize_name, other_names)}):
            return True
    return False
