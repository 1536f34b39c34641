"""Assignment of one label value to each structure of a cohort, with the user's selection applied."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count

from shared.config.options import LabelSelection
from shared.config.structure import MAX_LABEL_VALUE, StructureCode
from shared.config.validation import MAX_NAME_LENGTH, is_valid_name
from shared.datasets.case import CaseLabels
from shared.datasets.dataset_json import DatasetMetadata
from shared.datasets.structure_codes import collect_segment_codes
from shared.datasets.structure_names import Segments, resolve_structure_names
from shared.errors import InputError
from shared.io.labels.segments import is_placeholder_name, normalize_name, parse_numbered_name
from shared.io.labels.source import LabelSource


@dataclass(frozen=True)
class LabelTable:
    """The structures of a cohort.

    Attributes:
        names: The name of each label value, after any merging.
        selected_names: The names that the user selected, by value. Empty without a selection.
        regions: The label values of each region of dataset.json that has several. Empty with a selection.
        warnings: What was inferred about the identity of segments.
    """

    names: dict[int, str]
    selected_names: dict[int, str]
    regions: dict[str, tuple[int, ...]]
    warnings: tuple[str, ...]
    _stored_values: dict[int, int]
    _segment_values: dict[Segments, list[int]]
    _ignored_value: int | None
    _declared_codes: dict[str, StructureCode]
    _segment_codes: dict[int, StructureCode]

    @classmethod
    def build(
        cls, metadata: DatasetMetadata, sources: Iterable[LabelSource], selection: LabelSelection | None
    ) -> "LabelTable":
        """Build the table. A merged structure takes its first value, and what `selection` omits becomes background."""
        builder = _TableBuilder(metadata, list(sources), selection or {})
        if selection:
            merged_values, selected_names = builder.select_structures()
        else:
            merged_values = builder.merge_region_values()
            selected_names = {}
        ignored_value = None if metadata.ignored_value in merged_values else metadata.ignored_value
        if selected_names and ignored_value:
            merged_values[ignored_value] = ignored_value
        segment_values = {}
        for segments, structure_names in builder.structure_names.items():
            values = [builder.values[normalize_name(name)] for name in structure_names]
            segment_values[segments] = [merged_values.get(value, 0 if selected_names else value) for value in values]
        regions = {
            name: tuple(dict.fromkeys(merged_values.get(value, value) for value in values if value))
            for name, values in metadata.regions.items()
            if len(values) > 1 and not selected_names
        }
        stored_values = {
            value: merged_value for value, merged_value in merged_values.items() if value <= MAX_LABEL_VALUE
        }
        warnings = () if selected_names else tuple(builder.warnings)
        known_keys = {*builder.values, *map(normalize_name, [*metadata.regions, *selected_names.values()])}
        warnings += tuple(
            f"structure_codes in dataset.json has {name!r}, which is not the name of a label. Its code is not used."
            for name in metadata.codes
            if normalize_name(name) not in known_keys and not parse_numbered_name(name)
        )
        return cls(
            selected_names or builder.names,
            selected_names,
            regions,
            warnings,
            stored_values,
            segment_values,
            ignored_value,
            {normalize_name(name): code for name, code in metadata.codes.items()},
            collect_segment_codes(builder.structure_names, segment_values),
        )

    def get_name(self, value: int) -> str:
        """Return the structure name of a label value."""
        return self.names.get(value, f"label_{value}")

    def get_code(self, value: int) -> StructureCode | None:
        """Return the code of a label value: the one that dataset.json gives its name, or else that of its segments."""
        return self._declared_codes.get(normalize_name(self.get_name(value))) or self._segment_codes.get(value)

    def map_source(self, source: LabelSource) -> CaseLabels:
        """Return `source` with the mapping from its segment numbers or stored values to label values."""
        stored_pairs = tuple(self._stored_values.items())
        keeps_unlisted = bool(stored_pairs) and not self.selected_names
        stored_value_labels = CaseLabels(source, stored_pairs or None, keeps_unlisted, self._ignored_value)
        numbers = (segment.number for segment in source.segments)
        pairs = tuple(zip(numbers, self._segment_values[source.segments], strict=True))
        if not source.stores_label_values:
            return CaseLabels(source, tuple(pair for pair in pairs if pair[1]), ignored_value=self._ignored_value)
        map_value = stored_value_labels.build_value_mapper()
        if all(map_value(number) == value for number, value in pairs):
            return stored_value_labels
        return replace(stored_value_labels, values=(*stored_pairs, *pairs), keeps_unlisted=not self.selected_names)


@dataclass(frozen=True)
class _SegmentOccurrence:
    """One segment of a structure. `is_selectable` is whether --label may refer to it by its number."""

    number: int
    name: str
    is_label_value: bool
    is_selectable: bool

    @property
    def is_unnamed_value(self) -> bool:
        """Whether the segment is a value of a label map, with a tool's default name such as Segment_1."""
        return self.is_label_value and is_placeholder_name(self.name) and not parse_numbered_name(self.name)


class _TableBuilder:
    """Assigns `values`, the label value of each structure's normalized name before any merging."""

    def __init__(self, metadata: DatasetMetadata, sources: list[LabelSource], selection: LabelSelection) -> None:
        self._metadata = metadata
        self._selection = {
            name: [parts] if isinstance(parts, int | str) else list(parts) for name, parts in selection.items()
        }
        self._selected_numbers = {
            normalize_name(name): [part for part in parts if isinstance(part, int)]
            for name, parts in self._selection.items()
        }
        self._selection_by_number = {
            number: key for key, numbers in self._selected_numbers.items() for number in numbers
        }
        self._names_by_selected_number: dict[int, str] = {}
        self._has_unnamed_source = any(source.stores_label_values and not source.segments for source in sources)
        self.structure_names, self.warnings = resolve_structure_names(
            (source.segments for source in sources),
            [*metadata.regions, *selection],
            {segment.name for source in sources if source.is_model_output for segment in source.segments},
        )
        self.names = dict(metadata.labels)
        self.values = {normalize_name(name): value for value, name in reversed(metadata.labels.items())}
        if metadata.ignored_value:
            self.values["ignore"] = metadata.ignored_value
        self.values |= {key: numbers[0] for key, numbers in self._selected_numbers.items() if numbers}

        self._occurrences: dict[str, list[_SegmentOccurrence]] = defaultdict(list)
        self._keys_by_alias: dict[str, dict[str, None]] = defaultdict(dict)
        for occurrence in self._collect_occurrences(sources):
            self._occurrences[normalize_name(occurrence.name)].append(occurrence)
        for key, occurrences in self._occurrences.items():
            if key not in self.values:
                self.values[key] = self._assign_value(occurrences)
                self.names.setdefault(self.values[key], occurrences[0].name)

    def merge_region_values(self) -> dict[int, int]:
        """Return the values that no region distinguishes from a lower one, each with that lower value."""
        first_values = {name: value for value, name in reversed(self._metadata.labels.items())}
        return {
            value: first_values[name] for value, name in self._metadata.labels.items() if value != first_values[name]
        }

    def select_structures(self) -> tuple[dict[int, int], dict[int, str]]:
        """Return the merged value of each selected value, and the name of each merged value."""
        merged_values: dict[int, int] = {}
        selected_names: dict[int, str] = {}
        for name, parts in self._selection.items():
            values = [value for part in parts for value in self._resolve_part(part)]
            if not is_valid_name(name):
                raise InputError(f"The --label name {name!r} must be 1 to {MAX_NAME_LENGTH} printable characters.")
            if not values:
                raise InputError(f"The label {name!r} has no values, expected at least one: --label NAME=VALUE.")
            if reused_values := sorted(merged_values.keys() & values):
                other_name = selected_names[merged_values[reused_values[0]]]
                raise InputError(
                    f"The labels {other_name!r} and {name!r} both select the value {reused_values[0]}. "
                    "Give each value to one --label."
                )
            first_value = next((value for value in values if value <= MAX_LABEL_VALUE), None)
            if first_value is None:
                raise InputError(self._describe_unknown_value(str(parts[0])))
            merged_values |= dict.fromkeys(values, first_value)
            selected_names[first_value] = name
        for value, name in selected_names.items():
            if self._is_merged_structure(name):
                merged_values.setdefault(self.values[normalize_name(name)], value)
        return merged_values, selected_names

    def _collect_occurrences(self, sources: list[LabelSource]) -> list[_SegmentOccurrence]:
        occurrences = []
        for segments, stores_label_values in dict.fromkeys(
            (source.segments, source.stores_label_values) for source in sources
        ):
            pairs = list(zip(segments, self.structure_names[segments], strict=True))
            # With --label liver=6, a file whose liver is segment 1 is not numbered as the option is.
            is_selectable = all(
                segment.number in (self._selected_numbers.get(normalize_name(name)) or [segment.number])
                for segment, name in pairs
            )
            for segment, name in pairs:
                occurrences.append(_SegmentOccurrence(segment.number, name, stores_label_values, is_selectable))
                for alias in (name, segment.name, segment.label):
                    self._keys_by_alias[normalize_name(alias)][normalize_name(name)] = None
        # label_VALUE has a fixed value, so it comes first. An unnamed value adopts a name, so it comes last.
        return sorted(
            occurrences,
            key=lambda occurrence: (
                not parse_numbered_name(occurrence.name),
                occurrence.is_unnamed_value,
                occurrence.number,
                occurrence.name,
            ),
        )

    def _assign_value(self, occurrences: list[_SegmentOccurrence]) -> int:
        first_occurrence = occurrences[0]
        if value := parse_numbered_name(first_occurrence.name):
            return value
        if first_occurrence.is_unnamed_value and self._is_stored_as(first_occurrence.number, occurrences):
            return first_occurrence.number
        if selected_number := self._find_selected_number(occurrences):
            return selected_number
        used_values = {*self.values.values(), *self.names, *self._selection_by_number}
        if all(occurrence.number == first_occurrence.number for occurrence in occurrences):
            is_label_value = any(occurrence.is_label_value for occurrence in occurrences)
            is_declared = first_occurrence.number in self._metadata.labels and not self._is_claimed_by_name(
                first_occurrence.number
            )
            if is_declared and is_placeholder_name(first_occurrence.name):
                return first_occurrence.number
            # A label map's own numbering applies to label maps without names, unless another file contradicts it.
            if is_label_value and first_occurrence.number not in used_values:
                return first_occurrence.number
            if is_declared and self._is_synonym_of_declared_label(occurrences):
                return first_occurrence.number
        if not self._has_unnamed_source:
            start = first_occurrence.number if 0 < first_occurrence.number < MAX_LABEL_VALUE // 2 else 1
            return next(value for value in count(start) if value not in used_values)
        if not self._selection:
            raise InputError(self._describe_unknown_value(first_occurrence.name))
        # No label map can store this value, so it selects the segment alone.
        return max([MAX_LABEL_VALUE, *used_values]) + 1

    def _is_stored_as(self, value: int, occurrences: list[_SegmentOccurrence]) -> bool:
        """Return whether label maps store `occurrences`, and every structure already assigned `value`, as `value`."""
        assigned_keys = [key for key in self._occurrences if self.values.get(key) == value]
        groups = [occurrences, *(self._occurrences[key] for key in assigned_keys)]
        return all(occurrence.is_label_value and occurrence.number == value for group in groups for occurrence in group)

    def _is_synonym_of_declared_label(self, occurrences: list[_SegmentOccurrence]) -> bool:
        """Return whether a name that dataset.json lacks is matched by value to the label maps without names.

        A model may call value 2 "tumor" where the references' dataset.json calls it "cancer". The value decides only
        if no name contradicts it, and --label does not refer to the name.
        """
        key = normalize_name(occurrences[0].name)
        selected_parts = (part for name, parts in self._selection.items() for part in (name, *parts))
        if not self._has_unnamed_source or key in (normalize_name(str(part)) for part in selected_parts):
            return False
        assigned_keys = self._occurrences.keys() & self.values.keys()
        return all(occurrence.is_label_value for occurrence in occurrences) and all(
            self.values[other_key] != occurrences[0].number and self._is_stored_as(self.values[other_key], [])
            for other_key in assigned_keys
        )

    def _find_selected_number(self, occurrences: list[_SegmentOccurrence]) -> int | None:
        """Return the number by which --label selects this structure, if it does."""
        numbers = sorted(
            {
                occurrence.number
                for occurrence in occurrences
                if occurrence.is_selectable and not self._is_claimed_by_name(occurrence.number)
            }
        )
        if len({self._selection_by_number.get(number) for number in numbers}) > 1:
            raise InputError(
                f"--label selects segments by number, but {occurrences[0].name!r} has the numbers "
                f"{', '.join(map(str, numbers))} in different files. Select by name: --label NAME=SEGMENT[,SEGMENT]."
            )
        if not numbers or numbers[0] not in self._selection_by_number:
            return None
        other_name = self._names_by_selected_number.setdefault(numbers[0], occurrences[0].name)
        if other_name != occurrences[0].name:
            raise InputError(
                f"--label selects segment {numbers[0]}, which is {other_name!r} in one file and "
                f"{occurrences[0].name!r} in another. Select by name: --label NAME=SEGMENT[,SEGMENT]."
            )
        return numbers[0]

    def _is_claimed_by_name(self, number: int) -> bool:
        """Return whether dataset.json gives this value to a structure that a segment is named after."""
        return number in self._metadata.labels and normalize_name(self._metadata.labels[number]) in self._occurrences

    def _resolve_part(self, part: int | str) -> list[int]:
        if isinstance(part, int):
            values = [part] if part <= MAX_LABEL_VALUE else []
        else:
            key = normalize_name(part)
            regions = (region for name, region in self._metadata.regions.items() if normalize_name(name) == key)
            region = self._metadata.regions.get(part) or next(regions, ())
            values = [*region, *(self.values[alias] for alias in self._keys_by_alias.get(key, ()))]
        if not values or min(values) < 1:
            known_names = [*self._metadata.regions, *(group[0].name for group in self._occurrences.values())]
            name_list = f": {', '.join(dict.fromkeys(known_names))}" if known_names else ""
            raise InputError(
                f"{part!r} is not a label: give a value from 1 to {MAX_LABEL_VALUE}, "
                f"or a name that the data has{name_list}."
            )
        return values

    def _is_merged_structure(self, name: str) -> bool:
        """Return whether segments have a selected `name` in place of its parts, as in a model's results."""
        key = normalize_name(name)
        part_keys = {normalize_name(part) for part in self._selection[name] if isinstance(part, str)}
        key_sets = ({*map(normalize_name, names)} for names in self.structure_names.values())
        return key in self._occurrences and not any(key in keys and keys & part_keys for keys in key_sets)

    @staticmethod
    def _describe_unknown_value(name: str) -> str:
        return (
            f"The label value of the segment {name!r} is unknown, and the other label maps do not name their values. "
            f'Name it in dataset.json, or with --label "{name}=VALUE".'
        )
