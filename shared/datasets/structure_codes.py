"""The codes that a cohort's SEG, RTSTRUCT and Slicer files give to its structures."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from shared.config.structure import StructureCode
from shared.datasets.structure_names import Segments
from shared.io.labels.segments import Segment, normalize_name
from shared.io.labels.terminology import LATERALITY_CODES

_LATERALITY_BY_IDENTIFIER = {code.identifier: laterality for laterality, code in LATERALITY_CODES.items()}


def collect_segment_codes(
    structure_names: Mapping[Segments, list[str]], label_values: Mapping[Segments, list[int]]
) -> dict[int, StructureCode]:
    """Return the code of each label value whose segments agree on one that no other label value has.

    Args:
        structure_names: For each list of segments, the structure name of each segment before any merging.
        label_values: The same for the label values after merging. 0 is the background.
    """
    codes_by_value: dict[int, dict[str, list[StructureCode]]] = defaultdict(lambda: defaultdict(list))
    for segments, names in structure_names.items():
        for segment, name, value in zip(segments, names, label_values[segments], strict=True):
            code = _convert_code(segment)
            codes_by_value[value][normalize_name(name)] += [code] if code else []
    merged_codes = {}
    for value, codes_by_name in codes_by_value.items():
        codes = [code for name_codes in codes_by_name.values() for code in name_codes]
        if value and all(codes_by_name.values()) and len({(code.scheme, code.value) for code in codes}) == 1:
            has_one_side = len({code.laterality for code in codes}) == 1
            merged_codes[value] = codes[0] if has_one_side else replace(codes[0], laterality=None)
    counts = Counter((code.scheme, code.value, code.laterality) for code in merged_codes.values())
    return {
        value: code for value, code in merged_codes.items() if counts[code.scheme, code.value, code.laterality] == 1
    }


def _convert_code(segment: Segment) -> StructureCode | None:
    """Return the segment's code with retired SNOMED identifiers replaced, or None if it is generic or invalid."""
    identifier = segment.code.identifier
    if not identifier:
        return None
    scheme = segment.code.scheme
    value = segment.code.value
    if identifier.startswith("SCT:") and identifier.removeprefix("SCT:").isdecimal():
        scheme, value = identifier.split(":")
    laterality = _LATERALITY_BY_IDENTIFIER.get(segment.modifier.identifier)
    try:
        return StructureCode(scheme, value, segment.code.meaning, laterality)
    except ValueError:
        return None
