"""The command line's imports, exit statuses and output encoding."""

import json
import os
import shutil

import pytest

from segbridge import Source
from tests.helpers import run_cli


def test_commands_without_a_network_model_do_not_import_torch(sites, mr_data, tmp_path):
    for arguments in (
        ["--help"],
        ["target", "init", tmp_path / "new", "--name", "east"],
        ["trust", sites.source_directory, tmp_path / "new/card.json"],
        ["source", "release", sites.source_directory, "--to", "east", "--approved-by", "officer"],
        ["inspect", sites.bundle],
        ["target", "fetch", sites.target_directory, sites.bundle],
        ["models", sites.target_directory],
        ["check", mr_data, "--sheet", tmp_path / "sheet.png"],
        ["evaluate", mr_data / "labelsTr", mr_data / "labelsTr"],
    ):
        result = run_cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert result.returncode == 0, result.stderr[-2000:]
        assert result.stdout.strip()
        imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "typer" in imported_modules
        assert "torch" not in imported_modules, arguments


def test_json_flag_writes_only_json_to_stdout(sites, mr_data):
    assert json.loads(run_cli("inspect", sites.bundle, "--json").stdout)["terms"]["recipient"]["name"] == "south"
    assert json.loads(run_cli("check", mr_data, "--no-sheet", "--json").stdout)["cases"] == 4


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        (["inspect", "absent"], 1, "absent is not a file"),
        (["check", "absent"], 1, "absent does not exist"),
        (["target", "fetch", "absent", "x"], 1, "absent is not a site"),
        (["source", "init", "site"], 2, "--name"),
        (["source", "train", "site", "data", "--steps", "0"], 2, "--steps"),
        (["target", "predict", "site", "in", "out", "--overlap", "1"], 2, "overlap must be at least 0 and below 1"),
        (["check", "data", "--label", "liver"], 2, "expected NAME=VALUE[,VALUE], got 'liver'"),
        (["demo", "--source", "data"], 2, "--target"),
    ],
)
def test_failure_prints_message_without_traceback(tmp_path, arguments, expected_status, expected_message):
    result = run_cli(*arguments, cwd=tmp_path)
    assert result.returncode == expected_status
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr


def test_predict_segments_valid_cases_and_exits_with_status_1(target, sites, mr_data, tmp_path):
    images = shutil.copytree(mr_data / "imagesTr", tmp_path / "images")
    (images / "[bold]\x1b[2Jbad.nii").write_bytes(b"broken")
    result = run_cli("target", "predict", sites.target_directory, images, tmp_path / "out")
    assert result.returncode == 1
    assert "4 case(s) segmented" in result.stdout
    assert r"case [bold]\x1b[2Jbad:" in result.stderr


def test_site_name_is_not_interpreted_as_markup(sites, tmp_path):
    other_site = Source.init(tmp_path / "other", name="[/red] :smile:")
    assert "[/red] :smile:" in run_cli("trust", sites.target_directory, other_site.card_path).stdout


def test_non_ascii_label_name_is_printed_in_ascii_locale(mr_data):
    ascii_environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    arguments = ["check", mr_data, "--no-sheet", "--label", "Läsion=1"]
    assert r"L\xe4sion" in run_cli(*arguments, env=ascii_environment).stdout
    assert json.loads(run_cli(*arguments, "--json", env=ascii_environment).stdout)["labels"][0]["name"] == "Läsion"


def test_empty_site_settings_file_is_rejected(sites):
    (sites.source_directory / "site.toml").write_text("")
    assert "site.toml is empty" in run_cli("models", sites.source_directory).stderr
