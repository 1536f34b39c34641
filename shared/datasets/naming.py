"""Parsing of a volume's name into its case, its channel and its role as image or label."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from shared.config.plan import MAX_CHANNELS
from shared.io.file_names import escape_file_name
from shared.io.volume import Volume
from shared.io.volume_file import VolumeFile

_LABEL_WORDS = "segmentation|labels|label|mask|seg|gt"
_IMAGE_WORDS = "imaging|image|volume|img"
_ROLE_AFFIX = re.compile(
    rf"^({_LABEL_WORDS}|{_IMAGE_WORDS})[_-]?(?=\d)|[_-]({_LABEL_WORDS}|{_IMAGE_WORDS})$", re.IGNORECASE
)
_LABEL_NAME = re.compile(rf"^({_LABEL_WORDS})([_-]?\d|$)|[_-]({_LABEL_WORDS})$", re.IGNORECASE)
_IMAGE_NAME = re.compile(_IMAGE_WORDS, re.IGNORECASE)
_LABEL_DIRECTORY_NAME = re.compile(r"(segmentation|seg|label|mask|structure|annotation|roi)s?", re.IGNORECASE)
_LABEL_AFFIX = re.compile(rf"^({_LABEL_WORDS})([_-]+|$)|[_.-]+({_LABEL_WORDS})$", re.IGNORECASE)
_STRUCTURE_MASK_NAME = re.compile(r"mask_[^\W\d_].*")
_NUMBERED_NAME = re.compile(r"(.+)_(\d{4})")
NUMBERED_CHANNEL = re.compile(r"(.+)_(00[01]\d)")


@dataclass(frozen=True)
class VolumeEntry:
    """A volume with the name of its case, and its channel index or name if the case has several files."""

    case: str
    volume: Volume
    channel: int | str | None = None
    is_label: bool = False


def get_pairing_key(name: str) -> str:
    """Return a key that is equal for an image and its label: img0001 and label0001, or ct_1_image and ct_1_label."""
    return _ROLE_AFFIX.sub("", name)


def get_owner_directory(path: Path, root: Path) -> Path:
    """Return the directory of `path`, or the one above if that is a label directory below `root`."""
    is_label_directory = path.parent != root and _LABEL_DIRECTORY_NAME.fullmatch(path.parent.name)
    return path.parent.parent if is_label_directory else path.parent


def is_structure_mask_name(name: str) -> bool:
    """Return whether `name` is mask_STRUCTURE, as converters of RTSTRUCT write beside the image."""
    return _STRUCTURE_MASK_NAME.fullmatch(name) is not None


def strip_label_words(name: str) -> str:
    """Return `name` without a leading or trailing word such as mask or seg."""
    return _LABEL_AFFIX.sub("", name)


def interpret_volume_names(
    volumes: Sequence[Volume], root: Path, label_directories: Collection[Path] = (), label_names: Collection[str] = ()
) -> list[VolumeEntry]:
    """Return the case, channel and role of each volume.

    Args:
        volumes: The volumes under `root`.
        root: The directory that was listed.
        label_directories: The directories that own label files.
        label_names: The names of labels that are stored elsewhere. scan_0001 is a case if it has a label.
    """
    label_keys = {*label_names, *(get_pairing_key(volume.name) for volume in volumes if _is_label_name(volume.name))}
    channel_prefixes = _find_channel_prefixes(volumes)
    entries = []
    for volume in volumes:
        match = NUMBERED_CHANNEL.fullmatch(volume.name)
        if match and match[1] in channel_prefixes and volume.name not in label_keys:
            entries.append(VolumeEntry(match[1], volume, int(match[2])))
        elif entry := _parse_case_directory_entry(volume, root):
            entries.append(entry)
        else:
            entries.append(VolumeEntry(volume.name, volume, is_label=_is_label_name(volume.name)))
    entries = _name_cases_after_directories(entries, root, label_directories)
    # A name such as brain_mask is a label only beside its image. Alone, it is a case like any other.
    image_keys = {get_pairing_key(entry.case) for entry in entries if not entry.is_label}
    return [
        entry if get_pairing_key(entry.case) in image_keys else VolumeEntry(entry.case, entry.volume, entry.channel)
        for entry in entries
    ]


def _find_channel_prefixes(volumes: Sequence[Volume]) -> set[str]:
    """Return each CASE whose CASE_NNNN files are channels: they start at 0000, and are not too many for one scan."""
    numbers_by_prefix = defaultdict(set)
    for volume in volumes:
        if match := _NUMBERED_NAME.fullmatch(volume.name):
            numbers_by_prefix[match[1]].add(int(match[2]))
    return {prefix for prefix, numbers in numbers_by_prefix.items() if 0 in numbers and max(numbers) < MAX_CHANNELS}


def _name_cases_after_directories(
    entries: list[VolumeEntry], root: Path, label_directories: Collection[Path]
) -> list[VolumeEntry]:
    """Name the only scan of a directory after it, as in s0001/ct.nii.gz, if its file name does not identify it."""
    scans = [entry for entry in entries if isinstance(entry.volume, VolumeFile) and not entry.is_label]
    name_counts = Counter(entry.case for entry in scans if entry.channel is None)
    directory_counts = Counter(entry.volume.files[0].parent for entry in scans)
    renamed_entries = {}
    for entry in scans:
        directory = entry.volume.files[0].parent
        is_generic = name_counts[entry.case] > 1 or (directory in label_directories and entry.case.isalpha())
        if is_generic and directory != root and directory_counts[directory] == 1:
            renamed_entries[entry] = VolumeEntry(escape_file_name(directory.name), entry.volume, entry.channel)
    return [renamed_entries.get(entry, entry) for entry in entries]


def _is_label_name(name: str) -> bool:
    return _LABEL_NAME.search(name) is not None


def _parse_case_directory_entry(volume: Volume, root: Path) -> VolumeEntry | None:
    """Parse BraTS's CASE/CASE_flair and CASE/CASE_seg, or KiTS's CASE/imaging and CASE/segmentation."""
    if not isinstance(volume, VolumeFile):
        return None
    directory_name = escape_file_name(volume.path.parent.absolute().name)
    name_suffix = re.sub(rf"^{re.escape(directory_name)}[_-]", "", volume.name)
    if re.fullmatch(_LABEL_WORDS, name_suffix, re.IGNORECASE):
        return VolumeEntry(directory_name, volume, is_label=True)
    if _IMAGE_NAME.fullmatch(name_suffix):
        return VolumeEntry(directory_name, volume)
    # In a flat directory `ct`, ct_a and ct_b are two cases. A case directory is below `root`, and its name has a digit.
    is_case_directory = volume.path.parent != root and any(map(str.isdigit, directory_name))
    is_channel = name_suffix != volume.name and re.fullmatch(r"[A-Za-z][A-Za-z0-9]{0,9}", name_suffix)
    return VolumeEntry(directory_name, volume, name_suffix) if is_case_directory and is_channel else None
