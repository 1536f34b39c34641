"""Merging and splitting series whose SeriesInstanceUID does not identify one volume."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from shared.io.dicom.classification import FrameRecord

Key = TypeVar("Key", bound=Hashable)

_MIN_STACK_SLICE_COUNT = 3
_ORIENTATION_TOLERANCE = 0.01
_MAX_REFERENCE_IMAGE_COUNT = 2
# The attributes common to a volume with a SeriesInstanceUID per slice, and the minimum slice count.
# Without a common SeriesNumber, a few parallel single-slice series are separate acquisitions.
_MERGE_RULES: tuple[tuple[Callable[[FrameRecord], Hashable], int], ...] = (
    (lambda frame: (frame.directory, frame.patient_key or frame.study_uid, frame.series_number), 2),
    (lambda frame: (frame.study_uid, frame.patient_key, frame.series_number), _MIN_STACK_SLICE_COUNT),
    (lambda frame: (frame.directory, frame.study_uid, frame.patient_key), 8),
)


def group_frames(frames: Iterable[FrameRecord], get_key: Callable[[FrameRecord], Key]) -> dict[Key, list[FrameRecord]]:
    """Group `frames` by key, preserving their order."""
    groups = defaultdict(list)
    for frame in frames:
        groups[get_key(frame)].append(frame)
    return groups


def _count_positions(frames: Iterable[FrameRecord]) -> int:
    """Return the number of distinct slice positions."""
    return len({frame.position for frame in frames})


def is_stack(frames: Sequence[FrameRecord]) -> bool:
    """Return whether `frames` have one orientation and at least three positions."""
    return _count_positions(frames) >= _MIN_STACK_SLICE_COUNT and len(_group_by_orientation(frames)) == 1


def find_merged_series_uids(frames: Sequence[FrameRecord]) -> dict[str, str]:
    """Map the UID of each single-slice series that is part of a stack to the UID of the stack's first file."""
    series = group_frames(frames, lambda frame: frame.series_uid).values()
    candidates = [group[0] for group in series if _count_positions(group) == 1 and group[0].position]
    merged_uids: dict[str, str] = {}
    for get_key, min_slice_count in _MERGE_RULES:
        groups = defaultdict(list)
        for frame in candidates:
            if frame.series_uid not in merged_uids:
                groups[get_key(frame), frame.modality, frame.series_description].append(frame)
        for group in groups.values():
            for stack in _group_by_orientation(group):
                if _count_positions(stack) >= min_slice_count:
                    merged_uids.update({frame.series_uid: stack[0].series_uid for frame in stack})
    return merged_uids


def separate_reference_images(frames: list[FrameRecord]) -> tuple[list[FrameRecord], list[FrameRecord]]:
    """Return the frames of a series' dominant stack, and the few in other orientations, such as a reformat's scout.

    If no stack is dominant, all frames are returned as the stack, and reading them reports their orientations.
    """
    stack, *other_groups = sorted(_group_by_orientation(frames), key=len, reverse=True)
    reference_images = [frame for group in other_groups for frame in group]
    is_dominant = _count_positions(stack) >= _MIN_STACK_SLICE_COUNT * len(reference_images)
    if is_dominant and all(_count_positions(group) <= _MAX_REFERENCE_IMAGE_COUNT for group in other_groups):
        return stack, reference_images
    return frames, []


def split_volumes(frames: list[FrameRecord]) -> dict[str, list[FrameRecord]]:
    """Split frames by echo time and component where those differ at one position. Keys are case name suffixes."""
    variants = {(frame.position, frame.echo_time, frame.component) for frame in frames}
    if max(Counter(position for position, *_ in variants).values()) == 1:
        return {"": frames}
    echo_times = sorted({frame.echo_time for frame in frames})
    has_components = len({frame.component for frame in frames}) > 1

    def build_suffix(frame: FrameRecord) -> str:
        echo = f"e{echo_times.index(frame.echo_time) + 1}" if len(echo_times) > 1 else ""
        return echo + (f"_{frame.component or 'other'}" if has_components else "")

    return group_frames(frames, build_suffix)


def _group_by_orientation(frames: Iterable[FrameRecord]) -> list[list[FrameRecord]]:
    groups: list[list[FrameRecord]] = []
    for frame in frames:
        for group in groups:
            cosine_pairs = zip(frame.orientation, group[0].orientation, strict=False)
            if all(abs(first - second) < _ORIENTATION_TOLERANCE for first, second in cosine_pairs):
                group.append(frame)
                break
        else:
            groups.append([frame])
    return groups
