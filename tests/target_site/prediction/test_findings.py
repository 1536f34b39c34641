"""Post-processing never deletes a finding, and reports what it removes from an organ."""

import csv
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import segbridge
from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.io.scan import Geometry
from shared.postprocessing.connected_components import keep_largest_components, mark_secondary_components_ignored
from shared.preprocessing.preprocessed_case import IGNORED_CLASS
from target_site.quality.volumes import StructureVolumes
from tests.helpers import read_voxels, save_nifti

ONE_ML_SPACING = (10.0, 10.0, 10.0)
ORGAN = StructureStatistics(20, np.log(40), 0.3, True, True)


def create_label_map(*volumes_ml):
    """Return separate components of class 1 with these volumes, none at the edge of the scan."""
    label_map = np.zeros((2 * len(volumes_ml) + 1, 3, max(volumes_ml) + 2), np.uint8)
    for index, volume_ml in enumerate(volumes_ml):
        label_map[2 * index + 1, 1, 1 : 1 + volume_ml] = 1
    return label_map


def count_kept_ml(structures, *volumes_ml, strict=False):
    cohort = CohortStatistics(20, structures, 10.0, (100.0, 100.0, 100.0))
    return np.count_nonzero(
        keep_largest_components(create_label_map(*volumes_ml), cohort, ONE_ML_SPACING, strict=strict)
    )


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "lesion",
    [replace(ORGAN, has_variable_location=True), replace(ORGAN, log_volume_std=1.0), replace(ORGAN, patient_count=12)],
)
def test_every_lesion_is_kept_although_each_source_patient_had_one(lesion, strict):
    assert count_kept_ml((lesion, ORGAN), 39, 14, 11, 1, strict=strict) == 65
    assert count_kept_ml((lesion, ORGAN), 1, strict=strict) == 1


@pytest.mark.parametrize(("usually_single", "expected_ignored_ml"), [(True, 25), (False, 0)])
def test_self_training_never_learns_a_secondary_lesion_as_background(usually_single, expected_ignored_ml):
    cohort = CohortStatistics(
        20,
        (replace(ORGAN, has_variable_location=True, is_usually_single_component=usually_single),),
        10.0,
        (1.0, 1.0, 1.0),
    )
    label_map = create_label_map(14, 39, 11)
    targets = mark_secondary_components_ignored(
        keep_largest_components(label_map, cohort, ONE_ML_SPACING, strict=True), cohort
    )
    assert np.count_nonzero(targets == IGNORED_CLASS) == expected_ignored_ml
    np.testing.assert_array_equal(targets > 0, label_map > 0)


def test_only_structure_keeps_every_component_of_plausible_volume():
    assert count_kept_ml((ORGAN,), 39, 14, 11, 1) == 64


def test_organ_among_other_structures_keeps_one_component():
    assert count_kept_ml((ORGAN, ORGAN), 39, 14, 11, 1) == 39


@pytest.mark.parametrize(
    ("kept_ml", "removed_ml", "expected_amount"),
    [(150, 0, None), (150, 1, None), (150, 2, "2 mL"), (1500, 4, None), (1500, 11, "11 mL"), (0, 3, "3 mL")],
)
def test_removal_beyond_a_negligible_volume_is_a_review_reason(kept_ml, removed_ml, expected_amount):
    raw = np.ones((1, 1, kept_ml + removed_ml), np.uint8)
    postprocessed = raw * (np.arange(raw.size) < kept_ml)
    volumes = StructureVolumes.from_label_maps(raw, postprocessed, Geometry(raw.shape, np.diag([10, 10, 10, 1])), 1)
    expected = [f"liver had {expected_amount} removed by post-processing"] if expected_amount else []
    assert volumes.describe_removals(["liver"]) == expected


def test_removal_from_a_raster_image_is_stated_without_a_volume():
    volumes = StructureVolumes(np.array([75.0]), np.array([25.0]), has_physical_spacing=False)
    assert volumes.describe_removals(["lung"]) == ["lung had 25% of its area removed by post-processing"]
    assert volumes.tabulate(["lung"], volumes.removed_ml) == {}


@pytest.mark.parametrize("format_version", [1, 2])
def test_stored_model_keeps_three_lesions(format_version, tmp_path):
    with tarfile.open(Path(__file__).parents[2] / f"stored/format-{format_version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (statistics,) = json.loads((tmp_path / "target/models/0001/model.json").read_bytes())["cohort"]["structures"]
    assert statistics["one_piece"]
    lesions = np.zeros((36, 12, 4), np.uint8)
    lesions[2:9, 3:8] = lesions[15:21, 3:8] = lesions[27:32, 3:8] = 1
    scan = save_nifti(tmp_path / "scan.nii.gz", np.random.default_rng(0).normal(100 + 80 * lesions, 9))
    result = read_voxels(segbridge.Target(tmp_path / "target").predict(scan, tmp_path / "out", model=1).files["scan"])
    assert all(result[start : start + 5, 3:8].mean() > 0.7 for start in (3, 15, 27))


def test_removed_volume_is_in_the_result_and_the_csv_file(target, ct_data, tmp_path):
    image = read_voxels(ct_data / "imagesTr/PLANTED-ID-00_0000.nii.gz")
    scan = save_nifti(tmp_path / "twice.nii.gz", np.concatenate([image, image], 2), np.diag([7.5, 7.5, 14, 1]))
    quality = target.predict(scan, tmp_path / "out").quality["twice"]
    assert quality.removed_ml["label_1"] == pytest.approx(quality.volumes_ml["label_1"], rel=0.2)
    assert f"label_1 had {quality.removed_ml['label_1']:.0f} mL removed by post-processing" in quality.reasons
    with (tmp_path / "out/cases.csv").open(encoding="utf-8-sig") as stream:
        (row,) = csv.DictReader(stream)
    assert (row["needs_review"], float(row["label_1_ml_removed"])) == ("yes", quality.removed_ml["label_1"])
