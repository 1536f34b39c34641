"""A preprocessed case. Voxels stay on disk, so memory does not grow with the cohort."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from shared.storage.atomic import open_atomic_file

IGNORED_CLASS = 255
"""Marks the voxels without annotation in a stored label map. A plan has at most 254 structures."""

_FOREGROUND_SAMPLES_PER_CLASS = 128
_ANNOTATED_SAMPLE_COUNT = 1024


@dataclass(frozen=True, eq=False)
class PreprocessedCase:
    """The array files of a case on the plan's grid.

    Attributes:
        name: The case name.
        image_file: The normalized image.
        spacing: The voxel size in mm along (slices, rows, columns).
        label_file: The class indices. None for an unlabeled case.
        foreground_coordinates: For each structure present, sampled (n, 3) voxel indices to center patches on.
        annotated_indices: Sampled (n, 3) indices of annotated voxels. None if the case has no ignored voxels.
    """

    name: str
    image_file: Path
    spacing: tuple[float, ...]
    label_file: Path | None = None
    foreground_coordinates: tuple[np.ndarray, ...] = ()
    annotated_coordinates: np.ndarray | None = None

    def load_image(self) -> np.ndarray:
        """Return the memory-mapped float16 (channels, slices, rows, columns) image."""
        return np.load(self.image_file, mmap_mode="c")

    def load_label_map(self) -> np.ndarray:
        """Return uint8 (slices, rows, columns) classes, with ignored voxels as 0. Memory-mapped if none is ignored."""
        targets = self.load_targets()
        return targets if self.annotated_coordinates is None else targets * (targets != IGNORED_CLASS)

    def load_targets(self) -> np.ndarray:
        """Return the memory-mapped uint8 (slices, rows, columns) classes, with IGNORED_CLASS at ignored voxels."""
        if self.label_file is None:
            raise ValueError(f"label_file of case {self.name!r} is None, expected a labeled case")
        return np.load(self.label_file, mmap_mode="c")

    def find_incomplete_classes(self) -> set[int]:
        """Return the structures that border on ignored voxels, so that their true extent is unknown."""
        if self.annotated_coordinates is None:
            return set()
        targets = self.load_targets()
        adjacent_classes = targets[ndimage.binary_dilation(targets == IGNORED_CLASS)]
        return set(np.unique(adjacent_classes).tolist()) - {0, IGNORED_CLASS}

    @property
    def shape(self) -> tuple[int, ...]:
        """The voxel counts along (slices, rows, columns)."""
        return self.load_image().shape[1:]

    def attach_label_map(self, label_file: Path) -> "PreprocessedCase":
        """Return a copy of this case with the reference labels or pseudo-labels in `label_file`."""
        label_map = np.load(label_file, mmap_mode="r")
        is_annotated = label_map != IGNORED_CLASS
        foreground_indices = np.flatnonzero(is_annotated & (label_map > 0))
        foreground_classes = label_map.reshape(-1)[foreground_indices]
        foreground_coordinates = tuple(
            _sample_indices(
                foreground_indices[foreground_classes == class_index], _FOREGROUND_SAMPLES_PER_CLASS, label_map.shape
            )
            for class_index in np.unique(foreground_classes)
        )
        annotated_indices = None
        if not is_annotated.all():
            annotated_indices = _sample_indices(np.flatnonzero(is_annotated), _ANNOTATED_SAMPLE_COUNT, label_map.shape)
        return replace(
            self,
            label_file=label_file,
            foreground_coordinates=foreground_coordinates,
            annotated_coordinates=annotated_indices,
        )


def _sample_indices(flat_indices: np.ndarray, sample_count: int, shape: tuple[int, ...]) -> np.ndarray:
    sampled_indices = np.random.default_rng(0).choice(flat_indices, sample_count)
    return np.stack(np.unravel_index(sampled_indices, shape), axis=1).astype(np.int32)


def save_array(path: Path, array: np.ndarray) -> Path:
    """Write `array` atomically as a C-order .npy file with mode 0600, and return `path`."""
    with open_atomic_file(path, private=True) as stream:
        np.save(stream, np.ascontiguousarray(array))
    return path
