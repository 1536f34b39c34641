"""Detect which files in the inbox have changed and then settled, with a bounded cost for an idle inbox."""

import os
import stat
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shared.datasets.listing import is_visible_name
from shared.datasets.naming import NUMBERED_CHANNEL
from shared.io.volume_file import VolumeFile
from shared.storage.digests import compute_cache_key
from target_site.jobs.files import FileState, get_file_state
from target_site.jobs.instance_identity import InstanceIdentity, read_instance_identity

_STAT_CALLS_PER_POLL = 250
"""The budget of each of the two background checks: one of directories, and one of all files."""
_TIMESTAMP_RESOLUTION_SECONDS = 3.0
"""A second change within this time may leave a directory's timestamps as they are."""
_RELEASED_LOOSE_GROUP_NAME = "loose DICOM files"
"""Part of the signatures that version 0.1.0 stored, so it must not change."""


@dataclass
class _Entry:
    """The state of one file or directory tree at the top level of the inbox."""

    files: dict[str, FileState] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    directories: dict[str, FileState] = field(default_factory=dict, compare=False)
    inode: int = field(default=0, compare=False)
    group_id: tuple[str, str] = field(default=("", ""), compare=False)
    """The group's name and an empty string, or for a loose DICOM file an empty string and its study."""


@dataclass(frozen=True)
class InputFileGroup:
    """Files that are discovered together: a subdirectory, a scan's channels, or the loose DICOM files of a study.

    Attributes:
        name: The subdirectory's or scan's name. Empty for loose DICOM files.
        study_key: The study of loose DICOM files, and otherwise empty.
        key: A digest of the inbox's path, `name` and `study_key`.
        files: The state of each regular file, by path, in listing order.
        errors: A message for each link or directory that cannot be followed.
        signature: A digest of `files` and `errors`.
        changed_at: The value of `time.monotonic` when a change was last seen.
    """

    name: str
    study_key: str
    key: str
    files: dict[str, FileState]
    errors: tuple[str, ...]
    signature: str
    changed_at: float


class Inbox:
    """A watched directory.

    New entries and unprocessed groups are examined in every poll. Processed entries are examined in rotation, so in a
    large inbox a file that is overwritten in place is noticed later than one that is added.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self._entries: dict[str, _Entry] = {}
        self._entry_names_by_group: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._pending_groups: dict[tuple[str, str], InputFileGroup] = {}
        self._changed_group_ids: set[tuple[str, str]] = set()
        self._identities: dict[tuple[str, FileState], InstanceIdentity | None] = {}
        self._root_state: FileState | None = None
        self._root_changed_at = 0.0
        self._loose_signature: str | None = None
        self._checks = [self._rotate(self._check_directories), self._rotate(self._scan_entry)]

    def list_pending_groups(self) -> list[InputFileGroup]:
        """Poll the directory, and return the groups that changed since `mark_processed`, settled or not."""
        names = {name for group_id in self._pending_groups for name in self._entry_names_by_group[group_id]}
        for name in sorted(names | self._list_changed_entries()):
            self._scan_entry(name)
        for check in self._checks:
            next(check)
        for group_id in sorted(self._changed_group_ids):
            self._pending_groups.pop(group_id, None)
            if self._entry_names_by_group[group_id]:
                self._pending_groups[group_id] = self._build_group(group_id)
            else:
                del self._entry_names_by_group[group_id]
        self._changed_group_ids.clear()
        if not self._pending_groups:
            self._identities.clear()
        return list(self._pending_groups.values())

    def mark_processed(self, group: InputFileGroup) -> None:
        """Omit a group from the next polls, until it changes."""
        del self._pending_groups[group.name, group.study_key]

    def mark_all_pending(self) -> None:
        """Return every group from the next poll."""
        self._changed_group_ids.update(self._entry_names_by_group)

    def is_unchanged(self, group: InputFileGroup) -> bool:
        """Return whether the files of a pending group are still as they were in the last poll."""
        group_id = (group.name, group.study_key)
        for name in tuple(self._entry_names_by_group[group_id]):
            self._scan_entry(name)
        return group_id not in self._changed_group_ids

    def read_identities(self, group: InputFileGroup) -> dict[Path, InstanceIdentity]:
        """Return the identity of each DICOM file of a pending group. Each header is read once."""
        identities = {path: self._read_identity(path, state, group.name) for path, state in group.files.items()}
        return {Path(path): identity for path, identity in identities.items() if identity}

    def compute_group_key(self, name: str, study_key: str = "") -> str:
        """Return the `key` of the group with this name."""
        return compute_cache_key(str(self.directory), name, study_key)

    def compute_released_signature(self, group: InputFileGroup) -> str:
        """Return the name that version 0.1.0 gave the marker file of these files. It had one group of loose files."""
        if group.name:
            return _compute_released_signature(group.files, group.name)
        if self._loose_signature is None:
            entries = (entry for _, entry in sorted(self._entries.items()) if not entry.group_id[0])
            files = {path: state for entry in entries for path, state in entry.files.items()}
            self._loose_signature = _compute_released_signature(files, _RELEASED_LOOSE_GROUP_NAME)
        return self._loose_signature

    def _read_identity(self, path: str, state: FileState, group_name: str) -> InstanceIdentity | None:
        if (path, state) not in self._identities:
            self._identities[path, state] = read_instance_identity(Path(path), group_name)
        return self._identities[path, state]

    def _list_changed_entries(self) -> set[str]:
        """Return the top-level names that were added, removed or replaced."""
        root_state = get_file_state(self.directory.stat())
        if root_state != self._root_state:
            self._root_changed_at = time.monotonic()
        elif not self._root_changed_at:
            return set()
        elif time.monotonic() - self._root_changed_at > _TIMESTAMP_RESOLUTION_SECONDS:
            self._root_changed_at = 0.0
        with os.scandir(self.directory) as listing:
            inodes = {item.name: item.inode() for item in listing if is_visible_name(item.name)}
        self._root_state = root_state
        names = self._entries.keys() - inodes.keys()
        for name, inode in inodes.items():
            if (entry := self._entries.get(name)) is None:
                entry = self._entries[name] = _Entry()
            if entry.inode != inode or entry.group_id == ("", ""):
                entry.inode = inode
                names.add(name)
        return names

    def _rotate(self, check_entry: Callable[[str], int]) -> Iterator[None]:
        """Check the entries in turn. Yield when a poll's budget is spent, and after each complete round."""
        budget = _STAT_CALLS_PER_POLL
        while True:
            names = deque(self._entries)
            while names:
                while budget <= 0:
                    yield
                    budget += _STAT_CALLS_PER_POLL
                if (name := names.popleft()) in self._entries:
                    budget -= check_entry(name)
            yield
            budget = min(budget, 0) + _STAT_CALLS_PER_POLL

    def _check_directories(self, name: str) -> int:
        """Scan an entry if one of its directories has changed, and return the number of directories."""
        directories = self._entries[name].directories
        try:
            has_changed = any(get_file_state(Path(path).stat()) != state for path, state in directories.items())
        except OSError:
            has_changed = True
        if has_changed:
            self._scan_entry(name)
        return len(directories)

    def _scan_entry(self, name: str) -> int:
        """Update an entry from the file system, and return its approximate cost in stat calls."""
        path = self.directory / name
        previous_entry = self._entries[name]
        entry = _Entry(inode=previous_entry.inode, group_id=previous_entry.group_id)
        self._collect_files(str(path), entry, ())
        is_present = bool(entry.files or entry.errors or entry.directories)
        if entry != previous_entry or entry.group_id == ("", "") or not is_present:
            if previous_entry.files or previous_entry.errors:
                self._entry_names_by_group[previous_entry.group_id].discard(name)
                self._changed_group_ids.add(previous_entry.group_id)
            entry.group_id = self._get_group_id(path, entry)
            if entry.files or entry.errors:
                self._entry_names_by_group[entry.group_id].add(name)
                self._changed_group_ids.add(entry.group_id)
        if is_present:
            self._entries[name] = entry
        else:
            del self._entries[name]
        return 4 + len(entry.files) + 8 * len(entry.directories)

    def _collect_files(self, path: str, entry: _Entry, ancestors: tuple[str, ...]) -> None:
        """Add the tree at `path` to `entry`, following links. `ancestors` are the resolved directories above it."""
        try:
            path_stat = os.stat(path)  # noqa: PTH116  (constructing a Path costs more than the call)
            if stat.S_ISREG(path_stat.st_mode):
                entry.files[path] = get_file_state(path_stat)
                return
            real_path = os.path.realpath(path)
            if not stat.S_ISDIR(path_stat.st_mode):
                raise OSError(0, "it is neither a regular file nor a directory")
            if any(Path(ancestor).is_relative_to(real_path) for ancestor in (str(self.directory), *ancestors)):
                raise OSError(0, "it is a link to a directory that contains it")
            entry.directories[path] = get_file_state(path_stat)
            with os.scandir(path) as listing:
                items = sorted((item for item in listing if is_visible_name(item.name)), key=_get_listing_order)
            for item in items:
                self._collect_files(item.path, entry, (*ancestors, real_path))
        except OSError as error:
            if os.path.lexists(path):  # Otherwise a sender has just moved it.
                reason = "its link target does not exist" if isinstance(error, FileNotFoundError) else error.strerror
                entry.errors.append(f"{Path(path).relative_to(self.directory)} cannot be read: {reason}.")

    def _get_group_id(self, path: Path, entry: _Entry) -> tuple[str, str]:
        name = path.name if entry.directories else VolumeFile.get_volume_name(path)
        if (
            not name
            and (state := entry.files.get(str(path)))
            and (identity := self._read_identity(str(path), state, ""))
        ):
            return "", identity.study_key
        name = name or path.name
        return (match[1] if (match := NUMBERED_CHANNEL.fullmatch(name)) else name), ""

    def _build_group(self, group_id: tuple[str, str]) -> InputFileGroup:
        names = sorted(
            self._entry_names_by_group[group_id], key=lambda name: (bool(self._entries[name].directories), name)
        )
        files = {path: state for name in names for path, state in self._entries[name].files.items()}
        errors = tuple(error for name in names for error in self._entries[name].errors)
        name, study_key = group_id
        return InputFileGroup(
            name=name,
            study_key=study_key,
            key=self.compute_group_key(name, study_key),
            files=files,
            errors=errors,
            signature=compute_cache_key(files, errors),
            changed_at=time.monotonic(),
        )


def _get_listing_order(item: os.DirEntry[str]) -> tuple[bool, str]:
    """Files precede directories, as in `iterate_visible_files`. A case's digest depends on the order of its files."""
    return not item.is_symlink() and item.is_dir(), item.name


def _compute_released_signature(files: dict[str, FileState], name: str) -> str:
    return compute_cache_key([(Path(path).name, *state[:2]) for path, state in files.items()], name)
