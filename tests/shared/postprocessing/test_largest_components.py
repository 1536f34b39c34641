import numpy as np

from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.postprocessing.connected_components import keep_largest_components


def create_cohort(volume_ml, *single_component_flags):
    structures = tuple(StructureStatistics(10, np.log(volume_ml), 0.2, flag) for flag in single_component_flags)
    return CohortStatistics(10, structures, 10.0, (1.0, 1.0, 1.0))


def test_only_single_component_structures_lose_secondary_components():
    label_map = np.array([[[1, 1, 0, 1, 0, 2, 2, 0, 2]]], np.uint8)
    actual = keep_largest_components(label_map, create_cohort(2, True, False), (10, 10, 10))
    assert actual.ravel().tolist() == [1, 1, 0, 0, 0, 2, 2, 0, 2]


def test_small_component_is_removed_unless_it_touches_image_border():
    label_map = np.zeros((5, 5, 5), np.uint8)
    label_map[2, 2, 2] = 1
    label_map[0, 2, 2] = 2
    actual = keep_largest_components(label_map, create_cohort(150, True, True), (10, 10, 10))
    assert np.unique(actual).tolist() == [0, 2]
