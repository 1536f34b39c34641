"""Terminal output: results on standard output, and progress, warnings and errors on standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import TypeVar

import typer
from pydantic_core import to_json
from rich import box
from rich import progress as rich_progress
from rich.console import Console, RenderableType
from rich.table import Column, Table

from shared.runtime.progress import Progress, ignore_progress
from shared.storage.keys import to_stored_dict

Result = TypeVar("Result")
Renderables = Iterable[RenderableType]

_PROGRESS_LOG_INTERVAL_SECONDS = 30

# Names come from users and other sites, so markup is disabled.
_stdout_console = Console(markup=False, emoji=False, highlight=False)
_stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_result(result: Result, render: Callable[[Result], Renderables], as_json: bool) -> None:
    """Print `result` as JSON, or as the text and tables that `render` yields."""
    if _is_secondary_process():
        return
    if as_json:
        typer.echo(to_json(_apply_stored_keys(result)))  # As bytes, since JSON is UTF-8 in any locale.
        return
    for renderable in render(result):
        _stdout_console.print(renderable, soft_wrap=not isinstance(renderable, Table))


def print_message(result: object, message: str, as_json: bool) -> None:
    """Print `result` as JSON, or else the one-line `message`."""
    print_result(result, lambda _: [message], as_json)


def _apply_stored_keys(value: object) -> object:
    """Replace each dataclass in `value` by a dict with its stored keys, which `to_json` alone would ignore."""
    if is_dataclass(value):
        value = to_stored_dict(value)
    if isinstance(value, dict):
        return {key: _apply_stored_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_apply_stored_keys(item) for item in value]
    return value


def build_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table whose cells are the values in `rows`, with control characters escaped."""
    columns = [Column(heading, overflow="fold") for heading in headings]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(escape_control_characters(str(cell)) for cell in row))
    return table


def print_warnings(warnings: Iterable[str]) -> None:
    """Print each warning on one line of standard error."""
    for warning in warnings:
        print_to_stderr(f"Warning: {warning}")


def print_to_stderr(text: str) -> None:
    """Print `text` with its control characters escaped, and without wrapping."""
    _stderr_console.print(escape_control_characters(text), soft_wrap=True)


def exit_on_errors(errors: Sequence[str]) -> None:
    """Print each error on standard error, and exit with status 1 if there is any."""
    for error in errors:
        print_to_stderr(f"Error: {error}")
    if errors:
        raise typer.Exit(1)


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters other than newline, so that a file name cannot inject terminal commands."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1] for character in text
    )


@contextmanager
def create_progress_display() -> Iterator[Progress]:
    """Yield a progress callback that draws bars on a terminal, and otherwise prints a line periodically."""
    if _is_secondary_process():
        yield ignore_progress
        return
    if not sys.stderr.isatty():
        yield _ProgressLogger()
        return
    columns = (
        rich_progress.TextColumn("{task.description:<28}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.TaskProgressColumn(),
        rich_progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with rich_progress.Progress(
        *columns, console=_stderr_console, refresh_per_second=2, redirect_stdout=False
    ) as display:
        task_ids: dict[str, rich_progress.TaskID] = {}

        def update_bar(stage: str, completed_count: int, total_count: int) -> None:
            if stage not in task_ids:
                task_ids.clear()
                task_ids[stage] = display.add_task(stage, total=total_count, completed=completed_count)
            display.update(task_ids[stage], completed=completed_count)

        yield update_bar


def _is_secondary_process() -> bool:
    """Return whether this is a torchrun process other than rank 0, which alone prints results and progress."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"


class _ProgressLogger:
    """A progress callback that prints a line when a stage starts, and then periodically with the time remaining."""

    def __init__(self) -> None:
        self._stage = ""
        self._initial_count = 0
        self._start_time = 0.0
        self._last_print_time = 0.0

    def __call__(self, stage: str, completed_count: int, total_count: int) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage = stage
            self._initial_count = completed_count
            self._start_time = now
            self._last_print_time = now
            print_to_stderr(f"{stage}: {completed_count}/{total_count}")
        elif now - self._last_print_time >= _PROGRESS_LOG_INTERVAL_SECONDS and completed_count > self._initial_count:
            self._last_print_time = now
            seconds_per_unit = (now - self._start_time) / (completed_count - self._initial_count)
            minutes, seconds = divmod(round(seconds_per_unit * (total_count - completed_count)), 60)
            print_to_stderr(f"{stage}: {completed_count}/{total_count}, {minutes}:{seconds:02d} left")
