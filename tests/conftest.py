"""Shared fixtures: synthetic datasets, and paired sites with a trained and released model."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from segbridge import Source, Target
from tests.helpers import write_dataset

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@dataclass
class Sites:
    """A source and a target site under `root`, and the path of the first released bundle."""

    root: Path

    def __post_init__(self):
        self.source_directory = self.root / "source"
        self.target_directory = self.root / "target"
        self.source = Source(self.source_directory)
        self.target = Target(self.target_directory)
        self.bundle = self.root / "first.bundle"


@pytest.fixture(scope="session")
def session_directory_factory(tmp_path_factory):
    """A function that returns a named directory, which the first worker populates and all workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent

    def get_directory(name, populate):
        with FileLock(base_directory / f"{name}.lock"):
            if not (base_directory / f"{name}.done").exists():
                populate(base_directory / name)
                (base_directory / f"{name}.done").touch()
        return base_directory / name

    return get_directory


@pytest.fixture(scope="session")
def ct_data(session_directory_factory):
    """Ten labeled CT phantoms. Their paths and headers contain "planted", for tests that search for leaks."""
    return session_directory_factory("planted-folder", lambda root: write_dataset(root, "ct", 10, name="PLANTED-ID-"))


@pytest.fixture(scope="session")
def mr_data(session_directory_factory):
    return session_directory_factory("mr", lambda root: write_dataset(root, "mr", 4))


def create_paired_sites(root, dataset_path, **training_keywords):
    """Create two sites that trust each other, and train and release one model."""
    source = Source.init(root / "source", name="north")
    target = Target.init(root / "target", name="south")
    source.trust(target.card_path)
    target.trust(source.card_path)
    source.train(dataset_path, preset="plain", device="cpu", **training_keywords)
    source.release(to="south", approved_by="privacy officer", out=root / "first.bundle")
    return Sites(root)


@pytest.fixture(scope="session")
def original_sites(session_directory_factory, ct_data):
    """Read-only sites, shared by all tests. Use `sites` for a writable copy."""
    return Sites(
        session_directory_factory("sites", lambda root: create_paired_sites(root, ct_data, steps=300, dimensions=2))
    )


@pytest.fixture(scope="session")
def original_sites_3d(session_directory_factory, ct_data):
    return Sites(
        session_directory_factory("sites3d", lambda root: create_paired_sites(root, ct_data, steps=150, dimensions=3))
    )


@pytest.fixture
def sites(original_sites, tmp_path):
    """Two paired sites, and a 2D release that the target has not fetched."""
    return Sites(shutil.copytree(original_sites.root, tmp_path / "sites"))


@pytest.fixture
def sites_3d(original_sites_3d, tmp_path):
    return Sites(shutil.copytree(original_sites_3d.root, tmp_path / "sites3d"))


@pytest.fixture
def target(sites):
    """A target with the release installed."""
    sites.target.fetch(sites.bundle)
    return sites.target


@pytest.fixture
def events(caplog):
    """A function that returns the fields of each logged event with a given name."""
    caplog.set_level(logging.INFO, "segbridge")
    return lambda name: [record.fields for record in caplog.records if record.msg == name]
