"""The supported Python versions, and the containers' working directories."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.specifiers import SpecifierSet

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("minor_version", "is_supported"), [(10, False), (11, True), (13, True), (14, False)])
def test_make_and_pyproject_accept_the_same_python_versions(tmp_path, minor_version, is_supported):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert (f"3.{minor_version}" in SpecifierSet(project["requires-python"])) == is_supported
    interpreter = tmp_path / "python"
    interpreter.write_text(
        f"#!{sys.executable}\nimport sys\nsys.version_info = (3, {minor_version})\nexec(sys.argv[2])\n"
    )
    interpreter.chmod(0o700)
    result = subprocess.run(
        ["make", "check-python", f"PYTHON={interpreter}"], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert (result.returncode == 0) == is_supported
    assert (f"is Python 3.{minor_version}, but" in result.stderr) != is_supported


@pytest.mark.parametrize("filename", ["docker-compose.yml", "deploy/source.yml", "deploy/target.yml"])
def test_each_working_directory_is_a_volume_that_the_container_user_owns(filename):
    dockerfile = (REPOSITORY_ROOT / "Dockerfile").read_text()
    owned_directories = re.search(r"install -d -o segbridge -m 700 (.*)", dockerfile)[1].split()
    assert re.findall(r"^WORKDIR (.*)", dockerfile, re.MULTILINE)[-1] in owned_directories
    for service in yaml.safe_load((REPOSITORY_ROOT / filename).read_text())["services"].values():
        assert service["working_dir"] in owned_directories
        assert any(volume.endswith(f":{service['working_dir']}") for volume in service["volumes"])
