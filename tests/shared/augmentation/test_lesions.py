import numpy as np
import pytest
import torch

from shared.augmentation.copy_paste import apply_copy_paste, find_variable_location_classes
from shared.augmentation.intensity import invert_extreme_tissue
from shared.preprocessing.preprocessed_case import PreprocessedCase, save_array


def test_variable_location_is_measured_relative_to_body(tmp_path):
    rng = np.random.default_rng(0)
    cases = []
    for index in range(12):
        label_map = np.zeros((3, 80, 80), np.uint8)
        image = np.zeros((1, 3, 80, 80), np.float16)
        top, left = rng.integers(40, size=2)
        row, column = rng.integers(36, size=2)
        image[..., top : top + 40, left : left + 40] = 0.5
        label_map[:, top + 5 : top + 12, left + 5 : left + 12] = 1
        label_map[:, top + row : top + row + 4, left + column : left + column + 4] = 2
        case = PreprocessedCase(str(index), save_array(tmp_path / f"{index}.npy", image), (1.0, 1.0, 1.0))
        cases.append(case.attach_label_map(save_array(tmp_path / f"{index}-labels.npy", label_map)))
    assert find_variable_location_classes(cases, 3) == (2,)


@pytest.mark.parametrize("seed", range(8))
def test_copy_paste_transfers_labels_without_mirroring(seed):
    images = torch.full((2, 1, 3, 48, 48), 0.3)
    labels = torch.zeros(2, 3, 48, 48, dtype=torch.uint8)
    image = images[1]
    label_map = labels[1]
    corners = {1: (20, 20), 2: (20, 28), 3: (28, 20)}
    for index, (row, column) in (corners | {4: (2, 2)}).items():
        label_map[:, row : row + 7, column : column + 7] = index
    image[0][label_map > 0] = 0.9
    torch.manual_seed(seed)
    pasted_images, pasted_labels = apply_copy_paste(images, labels, (1, 2, 3), probability=1.0)
    image = pasted_images[0]
    label_map = pasted_labels[0]
    assert torch.bincount(label_map.flatten())[1:].tolist() == [147] * 3
    assert image[0][label_map > 0].mean() > 0.7 > 0.35 > image[0][label_map == 0].mean()
    first, second, third = (np.argwhere(label_map[0].numpy() == index).mean(axis=0) for index in corners)
    assert np.linalg.det([second - first, third - first]) == pytest.approx(-64)
    assert not labels[0].any()


def test_tissue_inversion_brightens_fluid_and_preserves_lesion_contrast():
    image = torch.zeros(1, 64, 64)
    label_map = torch.zeros(1, 64, 64, dtype=torch.uint8)
    image[:, 8:56, 8:56] = 0.4
    image[:, 16:24, 16:24] = 0.1
    image[:, 36:48, 36:48] = 0.7
    label_map[:, 36:48, 36:48] = 1
    torch.manual_seed(0)
    results = invert_extreme_tissue(image.expand(20, 1, 64, 64), label_map.expand(20, 1, 64, 64))[:, 0]
    air, fluid, tissue, lesion = (results[:, index, index] for index in (2, 20, 30, 42))
    assert (fluid > lesion).any()
    assert (lesion > 1.5 * tissue).all()
    assert (air == 0).all()
