"""Run docker-compose.yml's commands as processes, from a built wheel, with a directory for service volume."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import yaml

from protocol.transport.address import Address
from tests.helpers import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]


def parse_volumes(service):
    """Return the mount point of service of the service's volumes, by volume name."""
    return dict(volume.split(":") for volume in service["volumes"])


def test_sites_share_only_card_volumes():
    volumes_by_site = {}
    for name, service in SERVICES.items():
        site_name = name.removesuffix("-init").removesuffix("-train").replace("pacs-target", "target")
        private_volumes = {volume for volume in parse_volumes(service) if not volume.endswith("cards")}
        volumes_by_site.setdefault(site_name, set()).update(private_volumes)
        assert (REPOSITORY_ROOT / service["build"] / "Dockerfile").is_file()
    site_names = ("source", "target", "coordinator", "north", "south", "federation-target", "pacs", "pacs-demo")
    assert volumes_by_site == {name: {name} for name in site_names}


@pytest.fixture(scope="session")
def install_directory(session_directory_factory):
    def install_wheel(root):
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root], cwd=REPOSITORY_ROOT, check=True
        )
        pip_command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--no-index",
            "--target",
            root / "lib",
        ]
        subprocess.run([*pip_command, *root.glob("*.whl")], check=True)

    return session_directory_factory("wheel", install_wheel) / "lib"


@pytest.mark.parametrize(("profiles", "card_count"), [([None, ["pacs"]], 2), ([["federation"]], 6)])
def test_compose_commands_complete_the_demo(install_directory, tmp_path, profiles, card_count):
    if not shutil.which("Orthanc"):
        profiles = profiles[:1]
    services = {name: service for name, service in SERVICES.items() if service.get("profiles") in profiles}
    environment = os.environ | {
        "PATH": f"{install_directory / 'bin'}:{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
        "PYTHONPATH": str(install_directory),
    }
    environment |= {"PRESET": "plain", "TRAIN_STEPS": "4", "ADAPT_STEPS": "1", "METHOD": "bn"}
    environment |= {"no_proxy": "127.0.0.1"}
    address = str(Address.allocate_loopback())
    pacs_address = Address.allocate_loopback()
    pacs_environment = {"HTTP_PORT": str(pacs_address.port), "REMOTE_ACCESS": "false"}

    def build_popen_keywords(arguments, service):
        """Replace container paths by host directories, and service addresses by the loopback address."""
        mounts = {mount_point: tmp_path / name for name, mount_point in parse_volumes(service).items()}
        for directory in mounts.values():
            directory.mkdir(exist_ok=True)
        arguments = [argument.replace("pacs:8042", str(pacs_address)) for argument in arguments]
        arguments = [re.sub(r"(?<![\w/])/\w+", lambda path: str(mounts[path[0]]), argument) for argument in arguments]
        arguments = [re.sub(r"[\w.$-]+:5005\d", address, argument).replace("$$", "$") for argument in arguments]
        service_environment = environment | service.get("environment", {}) | pacs_environment
        return {"args": arguments, "cwd": tmp_path, "env": service_environment, "text": True}

    sorter = TopologicalSorter({name: service.get("depends_on", {}) for name, service in services.items()})
    sorter.prepare()
    servers = []
    outputs = {}
    with ExitStack() as stack:
        while sorter.is_active():
            processes = {}
            for name in sorter.get_ready():
                keywords = build_popen_keywords(
                    services[name]["entrypoint"] + services[name]["command"], services[name]
                )
                processes[name] = stack.enter_context(subprocess.Popen(**keywords, stdout=subprocess.PIPE))
                stack.callback(processes[name].terminate)
            for name, process in processes.items():
                if healthcheck := services[name].get("healthcheck"):
                    servers.append(process)
                    probe = build_popen_keywords(healthcheck["test"][1:], services[name])
                    wait_until(lambda probe=probe: not subprocess.run(**probe).returncode)
                elif name != "pacs":  # It has no health check, and runs until it is terminated.
                    outputs[name] = process.communicate(timeout=300)[0]
                    assert process.returncode == 0, name
                sorter.done(name)
    assert {server.returncode for server in servers} == {0}
    assert "".join(outputs.values()).count("Means over 6 case(s)") == 2
    if "pacs" in services:
        assert outputs["pacs-demo"].count("'SEG'") == 1
        assert "'PHANTOM-mr000'" in outputs["pacs-demo"]
    assert len(list(tmp_path.glob("*cards/*"))) == card_count
