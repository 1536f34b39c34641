import numpy as np
import pytest

from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.postprocessing.air import measure_air_free_classes, remove_air_voxels

ORGAN = np.s_[:4, 8:24, 8:24]
LUNG = np.s_[4:, 8:24, 8:24]


def create_cohort(is_air_free):
    return CohortStatistics(
        10, (StructureStatistics(10, 5.0, 0.2, True, is_air_free=is_air_free),), 1.0, (1.0, 1.0, 1.0)
    )


def create_image(organ=0.6, lung=0.02, seed=0):
    image = np.full((1, 10, 64, 64), 0.5)
    image[0][ORGAN] = organ
    image[0][LUNG] = lung
    return np.random.default_rng(seed).normal(image, 0.01).clip(0, 1).astype(np.float16)


def create_label_map(*regions):
    label_map = np.zeros((10, 64, 64), np.uint8)
    for region in regions:
        label_map[region] = 1
    return label_map


@pytest.mark.parametrize("seed", range(6))
def test_lung_larger_than_the_organ_is_removed_at_any_intensity(seed):
    rng = np.random.default_rng(seed)
    organ = rng.uniform(0.4, 0.95)
    image = create_image(organ, rng.uniform(0, 0.12) * organ, seed)
    np.testing.assert_array_equal(
        remove_air_voxels(create_label_map(ORGAN, LUNG), image, create_cohort(True)), create_label_map(ORGAN)
    )


def test_structure_with_air_in_the_source_cohort_is_unchanged():
    label_map = create_label_map(ORGAN, LUNG)
    np.testing.assert_array_equal(remove_air_voxels(label_map, create_image(), create_cohort(False)), label_map)


@pytest.mark.parametrize(
    "image",
    [
        create_image(organ=0.0, lung=0.0),
        create_image(lung=0.6) * np.linspace(0, 1, 10)[:, None, None],
        np.concatenate([create_image(), create_image(lung=0.6)]),
    ],
    ids=["black throughout", "coil bias field", "black in one channel"],
)
def test_dark_tissue_is_not_removed(image):
    label_map = create_label_map(ORGAN, LUNG)
    np.testing.assert_array_equal(remove_air_voxels(label_map, image, create_cohort(True)), label_map)


def test_only_bright_structures_without_air_are_air_free():
    assert measure_air_free_classes(create_label_map(ORGAN) + 2 * create_label_map(LUNG), create_image(lung=0.12)) == {
        1
    }
    assert measure_air_free_classes(create_label_map(ORGAN, LUNG), create_image()) == set()
