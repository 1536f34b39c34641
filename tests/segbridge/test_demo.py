"""`segbridge demo`, with real child processes."""

import json
import shutil
from itertools import product
from pathlib import Path

from tests.helpers import run_cli


def test_demo_without_data_generates_phantoms_and_reports_them_as_synthetic(tmp_path):
    result = run_cli("demo", "--out", tmp_path, "--preset", "plain", "--train-steps", 1, "--method", "none")
    assert "synthetic phantoms" in result.stdout
    assert result.stdout.endswith("report.html\n")
    assert len(list((tmp_path / "predictions").glob("*.nii.gz"))) == 6


def test_demo_rejects_invalid_target_data_before_training(ct_data, tmp_path):
    result = run_cli("demo", "--out", tmp_path / "demo", "--source", ct_data, "--target", tmp_path / "absent")
    assert result.returncode == 1
    assert not (tmp_path / "demo").exists()


def test_demo_federates_multiple_sources(ct_data, mr_data, tmp_path):
    for kind, split in product(("images", "labels"), ("Tr", "Ts")):
        shutil.copytree(mr_data / f"{kind}Tr", tmp_path / f"mr/{kind}{split}")
    flags = ["--source", ct_data, "--source", ct_data, "--target", tmp_path / "mr", "--json"]
    result = run_cli("demo", "--out", tmp_path, *flags, "--train-steps", 12, "--method", "none")
    assert result.returncode == 0, result.stderr
    demo_result = json.loads(result.stdout)
    assert demo_result["after"]["mean"]["dice"] == demo_result["before"]["mean"]["dice"]
    report = Path(demo_result["report"]).read_text()
    assert "Approved by demo-source, member-1, member-2." in report
    assert "True Dice" in report
