"""Markdown formatting of benchmark results."""

from collections.abc import Iterable, Sequence


def format_row(cells: Sequence[object]) -> str:
    """Return one Markdown table row, with a trailing newline."""
    return f"| {' | '.join(map(str, cells))} |\n"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> str:
    """Return a Markdown table. With no rows, return the header so that the caller can stream rows after it."""
    separator = ["---"] * len(headings)
    return "".join(map(format_row, (headings, separator, *rows)))
