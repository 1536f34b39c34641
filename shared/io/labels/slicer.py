"""3D Slicer segmentations (.seg.nrrd): named segments in one or more layers, often cropped to their extent."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from shared.errors import InputError
from shared.io.formats import itk
from shared.io.labels.grids import locate_mask
from shared.io.labels.segments import Code, Segment, SegmentMask
from shared.io.labels.source import LabelSource
from shared.io.scan import Geometry
from shared.io.validation import translate_read_errors
from shared.io.volume_file import VolumeFile

_SEGMENT_FIELD = re.compile(r"Segment(\d+)_(\w+):=(.*)")
_TERMINOLOGY = re.compile(r"TerminologyEntry:([^|]*)")
_MAX_LINE_BYTES = 1 << 16


@dataclass(frozen=True, kw_only=True)
class SlicerSegmentation(LabelSource):
    """A segmentation file.

    Attributes:
        locations: The layer index and voxel value of each segment. The value None stands for any but 0.
    """

    locations: tuple[tuple[int, int | None], ...]

    @property
    def stores_label_values(self) -> bool:
        """Whether all segments are in layer 0, with their numbers as voxel values."""
        return self.locations == tuple((0, segment.number) for segment in self.segments)

    def read_masks(self, geometry: Geometry, numbers: Collection[int]) -> Iterator[SegmentMask]:
        """Yield one mask for each selected segment that is not empty."""
        with translate_read_errors(self.display_name), itk.open_channels(self.files[0]) as (layers, stored_geometry):
            for segment, (layer_index, value) in zip(self.segments, self.locations, strict=True):
                if segment.number not in numbers:
                    continue
                if layer_index >= len(layers):
                    raise InputError(
                        f"the segment {segment.name!r} is in layer {layer_index}, but the file has {len(layers)} "
                        "layer(s), numbered from 0. Save it again from 3D Slicer."
                    )
                layer = layers[layer_index]
                is_inside = layer != 0 if value is None else layer == value
                if mask := locate_mask(segment.number, is_inside, stored_geometry, geometry):
                    yield mask

    def read_geometries(self) -> list[Geometry]:
        """Return the stored grid, which may be a crop of the scan's."""
        with translate_read_errors(self.display_name), itk.open_channels(self.files[0]) as (_, geometry):
            return [geometry]


def parse_slicer_segmentation(path: Path) -> SlicerSegmentation | None:
    """Return the segmentation that the NRRD header at `path` describes, or None if it has no segment fields."""
    fields_by_segment: dict[int, dict[str, str]] = defaultdict(dict)
    has_layers = False
    for line in _read_header_lines(path):
        has_layers |= line.replace(" ", "") == "dimension:4"
        if match := _SEGMENT_FIELD.fullmatch(line):
            fields_by_segment[int(match[1])][match[2]] = match[3].replace("\\\\", "\\").strip()
    volume = VolumeFile.from_path(path)
    if volume is None or not fields_by_segment:
        return None
    segment_fields = [fields_by_segment[index] for index in sorted(fields_by_segment)]
    locations = _parse_locations(segment_fields, has_layers=has_layers)
    numbers = [value or 1 for _, value in locations]
    if len(set(numbers)) < len(numbers):  # Values are unique only within a layer.
        numbers = list(range(1, len(numbers) + 1))
    segments = tuple(map(_parse_segment, numbers, segment_fields))
    return SlicerSegmentation(name=volume.name, files=volume.files, segments=segments, locations=locations)


def _read_header_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as stream:
        if stream.readline(_MAX_LINE_BYTES).startswith(b"NRRD"):
            while line := stream.readline(_MAX_LINE_BYTES).rstrip(b"\r\n"):
                yield line.decode(errors="backslashreplace")


def _parse_locations(segment_fields: list[dict[str, str]], *, has_layers: bool) -> tuple[tuple[int, int | None], ...]:
    """Return each segment's layer and value. Before 4.11, Slicer wrote a layer per segment, and neither field."""
    has_values = any(fields.get("LabelValue") for fields in segment_fields)
    layer_indices = [
        int(fields.get("Layer") or (index if has_layers and not has_values else 0))
        for index, fields in enumerate(segment_fields)
    ]
    locations = []
    for index, (fields, layer_index) in enumerate(zip(segment_fields, layer_indices, strict=True)):
        default_value = layer_indices[: index + 1].count(layer_index) if layer_indices.count(layer_index) > 1 else None
        locations.append((layer_index, int(fields["LabelValue"]) if fields.get("LabelValue") else default_value))
    return tuple(locations)


def _parse_segment(number: int, fields: dict[str, str]) -> Segment:
    # An entry is context~category~type~type modifier~anatomic context~region~region modifier.
    terminology = _TERMINOLOGY.search(fields.get("Tags", ""))
    parts = terminology[1].split("~") if terminology else []
    code_text, modifier_text = [*parts[2:], "", ""][:2]
    code = Code(*code_text.split("^")[:3])
    modifier = Code(*modifier_text.split("^")[:3])
    return Segment(number, fields.get("Name", ""), code, modifier)
