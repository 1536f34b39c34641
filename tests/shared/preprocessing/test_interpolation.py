from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from shared.preprocessing.interpolation import interpolate_label_map
from shared.preprocessing.resampling import resample_volume

SHAPES = st.tuples(st.integers(1, 12), st.integers(1, 12), st.integers(1, 12))


@given(input_shape=SHAPES, shape=SHAPES, slab_slice_count=st.integers(1, 5), seed=st.integers(0, 99))
def test_label_map_of_sparse_foreground_matches_scipy(input_shape, shape, slab_slice_count, seed):
    rng = np.random.default_rng(seed)
    scores = rng.random((3, *input_shape), np.float32)
    scores[0] = 1
    for class_index in (1, 2):
        scores[class_index, *rng.integers(input_shape)] = 30
    expected = ndimage.zoom(scores, np.divide((3, *shape), scores.shape), order=1, mode="nearest", grid_mode=True)
    with patch("shared.preprocessing.slabs._MAX_SLAB_VOXELS", 500):
        actual = interpolate_label_map(torch.from_numpy(scores).split(slab_slice_count, 1), input_shape[0], shape)
    np.testing.assert_allclose(np.take_along_axis(expected, actual[None], 0)[0], expected.max(0), atol=1e-4)


@pytest.mark.parametrize(
    ("input_shape", "shape"), [((20, 1), (7, 1)), ((20, 1), (40, 1)), ((20, 4), (7, 1)), ((9, 4), (1, 1))]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_resampling_to_one_column_matches_pillow(input_shape, shape, axis):
    plane = np.random.default_rng(0).random(input_shape, np.float32)
    output = torch.empty(shape).unsqueeze(axis)
    resample_volume(np.expand_dims(plane, axis), np.asarray, output)
    expected = np.asarray(Image.fromarray(plane).resize(shape[::-1], Image.Resampling.BILINEAR))
    np.testing.assert_allclose(output.squeeze(axis), expected, atol=1e-5)
