"""Apply the `[series]` rules of site.toml. Reasons appear in events, so they never quote free text from a header."""

import re
from collections.abc import Sequence

from pydicom import Dataset

from protocol.site.settings import SeriesRules
from shared.io.dicom.frames import get_values

_MAX_CODE_LENGTH = 16


def find_series_rejection(headers: Sequence[Dataset], rules: SeriesRules) -> str | None:
    """Return why the series with these instance `headers` fails `rules`, or None if it meets them all.

    A localizer image inside a series of slices, which many scanners add to a reformat, is ignored.
    """
    headers = [header for header in headers if "LOCALIZER" not in _get_codes(header, "ImageType")] or headers
    for header in headers:
        if reason := find_attribute_rejection(header, rules) or _find_image_type_rejection(header, rules):
            return reason
    slice_count = sum(int(header.get("NumberOfFrames") or 1) for header in headers)
    if rules.min_slices and slice_count < rules.min_slices:
        return f"it has {slice_count} slice(s), and series.min_slices is {rules.min_slices}"
    if rules.max_slices and slice_count > rules.max_slices:
        return f"it has {slice_count} slices, and series.max_slices is {rules.max_slices}"
    return None


def find_attribute_rejection(header: Dataset, rules: SeriesRules) -> str | None:
    """Apply only the rules on series-level attributes: Modality, BodyPartExamined and SeriesDescription."""
    for keyword, key, expected_codes in (
        ("Modality", "modalities", rules.modalities),
        ("BodyPartExamined", "body_parts", rules.body_parts),
    ):
        codes = _get_codes(header, keyword)
        if expected_codes and set(codes).isdisjoint(expected_codes):
            actual = repr(codes[0][:_MAX_CODE_LENGTH]) if codes else "empty"
            return f"its {keyword} is {actual}, and series.{key} is {list(expected_codes)}"
    description = "\\".join(map(str, get_values(header.get("SeriesDescription"))))
    if rules.description and not re.search(rules.description, description, re.IGNORECASE):
        return f"its SeriesDescription does not match series.description, {rules.description!r}"
    if rules.exclude_description and re.search(rules.exclude_description, description, re.IGNORECASE):
        return f"its SeriesDescription matches series.exclude_description, {rules.exclude_description!r}"
    return None


def _find_image_type_rejection(header: Dataset, rules: SeriesRules) -> str | None:
    image_types = _get_codes(header, "ImageType")
    if missing_types := [code for code in rules.image_types if code not in image_types]:
        return f"its ImageType lacks {missing_types}, which series.image_types requires"
    if excluded_types := [code for code in rules.exclude_image_types if code in image_types]:
        return f"its ImageType has {excluded_types}, which series.exclude_image_types excludes"
    return None


def _get_codes(header: Dataset, keyword: str) -> list[str]:
    return [str(value).strip().upper() for value in get_values(header.get(keyword))]
