"""Corrections to the plain-text `--help` of Typer 0.20, the newest version that Flower allows."""

from typing import Any

import click
import typer.core
import typer.main


class _DescribedArgument(typer.core.TyperArgument):
    """A positional argument that keeps its description, which Click 8.5's constructor resets to None."""

    def __init__(self, *, help: str | None = None, **attributes: Any) -> None:
        # `self.help` stays None. Otherwise Click 8.5 lists the arguments again, in a section of its own.
        super().__init__(**attributes)
        self._description = help or ""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return self.make_metavar(ctx), self._description


def patch_typer_help() -> None:
    """Make `--help` describe positional arguments, and print brackets unescaped."""
    vars(typer.main)["TyperArgument"] = _DescribedArgument
    # Typer escapes `[required]` for Rich whenever Rich is installed, even if the help is plain text.
    typer.core.HAS_RICH = False
