"""Per-class masks and voxel counts of a label map."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

Box = tuple[slice, ...]


def iterate_class_masks(
    label_map: np.ndarray, class_order: Sequence[int] = ()
) -> Iterator[tuple[int, Box, np.ndarray]]:
    """Yield the class index, the bounding box and the mask within that box of each foreground class present.

    A non-empty `class_order` selects the classes and sets their order.
    """
    if (foreground_box := _find_foreground_box(label_map)) is None:
        return
    boxes = dict(enumerate(ndimage.find_objects(label_map[foreground_box]), start=1))
    for class_index in class_order or boxes:
        if relative_box := boxes.get(class_index):
            box = tuple(
                slice(outer.start + inner.start, outer.start + inner.stop)
                for outer, inner in zip(foreground_box, relative_box, strict=True)
            )
            yield class_index, box, label_map[box] == class_index


def count_voxels_by_class(label_map: np.ndarray, structure_count: int) -> np.ndarray:
    """Return the voxel count of each foreground class, with shape (structure_count,)."""
    region = label_map[_find_foreground_box(label_map) or slice(0)]
    return np.bincount(region[region > 0], minlength=structure_count + 1)[1:]


def _find_foreground_box(label_map: np.ndarray) -> Box | None:
    """Reductions are vectorized, so they take a small part of the time that `ndimage.find_objects` would."""
    box = []
    for _ in range(label_map.ndim):
        indices = np.flatnonzero(label_map.max(tuple(range(1, label_map.ndim)), initial=0))
        if not len(indices):
            return None
        box.append(slice(int(indices[0]), int(indices[-1]) + 1))
        label_map = label_map[box[-1]].max(0)
    return tuple(box)
