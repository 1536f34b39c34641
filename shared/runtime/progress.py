"""The callback through which library code reports progress without printing."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

Item = TypeVar("Item")

Progress = Callable[[str, int, int], None]
"""Called with a stage's label, the number of completed units and the total number of units."""


def ignore_progress(stage: str, completed_count: int, total_count: int) -> None:
    """Discard a progress report."""


def track_progress(items: Collection[Item], stage: str, progress: Progress) -> Iterator[Item]:
    """Yield `items`, and call `progress` before each item and after the last."""
    for completed_count, item in enumerate(items):
        progress(stage, completed_count, len(items))
        yield item
    if len(items):
        progress(stage, len(items), len(items))
