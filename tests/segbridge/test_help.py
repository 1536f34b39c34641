"""The text of `--help`, over the whole command tree."""

import re

import pytest
import typer.main
from typer.testing import CliRunner

from segbridge.cli.app import app
from shared.io.writers.registry import WRITERS
from target_site.adaptation.registry import METHODS


def iterate_commands(command, path=()):
    """Yield the path and the Click command of each leaf in the command tree."""
    subcommands = getattr(command, "commands", {})
    if not subcommands:
        yield path, command
    for name, subcommand in subcommands.items():
        yield from iterate_commands(subcommand, (*path, name))


def read_help(*path):
    return CliRunner().invoke(app, [*path, "--help"]).output


COMMANDS = dict(iterate_commands(typer.main.get_command(app)))


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_describes_each_argument_and_flag(path):
    output = read_help(*path)
    for parameter in COMMANDS[path].params:
        if parameter.param_type_name == "argument":
            assert len(re.findall(rf"^  \[?{parameter.metavar}\]? +[A-Z]\w* \w+", output, re.MULTILINE)) == 1, output
        else:
            assert parameter.help, parameter.opts


def test_method_help_lists_every_registered_method():
    (flag,) = (parameter for parameter in COMMANDS["target", "adapt"].params if parameter.name == "method")
    assert set(METHODS) <= set(re.findall(r"[\w-]+", flag.help))


def test_format_help_lists_every_registered_writer():
    assert f"--format [{'|'.join(WRITERS)}]" in read_help("target", "predict")


def test_help_does_not_escape_brackets():
    output = read_help("source", "release")
    assert "[required]" in output
    assert "\\[" not in output
