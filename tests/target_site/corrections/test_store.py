"""The corrections store, its retention and the accuracy that it verifies."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
from scipy import stats

from segbridge import Target
from shared.config.structure import Structure
from shared.datasets.case import Case
from shared.datasets.reading import read_scan
from shared.errors import InputError
from shared.io.scan import LabelMap
from shared.io.volume_file import VolumeFile
from shared.models.provenance import Provenance
from shared.models.store import ModelStore
from target_site.corrections.retention import delete_expired_corrections, purge_corrections
from target_site.corrections.schema import Coverage
from target_site.corrections.store import Annotation, CorrectionStore, Prediction, RevisionConflictError
from target_site.corrections.verified_accuracy import compute_verified_accuracy

STRUCTURES = (Structure("liver", 3), Structure("spleen", 300))
SHAPE = (10, 6, 4)


class ReviewedScan:
    """A scan with 2 mL voxels, whose prediction is liver in rows 0 to 3 and spleen in row 9."""

    def __init__(self, directory, store, seed=0):
        path = directory / f"scan{seed}.nii.gz"
        voxels = np.random.default_rng(seed).random(SHAPE, np.float32)
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-10.0, 10.0, 20.0, 1.0])), path)
        self.store = store
        self.case = Case(f"scan{seed}", (VolumeFile.from_path(path),))
        self.digest = self.case.compute_digest()
        self.geometry = read_scan(self.case).geometry

    def build_label_map(self, liver_row_count=4):
        voxels = np.zeros(SHAPE, np.uint16)
        voxels[:liver_row_count] = 3
        voxels[9] = 300
        return LabelMap(voxels, self.geometry)

    def add(self, status="accepted", liver_row_count=None, coverage=None, model_number=1, **overrides):
        arguments = {
            "expected_revision": len(self.store.list_revisions(self.digest)),
            "reader": "Reader A",
            "origin": "viewer",
            "structures": STRUCTURES,
            "case": self.case,
            "prediction": model_number and Prediction(self.build_label_map(), model_number),
            "annotation": liver_row_count and Annotation(self.build_label_map(liver_row_count), coverage or Coverage()),
        }
        return self.store.add_revision(self.digest, status=status, **arguments | overrides)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "site").mkdir()
    return CorrectionStore(tmp_path / "site")


@pytest.fixture
def scan(tmp_path, store):
    return ReviewedScan(tmp_path, store)


def test_revision_outlives_the_original_scan_and_a_move_of_the_site(tmp_path, scan):
    expected_voxels = read_scan(scan.case).voxels
    scan.add("edited", liver_row_count=6)
    scan.case.images[0].path.unlink()
    scan.add("accepted", model_number=None)
    store = CorrectionStore(shutil.move(tmp_path / "site", tmp_path / "moved"))

    revision = store.get_accepted_revision(scan.digest)

    assert (revision.number, revision.reader, revision.is_modified) == (2, "Reader A", True)
    assert revision.volumes_ml == {"liver": 6 * 24 * 2, "spleen": 24 * 2}
    assert revision.dice == {"liver": 80, "spleen": 100}
    np.testing.assert_array_equal(store.load_mask(revision), scan.build_label_map(6).voxels)
    np.testing.assert_array_equal(store.load_prediction(revision), scan.build_label_map(4).voxels)
    np.testing.assert_array_equal(read_scan(store.load_case(scan.digest)).voxels, expected_voxels)
    assert store.root.stat().st_mode & 0o077 == 0


def test_only_one_of_several_concurrent_writers_succeeds(scan):
    def try_edit(liver_row_count):
        try:
            return scan.add("edited", liver_row_count, expected_revision=0)
        except RevisionConflictError:
            return None

    with ThreadPoolExecutor(4) as executor:
        revisions = list(filter(None, executor.map(try_edit, range(1, 9))))

    assert scan.store.list_revisions(scan.digest) == revisions
    assert len(revisions) == 1


@pytest.mark.parametrize(
    ("statuses", "expected_number"),
    [
        (["edited"], None),
        (["pending"], None),
        (["accepted", "rejected"], None),
        (["accepted", "edited"], 1),
        (["accepted", "pending", "rejected"], 1),
        (["pending", "accepted"], 2),
    ],
)
def test_only_an_acceptance_makes_a_reference_label(scan, statuses, expected_number):
    for status in statuses:
        scan.add(status, liver_row_count=5)
    revision = scan.store.get_accepted_revision(scan.digest)
    assert (revision and revision.number) == expected_number


def test_dice_counts_only_the_covered_slices_and_structures(scan):
    coverage = Coverage(structures=("liver",), slice_axis=0, slice_indices=(3, 4, 5))
    assert scan.add(liver_row_count=6, coverage=coverage).dice == {"liver": 50}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"reader": " "}, "expected a name"),
        ({"structures": STRUCTURES[:1]}, r"the values \[300\]"),
        ({"coverage": Coverage(structures=("heart",))}, "no structure 'heart'"),
        ({"coverage": Coverage(slice_indices=(4,))}, "indices below 4"),
    ],
)
def test_invalid_revision_stores_nothing(scan, overrides, message):
    with pytest.raises(InputError, match=message):
        scan.add(liver_row_count=5, **overrides)
    assert [path.name for path in scan.store.root.iterdir() if path.name != ".lock"] == []


def test_replaced_scan_is_not_stored_under_the_earlier_digest(tmp_path, store, scan):
    ReviewedScan(tmp_path, store, seed=1).case.images[0].path.replace(scan.case.images[0].path)
    with pytest.raises(InputError, match="has changed"):
        scan.add()


def test_retention_keeps_the_work_of_readers_and_purge_does_not(tmp_path, store):
    scans = [ReviewedScan(tmp_path, store, seed) for seed in range(4)]
    for scan, status in zip(scans, ("accepted", "edited", "pending", "rejected"), strict=True):
        scan.add(status, liver_row_count=5)

    delete_expired_corrections(store, time.time() - 60)
    assert len(store.list_scan_digests()) == 4
    delete_expired_corrections(store, time.time())
    assert set(store.list_scan_digests()) == {scans[0].digest, scans[1].digest}
    assert purge_corrections(store, "P1", float("inf"), {scans[0].digest}) == 1
    assert purge_corrections(store, None, time.time(), ()) == 1
    assert not list(store.root.rglob("*.gz"))


def test_purge_by_age_keeps_accepted_and_edited_corrections(tmp_path):
    target = Target.init(tmp_path / "target", name="south")
    store = CorrectionStore(tmp_path / "target")
    scans = [ReviewedScan(tmp_path, store, seed) for seed in range(4)]
    for scan, status in zip(scans, ("accepted", "edited", "pending", "rejected"), strict=True):
        scan.add(status, liver_row_count=5)

    result = target.purge(older_than_days=1)
    assert (result.correction_count, result.kept_correction_count) == (0, 0)
    result = target.purge(older_than_days=0)
    assert (result.correction_count, result.kept_correction_count) == (2, 2)
    assert set(store.list_scan_digests()) == {scans[0].digest, scans[1].digest}
    assert store.load_mask(*store.list_accepted_revisions()).any()
    assert store.load_case(scans[0].digest).compute_digest() == scans[0].digest
    assert target.purge(older_than_days=0, include_corrections=True).correction_count == 2
    assert not list(store.root.rglob("*.gz"))


def test_verified_accuracy_excludes_cases_that_the_model_learned_from(tmp_path, store):
    scans = [ReviewedScan(tmp_path, store, seed) for seed in range(5)]
    models = ModelStore(tmp_path / "site/models")
    models.add_model({}, Provenance("finetune", "job", corrected_scan_digests=(scans[0].digest,)))
    assert compute_verified_accuracy(store, models, 1) is None
    store.record_selection([scans[1].digest], "suggested")
    for scan, liver_row_count in zip(scans, (1, 6, None, 5), strict=False):
        scan.add(liver_row_count=liver_row_count)
    scans[4].add("rejected")

    accuracy = compute_verified_accuracy(store, models, 2)

    case_means = [90, 100, (800 / 9 + 100) / 2]
    expected_lower, _ = stats.t.interval(0.95, 2, np.mean(case_means), stats.sem(case_means))
    assert (accuracy.model_number, accuracy.case_count) == (1, 3)
    assert accuracy.mean_dice == pytest.approx(np.mean(case_means))
    assert accuracy.interval == pytest.approx((expected_lower, 100))
    assert accuracy.selection_counts == {"suggested": 1, "reader": 2}
    assert (accuracy.unmodified_count, accuracy.rejected_count) == (1, 1)
    assert "1 suggested as uncertain, 2 chosen by a reader" in accuracy.describe_selection()
