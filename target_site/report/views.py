"""Slice views of a case in three planes. The slices of a plane form one sprite image, and so do its labels."""

import base64
import io
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import Field

from shared.html.display import DISPLAY_DIRECTIONS, EDGE_LABELS, PLANE_NAMES, get_structure_color
from shared.io.orientation import Orientation
from shared.io.scan import Geometry
from shared.storage.schemas import StrictSchema
from target_site.report.baseline import BaselineLabelMap
from target_site.report.stored_grid import StoredGrid

_MAX_SIDE_PIXELS = 256
_PRIMARY_PLANE_SLICE_COUNT = 20
_SECONDARY_PLANE_SLICE_COUNT = 7
_MIN_ALIGNED_COSINE = np.cos(np.radians(20))
_DIRECTION_LABELS = ("IS", "PA", "LR")
"""For each plane, the negative and the positive direction of its normal in RAS+."""
_PALETTE = bytes(3) + b"".join(bytes.fromhex(get_structure_color(index)[1:]) for index in range(255))


class PlaneView(StrictSchema):
    """Some slices of one plane. The images are data URIs, and `width` and `height` are those of one slice."""

    title: str
    edge_labels: Annotated[str, Field(alias="edges")]
    """The anatomical direction at the left, right, top and bottom edge. Empty for a 2D raster image."""
    width: int
    height: int
    slice_positions: Annotated[tuple[str, ...], Field(alias="places")]
    """Each slice's world coordinate as text, such as "S 12 mm"."""
    initial_slice_index: Annotated[int, Field(alias="start")]
    scan_uri: Annotated[str, Field(alias="scan")]
    adapted_overlay_uri: Annotated[str, Field(alias="after")]
    baseline_overlay_uri: Annotated[str | None, Field(alias="before")]
    corrected_overlay_uri: Annotated[str | None, Field(alias="corrected")] = None
    axis: int = 0
    """The display axis along which the slices lie."""
    slice_fractions: tuple[float, ...] = ()
    """Each slice's center, from 0 to 1 along `axis`. Empty in older views, whose overlays hold only boundaries."""


class CaseViews(StrictSchema):
    """The views of one case, in two sizes."""

    stacks: tuple[PlaneView, ...]
    key_slices: tuple[PlaneView, ...]
    """One slice of each plane, for a report whose size limit excludes the stacks."""
    baseline: BaselineLabelMap | None = None
    """None if the model is not adapted."""
    native_grid: StoredGrid | None = None
    """The grid of the scan, and so of a correction. None in older views."""


def render_views(
    image: np.ndarray,
    label_map: np.ndarray,
    baseline_label_map: np.ndarray | None,
    geometry: Geometry,
    native_geometry: Geometry | None = None,
) -> CaseViews:
    """Render arrays of shape (slices, rows, columns) on `geometry`. The plane of those slices is the first view.

    `native_geometry` is the scan's grid, if the arrays were resampled.
    """
    native_geometry = native_geometry or geometry
    orientation = Orientation.from_geometry(geometry, DISPLAY_DIRECTIONS)
    display_geometry = orientation.transform_geometry(geometry)
    volumes = [orientation.apply(volume) for volume in (image, label_map, baseline_label_map) if volume is not None]
    stacks: list[PlaneView] = []
    key_slices: list[PlaneView] = []
    for axis in np.argsort(orientation.axis_order).tolist():
        is_primary = not stacks
        if not is_primary and 1 in np.delete(display_geometry.shape, axis):
            continue
        plane_image, *label_maps = (np.moveaxis(volume, axis, 0) for volume in volumes)
        max_slice_count = _PRIMARY_PLANE_SLICE_COUNT if is_primary else _SECONDARY_PLANE_SLICE_COUNT
        slice_indices, key_index = _select_slices(label_maps, max_slice_count)
        stacks.append(_render_plane(plane_image, label_maps, slice_indices, key_index, axis, display_geometry))
        key_slices.append(_render_plane(plane_image, label_maps, slice_indices[[key_index]], 0, axis, display_geometry))
    baseline = None
    if baseline_label_map is not None:
        baseline = BaselineLabelMap.from_label_map(baseline_label_map, geometry, native_geometry)
    native_grid = StoredGrid.from_geometry(native_geometry)
    return CaseViews(stacks=tuple(stacks), key_slices=tuple(key_slices), baseline=baseline, native_grid=native_grid)


def add_corrected_overlay(plane: PlaneView, label_map: np.ndarray, geometry: Geometry) -> PlaneView:
    """Return `plane` with an overlay of `label_map`, which holds uint8 class indices on the scan's `geometry`."""
    if not plane.slice_fractions:
        return plane
    volume = np.moveaxis(Orientation.from_geometry(geometry, DISPLAY_DIRECTIONS).apply(label_map), plane.axis, 0)
    slice_indices = (np.array(plane.slice_fractions) * len(volume)).astype(int)
    overlay_uri = _render_overlay(volume[slice_indices], plane.height, plane.width)
    return plane.model_copy(update={"corrected_overlay_uri": overlay_uri})


def _select_slices(label_maps: list[np.ndarray], max_slice_count: int) -> tuple[np.ndarray, int]:
    """Return evenly spaced slice indices that span the foreground, and which of them has the largest area."""
    areas = [np.array([np.count_nonzero(plane) for plane in label_map]) for label_map in label_maps]
    foreground_indices = np.flatnonzero(np.sum(areas, axis=0))
    first_index = 0
    last_index = len(areas[0]) - 1
    if len(foreground_indices):
        first_index = max(foreground_indices[0] - 1, first_index)
        last_index = min(foreground_indices[-1] + 1, last_index)
    slice_indices = np.unique(np.linspace(first_index, last_index, max_slice_count).round().astype(int))
    selected_areas = areas[0][slice_indices]
    return slice_indices, int(selected_areas.argmax()) if selected_areas.any() else len(slice_indices) // 2


def _render_plane(
    image: np.ndarray,
    label_maps: list[np.ndarray],
    slice_indices: np.ndarray,
    initial_slice_index: int,
    axis: int,
    geometry: Geometry,
) -> PlaneView:
    extent_mm = np.delete(geometry.spacing * geometry.shape, axis)
    height, width = (max(1, round(length)) for length in extent_mm * _MAX_SIDE_PIXELS / extent_mm.max())
    pixels = (image[slice_indices].astype(np.float32) * 255).astype(np.uint8)
    sprite = Image.fromarray(pixels.reshape(-1, image.shape[2]))
    sprite_size = (min(sprite.width, width), min(sprite.height, height * len(slice_indices)))
    overlay_uris = [_render_overlay(label_map[slice_indices], height, width) for label_map in label_maps]
    return PlaneView(
        title=get_plane_title(axis, geometry),
        edge_labels=EDGE_LABELS[axis] if geometry.has_physical_spacing else "",
        width=width,
        height=height,
        slice_positions=tuple(format_slice_position(index, axis, geometry) for index in slice_indices),
        initial_slice_index=initial_slice_index,
        scan_uri=_encode_data_uri(sprite.resize(sprite_size, Image.Resampling.BILINEAR), "jpeg", quality=70),
        adapted_overlay_uri=overlay_uris[0],
        baseline_overlay_uri=overlay_uris[1] if len(overlay_uris) > 1 else None,
        axis=axis,
        slice_fractions=((slice_indices + 0.5) / len(image)).round(6).tolist(),
    )


def get_plane_title(axis: int, geometry: Geometry) -> str:
    """Return the anatomical name of the planes across display `axis`."""
    if not geometry.has_physical_spacing:
        return "Picture"
    is_oblique = abs(geometry.directions[axis] @ DISPLAY_DIRECTIONS[axis]) < _MIN_ALIGNED_COSINE
    return f"{PLANE_NAMES[axis]}, oblique" if is_oblique else PLANE_NAMES[axis]


def format_slice_position(slice_index: int, axis: int, geometry: Geometry) -> str:
    """Return the coordinate of the slice's center along the nearest world axis, as viewers show it."""
    if not geometry.has_physical_spacing:
        return ""
    center = (np.array(geometry.shape) - 1) / 2
    center[axis] = slice_index
    offset_mm = (geometry.affine @ [*center, 1])[2 - axis]
    return f"{_DIRECTION_LABELS[axis][int(offset_mm >= 0)]} {abs(offset_mm):.0f} mm"


def _render_overlay(label_map: np.ndarray, height: int, width: int) -> str:
    """Return the filled structures in their colors. The page traces their boundaries at the screen's resolution."""
    row_indices, column_indices = (
        ((np.arange(output_length) + 0.5) * input_length / output_length).astype(int)
        for input_length, output_length in zip(label_map.shape[1:], (height, width), strict=True)
    )
    resized = label_map.take(column_indices, 2).take(row_indices, 1)
    sprite = Image.fromarray(resized.reshape(-1, width))
    sprite.putpalette(_PALETTE[: 3 * int(label_map.max()) + 3])
    return _encode_data_uri(sprite, "png", transparency=0, compress_level=3)


def _encode_data_uri(image: Image.Image, image_format: str, **save_options: Any) -> str:
    stream = io.BytesIO()
    image.save(stream, image_format, **save_options)
    return f"data:image/{image_format};base64,{base64.b64encode(stream.getvalue()).decode()}"
