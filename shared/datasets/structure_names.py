"""Matching of a cohort's segments to structures, by name or code."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable

from shared.io.labels.segments import Segment, normalize_name

Segments = tuple[Segment, ...]

_QUALIFIERS: tuple[Callable[[Segment], str], ...] = (
    lambda segment: segment.modifier.meaning,
    lambda segment: segment.code.meaning,
    lambda segment: segment.description,
)


def resolve_structure_names(
    segment_lists: Iterable[Segments], preferred_names: Collection[str], model_names: Collection[str] = ()
) -> tuple[dict[Segments, list[str]], list[str]]:
    """Name the structure of each segment.

    Args:
        segment_lists: The segments of each label source.
        preferred_names: Names that are declared elsewhere. They are kept, and never merged with each other.
        model_names: The names in segbridge's results. They are separate structures even if they share a code.

    Returns:
        The structure names for each list, which are distinct within it, and a warning for each inference.
    """
    distinct_lists = list(dict.fromkeys(segment_lists))
    qualifiers = _select_qualifiers(distinct_lists)
    names = {segments: _qualify_names(segments, qualifiers) for segments in distinct_lists}
    warnings = [
        f"Segments that share the name {segment.name!r} in one file are separate structures, numbered in file order. "
        f'To merge them, use --label "NAME={segment.name}".'
        for segments in distinct_lists
        for segment, name in zip(segments, names[segments], strict=True)
        if name == f"{segment.name} #1"
    ]
    warnings += _merge_names_by_code(
        names, {*map(normalize_name, preferred_names)}, {*map(normalize_name, model_names)}
    )
    return names, list(dict.fromkeys(warnings))


def _select_qualifiers(segment_lists: list[Segments]) -> dict[str, Callable[[Segment], str]]:
    """Return, for each name that different structures share, the attribute that distinguishes them."""
    groups_by_key: dict[str, list[list[Segment]]] = defaultdict(list)
    for segments in segment_lists:
        groups = defaultdict(list)
        for segment in segments:
            groups[normalize_name(segment.name)].append(segment)
        for key, group in groups.items():
            groups_by_key[key].append(group)
    qualifiers_by_key = {}
    for key, key_groups in groups_by_key.items():
        modifiers = {segment.modifier.identifier for group in key_groups for segment in group} - {""}
        if len(modifiers) > 1:
            qualifiers_by_key[key] = _QUALIFIERS[0]
        elif any(len(group) > 1 for group in key_groups):
            for qualifier in _QUALIFIERS:
                if all(len({*map(qualifier, group)}) == len(group) for group in key_groups):
                    qualifiers_by_key[key] = qualifier
                    break
    return qualifiers_by_key


def _qualify_names(segments: Segments, qualifiers: dict[str, Callable[[Segment], str]]) -> list[str]:
    names = []
    for segment in segments:
        qualifier = qualifiers.get(normalize_name(segment.name))
        names.append(f"{segment.name} {qualifier(segment)}".strip() if qualifier else segment.name)
    keys = [normalize_name(name) for name in names]
    key_counts = Counter(keys)
    return [
        f"{name} #{keys[: index + 1].count(key)}" if key_counts[key] > 1 else name
        for index, (name, key) in enumerate(zip(names, keys, strict=True))
    ]


def _merge_names_by_code(names: dict[Segments, list[str]], preferred_keys: set[str], model_keys: set[str]) -> list[str]:
    """Give one name to all segments with one code, unless the code is shown to cover several structures."""
    names_by_code: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for segments, structure_names in names.items():
        for segment, name in zip(segments, structure_names, strict=True):
            if segment.code.identifier:
                code = (segment.code.identifier, segment.modifier.identifier)
                names_by_code[code].setdefault(normalize_name(name), name)
    warnings = []
    for (identifier, _), synonyms in names_by_code.items():
        if len(synonyms) == 1 or any(len(synonyms.keys() & keys) > 1 for keys in (preferred_keys, model_keys)):
            continue
        if any(len(synonyms.keys() & map(normalize_name, file_names)) > 1 for file_names in names.values()):
            continue
        canonical_name = synonyms[max(synonyms, key=preferred_keys.__contains__)]
        for file_names in names.values():
            file_names[:] = [canonical_name if normalize_name(name) in synonyms else name for name in file_names]
        warnings.append(
            f"The segments {', '.join(map(repr, synonyms.values()))} have the code {identifier}, "
            f"and are read as one structure, {canonical_name!r}."
        )
    return warnings
