"""A scan in three planes, with a label map outlined."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from shared.html.display import DISPLAY_DIRECTIONS, EDGE_LABELS
from shared.io.orientation import Orientation
from shared.io.scan import Geometry, Scan
from shared.preprocessing.intensity import compute_intensity_window, normalize_intensities


def render_three_planes(
    scan: Scan,
    label_map: np.ndarray,
    get_color: Callable[[int], str],
    view_size: int,
    focus_mask: np.ndarray | None = None,
) -> Image.Image:
    """Return the axial, coronal and sagittal views of the first channel, side by side.

    Args:
        scan: The scan.
        label_map: The label values to outline, on the scan's grid.
        get_color: Returns the #RRGGBB color of a label value.
        view_size: The side of each square view, in pixels.
        focus_mask: Each view shows the slice in which this has the largest area. By default, `label_map`.
    """
    orientation = Orientation.from_geometry(scan.geometry, DISPLAY_DIRECTIONS)
    geometry = orientation.transform_geometry(scan.geometry)
    image = orientation.apply(scan.voxels[0])
    focus_mask = orientation.apply(label_map if focus_mask is None else focus_mask)
    label_map = orientation.apply(label_map)
    window = compute_intensity_window(image)
    views = Image.new("RGB", (3 * view_size, view_size))
    draw = ImageDraw.Draw(views)
    for axis in range(3):
        plane_axes = tuple(plane_axis for plane_axis in range(3) if plane_axis != axis)
        if any(image.shape[plane_axis] == 1 for plane_axis in plane_axes):
            continue
        areas = np.count_nonzero(focus_mask, axis=plane_axes)
        slice_index = int(areas.argmax()) if areas.any() else len(areas) // 2
        view = _render_view(
            normalize_intensities(np.moveaxis(image, axis, 0)[slice_index], window),
            np.moveaxis(label_map, axis, 0)[slice_index],
            _compute_view_shape(geometry, plane_axes, view_size),
            get_color,
        )
        left = axis * view_size
        views.paste(view, (left + (view_size - view.width) // 2, (view_size - view.height) // 2))
        if geometry.has_physical_spacing:
            for edge_label, offset in zip(EDGE_LABELS[axis][:2], (2, view_size - 10), strict=True):
                draw.text((left + offset, view_size // 2), edge_label, "white", stroke_width=1, stroke_fill="black")
    return views


def _render_view(
    image_slice: np.ndarray, label_slice: np.ndarray, size: tuple[int, int], get_color: Callable[[int], str]
) -> Image.Image:
    view = Image.fromarray((image_slice * 255).astype(np.uint8))
    view = view.resize(size, Image.Resampling.BILINEAR).convert("RGB")
    label_slice = np.asarray(Image.fromarray(label_slice.astype(np.int32)).resize(size, Image.Resampling.NEAREST))
    for value in np.unique(label_slice[label_slice > 0]).tolist():
        mask = label_slice == value
        view.paste(get_color(value), mask=Image.fromarray(mask & ~ndimage.binary_erosion(mask)))
    return view


def _compute_view_shape(geometry: Geometry, plane_axes: tuple[int, ...], view_size: int) -> tuple[int, int]:
    """Return the (width, height) in pixels that preserves the physical aspect ratio of a slice."""
    extent_mm = (geometry.spacing * geometry.shape)[list(plane_axes)]
    height, width = (max(1, round(size)) for size in extent_mm * view_size / extent_mm.max())
    return width, height
