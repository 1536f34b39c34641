"""Skipping slices never costs a lesion or a whole organ."""

from dataclasses import replace

import numpy as np
import pytest

from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.io.scan import Geometry
from shared.models.model import Model
from shared.preprocessing.resampling import ResamplingGrid
from target_site.prediction.result_segmenter import ResultSegmenter
from tests.helpers import CPU_FLOAT32_CONTEXT
from tests.shared.inference.helpers import create_threshold_network

ORGAN = StructureStatistics(20, np.log(20), 0.3, True, True)  # Its probes are every fifth slice.
GEOMETRY = Geometry((32, 32, 61), np.diag([2.0, 2.0, 2.0, 1.0]))


def segment_label_map(label_map, second_structure):
    """Return the class indices of the result for an image that equals `label_map`, and the predicted slice count."""
    network = create_threshold_network()
    batch_sizes = []
    network.classifier.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    model = Model(network, CohortStatistics(20, (ORGAN, second_structure), 2.0, (0.0, 0.0, 0.0)), bank=None)
    grid = ResamplingGrid.from_geometry(GEOMETRY, network.plan.preprocessing)
    segmenter = ResultSegmenter(model, CPU_FLOAT32_CONTEXT, overlap=0.5)
    result, _, _ = segmenter.segment_image(label_map[None].astype(np.float16), grid, GEOMETRY)
    return np.searchsorted(network.plan.label_values, grid.orientation.apply(result.voxels)), sum(batch_sizes)


@pytest.fixture
def label_map():
    label_map = np.zeros((61, 32, 32), np.uint8)
    label_map[3:14, 2:12, 2:12] = 1
    label_map[3:14, 16:26, 16:26] = 2
    return label_map


def test_organs_are_found_whole_from_under_half_of_the_slices(label_map):
    result, slice_count = segment_label_map(label_map, ORGAN)
    np.testing.assert_array_equal(result, label_map)
    assert slice_count < len(label_map) / 2


@pytest.mark.parametrize(
    "structure",
    [replace(ORGAN, has_variable_location=True), replace(ORGAN, is_single_component=False), None],
)
def test_one_voxel_between_probes_is_kept_if_the_structure_can_have_several_components(label_map, structure):
    label_map[42, 30, 30] = 2
    np.testing.assert_array_equal(segment_label_map(label_map, structure)[0], label_map)


def test_flat_organ_between_probes_is_found(label_map):
    label_map[label_map == 2] = 0
    label_map[42, 2:30, 2:30] = 2
    np.testing.assert_array_equal(segment_label_map(label_map, ORGAN)[0], label_map)
