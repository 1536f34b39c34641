"""Programs written against a released manual keep working."""

import re
import runpy
from pathlib import Path

import pytest

import segbridge
from segbridge.demo.phantoms import SCANNERS
from tests.compatibility.interface import list_interface
from tests.helpers import COARSE_SCANNERS

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def parse_signature(line):
    """Return the function name and the required parameter names of a signature line, or None for any other line."""
    match = re.fullmatch(r"python (\S+)\((.*)\)", line)
    return match and (match[1], set(match[2].split(", ")) - {""})


@pytest.mark.parametrize("path", sorted(STORED_DIRECTORY.glob("interface-*.txt")), ids=lambda path: path.name)
def test_released_signatures_commands_and_flags_still_exist(path):
    actual = list_interface()
    actual_signatures = dict(filter(None, map(parse_signature, actual)))
    actual |= {line.replace(" (required)", "") + " (required)" for line in actual}  # A flag may become optional.
    for line in set(path.read_text().splitlines()) - actual:
        signature = parse_signature(line)
        assert signature, line
        name, required_names = signature
        assert actual_signatures[name] <= required_names, line  # A parameter may become optional.


def limit_step_count(method):
    def call_with_two_steps(*args, **kwargs):
        return method(*args, **kwargs | {"steps": 2})

    return call_with_two_steps


def test_released_manual_examples_run_unchanged(tmp_path, monkeypatch, capsys):
    """The examples' text is as released. Only the step counts and the phantoms' resolution are reduced."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(segbridge.Source, "train", limit_step_count(segbridge.Source.train))
    monkeypatch.setattr(segbridge.Target, "adapt", limit_step_count(segbridge.Target.adapt))
    for contrast, scanner in COARSE_SCANNERS.items():
        monkeypatch.setitem(SCANNERS, contrast, scanner)

    runpy.run_path(str(STORED_DIRECTORY / "examples-0.1.0/both-sites.txt"))
    assert 0 <= float(capsys.readouterr().out) <= 100
    assert len(list(Path("out").glob("*.nii.gz"))) == 6

    Path("SITE").symlink_to("south")
    Path("IMAGES").symlink_to("mr")
    runpy.run_path(str(STORED_DIRECTORY / "examples-0.1.0/custom-method.txt"))
    methods = [model.provenance.method for model in segbridge.Target("south").models()]
    assert methods == ["fetched", "auto", "custom tent"]
