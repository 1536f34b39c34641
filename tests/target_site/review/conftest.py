"""A site with the smallest stored models, and its results on scans that each have one very bright marker voxel."""

import json
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from segbridge import Target
from target_site.corrections.store import CorrectionStore
from target_site.jobs.store import JobStore
from target_site.prediction.output_registry import OutputRegistry
from tests.helpers import save_nifti

LABEL_VALUE = 850
MARKER_INTENSITY = 3000
HOSTILE_NAME = "<img src=x onerror=alert(1)>&amp;'"
_OBLIQUE_AFFINE = np.diag([2.0, 2.4, 3.0, 1.0])
_OBLIQUE_AFFINE[:3] = Rotation.from_euler("xz", (24, 17), degrees=True).as_matrix() @ _OBLIQUE_AFFINE[:3]
# Each scan's shape, affine and marker. Every marker is right of and anterior to the center, and so at the top left.
SCANS = {
    "oblique": ((18, 15, 5), _OBLIQUE_AFFINE, (16, 13, 1)),
    "flipped": ((5, 15, 18), np.array([[0, 0, -2, 9], [0, -2.4, 0, 4], [-3, 0, 0, 7], [0, 0, 0, 1]]), (3, 1, 2)),
    HOSTILE_NAME: ((18, 15, 5), np.diag([2.0, 2.0, 3.0, 1.0]), (15, 13, 4)),
}
RASTER_SHAPE = (2300, 60)
"""Columns and rows. NiiVue's 3D textures are limited to 2,048 voxels a side."""


@dataclass
class Results:
    """Model 3, which is adapted, made the results of SCANS in out/, and model 1 that of raster.png."""

    root: Path

    def __post_init__(self):
        self.site_directory = self.root / "target"
        self.target = Target(self.site_directory)
        self.output_directory = self.root / "out"
        self.corrections = CorrectionStore(self.site_directory)

    def start_server(self):
        return self.target.review(self.output_directory)

    def read_prediction(self, name, directory_name="out"):
        return np.asarray(nibabel.load(self.root / directory_name / f"{name}.nii.gz").dataobj)

    def update_quality(self, name, **fields):
        with JobStore(self.site_directory) as store:
            job = OutputRegistry(store).find_job(next(self.output_directory.glob(f"{name}.*")))
            record = json.loads(job.record)
            record["quality"] |= fields
            store.update_job(job.id, record=json.dumps(record))

    def list_revisions(self, name):
        latest_revisions = self.corrections.list_latest_revisions().values()
        digests = [revision.scan_digest for revision in latest_revisions if revision.case_name == name]
        return self.corrections.list_revisions(digests[0]) if digests else []

    def list_changed_voxels(self, name):
        mask = self.corrections.load_mask(self.list_revisions(name)[-1])
        prediction = self.read_prediction(name)
        assert mask.shape == prediction.shape
        return {tuple(index): mask[tuple(index)] for index in np.argwhere(mask != prediction).tolist()}


def generate_voxels(shape, seed):
    voxels = np.random.default_rng(seed).normal(80, 5, shape)
    voxels[tuple(slice(size // 3, size - size // 3) for size in shape)] += 110
    return voxels.astype(np.int16)


def populate_results(root):
    with tarfile.open(Path(__file__).parents[2] / "stored/format-2.tar.xz") as archive:
        archive.extractall(root, [member for member in archive if "target/" in member.name], filter="data")
    for path in root.glob("target/models/*/model.json"):
        metadata = json.loads(path.read_text())
        metadata["plan"]["structures"] = [{"name": "left_atrium", "value": LABEL_VALUE}]
        path.write_text(json.dumps(metadata))
    for seed, (name, (shape, affine, marker)) in enumerate(SCANS.items()):
        voxels = generate_voxels(shape, seed)
        voxels[marker] = MARKER_INTENSITY
        save_nifti(root / f"images/{name}.nii.gz", voxels, affine)
    (root / "images/damaged.nii.gz").write_bytes(b"not a scan")
    pixels = generate_voxels(RASTER_SHAPE[::-1], 9).astype(np.uint16)
    pixels[10:20, 2200:2210] = MARKER_INTENSITY
    Image.fromarray(pixels).save(root / "raster.png")
    target = Target(root / "target")
    target.predict(root / "raster.png", root / "staging/out", model=1)
    target.predict(root / "images", root / "staging/out", model=3)
    target.predict(root / "images", root / "staging/unadapted", model=1)
    for path in list(root.glob("staging/*")):  # A purge of a copied site deletes the files at the recorded paths.
        path.rename(root / path.name)


@pytest.fixture
def results(session_directory_factory, tmp_path):
    """A copy of the results. Its jobs refer to the original's scans, which tests must not change."""
    return Results(shutil.copytree(session_directory_factory("review", populate_results), tmp_path / "review"))
