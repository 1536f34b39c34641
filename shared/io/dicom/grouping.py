"""Grouping DICOM files into series by their headers, regardless of their names and directories."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydicom.uid import MediaStorageDirectoryStorage

from shared.errors import InputError
from shared.io.dicom.classification import FrameRecord, build_frame_records, find_skip_reason
from shared.io.dicom.frames import open_dicom
from shared.io.dicom.label_objects import is_label_object, parse_label_object
from shared.io.dicom.series import DicomSeries
from shared.io.dicom.splitting import (
    find_merged_series_uids,
    group_frames,
    is_stack,
    separate_reference_images,
    split_volumes,
)
from shared.io.labels.source import LabelSource
from shared.io.validation import translate_read_errors
from shared.storage.digests import compute_cache_key


@dataclass
class GroupedFiles:
    """The contents of a set of DICOM files.

    Attributes:
        series: The scans.
        label_sources: The SEG and RTSTRUCT objects.
        skipped: A message for each directory and reason that files were skipped for.
        problems: An error message for each file that cannot be read.
    """

    series: list[DicomSeries] = field(default_factory=list)
    label_sources: list[LabelSource] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Volume:
    """The frames of one case, with its name and the suffix that distinguishes it from others of that name."""

    frames: list[FrameRecord]
    name: str
    suffix: str


def group_files(paths: Iterable[Path], root: Path) -> GroupedFiles:
    """Group `paths` into series and label sources, reading only their headers.

    Each series is named after its first-level directory under `root`, and numbered if that directory has several.
    """
    grouped = GroupedFiles()
    skip_counts = Counter[tuple[str, str]]()
    frames: list[FrameRecord] = []

    def skip_image(path: Path | str, reason: str) -> None:
        skip_counts[str(Path(path).relative_to(root).parent), reason] += 1

    for path in paths:
        relative_path = path.relative_to(root)
        directory = relative_path.parts[0] if len(relative_path.parts) > 1 else ""
        try:
            with translate_read_errors(str(relative_path)):
                header = open_dicom(path, with_pixels=False)
                if header.file_meta.get("MediaStorageSOPClassUID") == MediaStorageDirectoryStorage:
                    continue
                if is_label_object(header):
                    name = directory or re.sub(r"(\.seg|\.rtstruct)?\.dcm$", "", path.name, flags=re.IGNORECASE)
                    grouped.label_sources.append(parse_label_object(header, path, name))
                elif reason := find_skip_reason(header):
                    skip_image(path, reason)
                else:
                    frames += build_frame_records(header, str(path), directory)
        except InputError as error:
            grouped.problems.append(str(error))

    volumes = _collect_stacks([frame for frame in frames if frame.position], root.resolve().name, skip_image)
    radiographs = [frame for frame in frames if not frame.position]
    if volumes:
        for frame in radiographs:
            skip_image(frame.path, "a radiograph among volumes")
    grouped.series = _name_series(volumes or _collect_radiographs(radiographs))
    for (parent, reason), file_count in skip_counts.items():
        grouped.skipped.append(f"{file_count} DICOM file(s) in {parent}: {reason}")
    return grouped


def _collect_stacks(frames: list[FrameRecord], root_name: str, skip_image: Callable[[str, str], None]) -> list[_Volume]:
    merged_uids = find_merged_series_uids(frames)
    groups = group_frames(
        frames,
        lambda frame: (
            merged_uids.get(frame.series_uid, frame.series_uid),
            frame.echo_number,
            frame.is_capture,
            frame.patient_key,
        ),
    )
    stacks = []
    for (uid, echo_number, is_capture, _), group in groups.items():
        for directory, series_frames in _merge_directories(group).items():
            stack, reference_images = separate_reference_images(series_frames)
            if is_capture and not is_stack(stack):
                for frame in series_frames:
                    skip_image(frame.path, "a screenshot or another secondary capture")
                continue
            for frame in reference_images:
                skip_image(frame.path, "an image in another orientation than its series")
            stacks.append((uid, echo_number, directory or root_name, stack))
    echo_counts = Counter(uid for uid, _ in {(uid, echo_number) for uid, echo_number, *_ in stacks})
    volumes = []
    for uid, echo_number, name, stack in stacks:
        suffix = f"_s{stack[0].series_number}" + (f"e{echo_number}" if echo_counts[uid] > 1 else "")
        volumes += [_Volume(part, name, suffix + variant) for variant, part in split_volumes(stack).items()]
    return volumes


def _collect_radiographs(frames: list[FrameRecord]) -> list[_Volume]:
    """Return a case for each radiograph. One in the root directory is named after its file, as a PNG is."""
    volumes = []
    for group in group_frames(frames, lambda frame: (frame.directory, frame.series_uid)).values():
        for number, frame in enumerate(group, start=1):
            name = frame.directory or re.sub(r"\.(dcm|dicom)$", "", Path(frame.path).name, flags=re.IGNORECASE)
            image_suffix = f"i{number}" if len(group) > 1 else ""
            volumes.append(_Volume([frame], name, f"_s{frame.series_number}{image_suffix}"))
    return volumes


def _merge_directories(frames: list[FrameRecord]) -> dict[str, list[FrameRecord]]:
    """Merge the directories of one patient's series, unless they hold copies of the same slices."""
    parts = group_frames(frames, lambda frame: frame.directory)
    lowest_positions = {min(frame.position for frame in part) for part in parts.values()}
    if len(lowest_positions) < len(parts) or len({part[0].patient_key for part in parts.values()}) > 1:
        return parts
    return {os.path.commonpath(list(parts)): [frame for part in parts.values() for frame in part]}


def _name_series(volumes: list[_Volume]) -> list[DicomSeries]:
    name_counts = Counter(volume.name for volume in volumes)
    # A header's text becomes part of a file name, so only word characters are kept.
    long_names = [volume.name + re.sub(r"\W", "", volume.suffix) for volume in volumes]
    long_name_counts = Counter(long_names)
    series = []
    for volume, long_name in zip(volumes, long_names, strict=True):
        if long_name_counts[long_name] > 1:
            long_name += f"x{compute_cache_key(volume.frames[0].series_uid)[:6]}"
        series.append(_build_series(volume.frames, volume.name if name_counts[volume.name] == 1 else long_name))
    return series


def _build_series(frames: list[FrameRecord], name: str) -> DicomSeries:
    files = group_frames(frames, lambda frame: frame.path)
    has_all_frames = all(len(group) == group[0].frame_count for group in files.values())
    frame_indices = tuple(tuple(frame.index for frame in group) for group in files.values())
    return DicomSeries(
        name=name,
        paths=tuple(files),
        uid=frames[0].series_uid,
        patient_key=frames[0].patient_key,
        modality=frames[0].modality,
        frame_indices=None if has_all_frames else frame_indices,
        is_radiograph=not frames[0].position,
        decoding_revision=int(any(frame.has_value_transform for frame in frames)),
    )
