import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from shared.errors import InputError
from target_site.review.runs import apply_runs, encode_runs

LABEL_VALUES = (0, 850, 3)


@given(arrays(np.uint16, array_shapes(min_dims=3, max_dims=3), elements=st.sampled_from(LABEL_VALUES)))
def test_runs_decode_to_the_class_indices_and_restore_the_label_values(voxels):
    voxels = voxels.T[::-1]
    runs = encode_runs(voxels, LABEL_VALUES)
    class_indices = [0] * voxels.size
    for start, length, class_index in runs.tolist():
        class_indices[start : start + length] = [class_index] * length
    assert class_indices == [LABEL_VALUES.index(value) for value in voxels.flat]
    background = np.zeros(voxels.shape, np.uint8)
    np.testing.assert_array_equal(apply_runs(background, runs.ravel().tolist(), LABEL_VALUES), voxels)
    assert not background.any()


@pytest.mark.parametrize(
    "runs", [[0, 1], [-1, 1, 1], [7, 2, 1], [0, 0, 1], [3, -2, 1], [0, 1, 3], [0, 1, -1], [0, 4, 1, 3, 1, 2]]
)
def test_invalid_runs_are_rejected(runs):
    with pytest.raises(InputError, match="runs"):
        apply_runs(np.zeros((2, 2, 2), np.uint8), runs, LABEL_VALUES)
