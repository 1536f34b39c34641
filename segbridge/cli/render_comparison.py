"""The text output of `analyse compare`."""

from __future__ import annotations

from statistics import fmean
from typing import TYPE_CHECKING

from segbridge.cli.terminal import Renderables, build_table, escape_control_characters

if TYPE_CHECKING:
    from segbridge.inspection.comparison import Comparison


def render_comparison(comparison: Comparison) -> Renderables:
    """Yield one table for each pair of directories. With more than one pair, it includes the adjusted p-values."""
    has_several_pairs = len(comparison.pairs) > 1
    headings = ("structure", "cases", "Dice, first", "Dice, second", "p", "adjusted p")
    column_count = len(headings) if has_several_pairs else len(headings) - 1
    for pair in comparison.pairs:
        if has_several_pairs:
            first, second = comparison.directories[pair.first_index], comparison.directories[pair.second_index]
            yield escape_control_characters(f"First: {first}. Second: {second}.")
        rows = [
            (
                name,
                len(dice.first),
                f"{fmean(dice.first):.1f}",
                f"{fmean(dice.second):.1f}",
                f"{dice.p_value:.2g}",
                f"{dice.adjusted_p_value:.2g}",
            )[:column_count]
            for name, dice in (*pair.structures.items(), ("mean", pair.mean))
        ]
        yield build_table(headings[:column_count], rows)
    yield "p is from a two-sided paired Wilcoxon test. With fewer than six cases it cannot fall below 0.05."
    if has_several_pairs:
        yield (
            f"The adjusted p has Holm's correction: for {len(comparison.pairs)} tests of the mean, "
            f"and separately for {len(comparison.pairs) * len(comparison.structures)} tests of structures."
        )
