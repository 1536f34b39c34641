"""The labels of a case that has a file for each structure."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from shared.errors import InputError
from shared.io.labels.segments import Segment, SegmentMask, is_placeholder_name, normalize_name
from shared.io.labels.source import LabelSource
from shared.io.scan import Geometry


@dataclass(frozen=True, kw_only=True)
class LabelFileGroup(LabelSource):
    """Several sources, whose segments are numbered consecutively from 1."""

    members: tuple[LabelSource, ...]

    @classmethod
    def from_sources(cls, name: str, sources: Sequence[tuple[LabelSource, str]]) -> "LabelFileGroup":
        """Combine sources, each given with the structure name that its path implies, or an empty string.

        Raises:
            InputError: Two sources hold one structure, or one is a label map without names.
        """
        members = tuple(_apply_structure_name(source, structure_name) for source, structure_name in sources)
        members_by_structure: dict[tuple[str, str], LabelSource] = {}
        for member in members:
            if not member.segments:
                other = next(other for other in members if other is not member)
                raise InputError(f"{member.display_name} and {other.display_name} both label it. Remove one.")
            for segment in member.segments:
                first_member = members_by_structure.setdefault(
                    (normalize_name(segment.name), segment.modifier.identifier), member
                )
                if first_member is not member:
                    raise InputError(
                        f"{first_member.display_name} and {member.display_name} both label its {segment.name!r}. "
                        "Remove or rename one."
                    )
        segments = (segment for member in members for segment in member.segments)
        return cls(
            name=name,
            files=tuple(path for member in members for path in member.files),
            segments=tuple(replace(segment, number=number) for number, segment in enumerate(segments, start=1)),
            series_uid=max(member.series_uid for member in members),
            is_model_output=all(member.is_model_output for member in members),
            members=members,
        )

    @property
    def uses_acquired_slices(self) -> bool:
        """Whether every member does."""
        return all(member.uses_acquired_slices for member in self.members)

    def read_masks(self, geometry: Geometry, numbers: Collection[int]) -> Iterator[SegmentMask]:
        """Yield the members' masks under the group's segment numbers."""
        group_numbers = (segment.number for segment in self.segments)
        for member in self.members:
            renumbering = {segment.number: next(group_numbers) for segment in member.segments}
            selected = {number for number, group_number in renumbering.items() if group_number in numbers}
            if not selected:
                continue
            if geometry.slice_stack and member.uses_acquired_slices != self.uses_acquired_slices:
                raise InputError(
                    f"{member.display_name} lies on the tilted or unevenly spaced slices of its series, "
                    "and other label files on a regular grid. Export all structures of this case in one format."
                )
            for mask in member.read_masks(geometry, selected):
                yield replace(mask, number=renumbering[mask.number])

    def read_geometries(self) -> list[Geometry]:
        """Return the grids of all members."""
        return [geometry for member in self.members for geometry in member.read_geometries()]


def _apply_structure_name(source: LabelSource, structure_name: str) -> LabelSource:
    """Name the source's only segment after its file, unless the file gives it a name."""
    first, *other_segments = source.segments or (Segment(1, ""),)
    if other_segments or not structure_name or not is_placeholder_name(first.name):
        return source
    return replace(source, segments=(replace(first, label=structure_name),))
