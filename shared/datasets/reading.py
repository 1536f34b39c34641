"""Format-independent reading of a case's image and label voxels."""

from dataclasses import replace

import numpy as np

from shared.datasets.case import Case, CaseLabels
from shared.errors import InputError
from shared.io.labels.source import RasterizedLabels
from shared.io.orientation import reorient_to_reference
from shared.io.scan import Geometry, Scan


def read_scan(case: Case) -> Scan:
    """Return the selected channels of a case, on the grid of its first image."""
    first_volume, *other_volumes = case.images
    voxels, geometry = first_volume.read()
    channels = list(voxels)
    for volume in other_volumes:
        volume_voxels, volume_geometry = volume.read()
        titles = (volume.display_name, first_volume.display_name)
        channels += [
            reorient_to_reference(channel, volume_geometry, geometry, names=titles) for channel in volume_voxels
        ]
    if case.channel_indices is not None:
        if (max_index := max(case.channel_indices)) >= len(channels):
            raise InputError(f"it has no channel {max_index}. Give --channel an index from 0 to {len(channels) - 1}.")
        channels = [channels[index] for index in case.channel_indices]
    for channel in channels:
        if not np.fmin.reduce(channel, axis=None) < np.fmax.reduce(channel, axis=None):
            raise InputError("the image is blank: every voxel has one value. Export it again.")
    return Scan(np.stack(channels) if other_volumes or case.channel_indices else voxels, geometry)


def read_labels(
    labels: CaseLabels,
    *,
    reference_geometry: Geometry | None = None,
    titles: tuple[str, str] = ("the label", "the image"),
) -> RasterizedLabels:
    """Return the mapped label values, with ignored voxels as background.

    Args:
        labels: The source and its value mapping.
        reference_geometry: The grid to read on. None requires a source with `has_scan_geometry`.
        titles: How an error message names the labels and the reference grid.
    """
    label_map = labels.source.rasterize(reference_geometry, labels.build_value_mapper(), titles)
    if labels.ignored_value is None:
        return label_map
    ignored_mask = label_map.voxels == labels.ignored_value
    if not ignored_mask.any():
        return label_map
    return replace(label_map, voxels=label_map.voxels * ~ignored_mask, ignored_mask=ignored_mask)
