"""Writing a binary DICOM SEG (PS3.3 A.51) on the acquired slices of a series.

The geometry is measured from the slice positions. A source's SliceThickness and SpacingBetweenSlices are often
absent or wrong, and readers position frames by them.

dcmqi copies each frame into one orthogonal grid with one slice spacing, and ignores the frame's in-plane offset. No
header value makes it convert a series with gantry tilt correctly. For uneven gaps, it leaves a grid slice empty if no
slice was acquired there.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import SegmentationStorage, generate_uid

from shared.config.structure import Structure
from shared.io.dicom.authorship import PRODUCT_NAME
from shared.io.dicom.colors import convert_to_cielab
from shared.io.dicom.derived_objects import (
    build_algorithm_sequence,
    build_code_sequence,
    build_dataset,
    build_header,
    build_terminology,
    describe_result,
    encode_dataset,
    format_decimals,
    format_long_string,
    format_short_text,
)
from shared.io.dicom.pixels import SeriesLayout
from shared.io.dicom.series import DicomSeries
from shared.io.dicom.source_series import SourceSeries
from shared.io.labels.segments import Code
from shared.io.labels.terminology import resolve_concepts
from shared.io.result_summary import ResultSummary

_THICKNESS_TOLERANCE = 0.02
_SOURCE_IMAGE = Code("DCM", "121322", "Source Image for Image Processing Operation")
_SEGMENTATION = Code("DCM", "113076", "Segmentation")


def encode_seg(
    values: np.ndarray, series: DicomSeries, structures: Sequence[Structure], summary: ResultSummary
) -> bytes:
    """Return the contents of a SEG that references `series`.

    Only the structures that occur become segments, because Slicer assigns names by position among the non-empty
    segments. If none occurs, every structure is an empty segment, since a SEG needs at least one.

    Args:
        values: Label values on the grid that `series.read` returns.
        series: A series for which `find_export_error` returns None.
        structures: The name and code of each label value.
        summary: The model, review status and colors.
    """
    source = SourceSeries.from_series(series)
    layout = source.layout
    segmentation = _build_header(source, summary)
    values = source.resample_to_slices(values)
    structures, frames = _select_frames(values, structures)
    # With a frame on every slice, `evaluate` can rebuild the regular grid without the series.
    if layout.geometry.slice_stack:
        frames = sorted({*frames, *((0, slice_index) for slice_index in range(values.shape[2]))})
    segmentation.SegmentSequence = [
        _build_segment(number, structure, summary) for number, structure in enumerate(structures, start=1)
    ]
    segmentation.PerFrameFunctionalGroupsSequence = [
        _build_frame_groups(segment_index + 1, slice_index, layout, source.slice_references[slice_index])
        for segment_index, slice_index in frames
    ]
    _add_geometry(segmentation, layout, [slice_index for _, slice_index in frames])
    segmentation.NumberOfFrames = len(frames)
    segmentation.add_new("PixelData", "OB", _pack_frames(values, structures, frames))
    return encode_dataset(segmentation)


def _select_frames(
    values: np.ndarray, structures: Sequence[Structure]
) -> tuple[list[Structure], list[tuple[int, int]]]:
    """Return the structures that become segments, and the (segment index, slice index) of each frame."""
    slice_values = [set(np.unique(plane[plane > 0]).tolist()) for plane in values.T]
    present_values = set().union(*slice_values)
    selected = [structure for structure in structures if structure.value in present_values] or list(structures)
    # Readers take the volume's extent from the frames, so the first and last slice have one even if they are empty.
    frames = {(0, 0), (0, len(slice_values) - 1)}
    for segment_index, structure in enumerate(selected):
        slice_indices = [index for index, present in enumerate(slice_values) if structure.value in present]
        frames.update((segment_index, slice_index) for slice_index in slice_indices or [0])
    return selected, sorted(frames)


def _pack_frames(values: np.ndarray, structures: Sequence[Structure], frames: Sequence[tuple[int, int]]) -> bytes:
    """Return the PixelData, in which frames are not padded. Any 8 frames end on a byte boundary."""
    chunks = []
    for start in range(0, len(frames), 8):
        masks = [structures[segment].value == values[..., index].T for segment, index in frames[start : start + 8]]
        chunks.append(np.packbits(masks, bitorder="little").tobytes())
    data = b"".join(chunks)
    return data + bytes(len(data) % 2)


def _build_header(source: SourceSeries, summary: ResultSummary) -> Dataset:
    header = build_header(source.header, SegmentationStorage, "SEG", 9000, summary)
    organization_uid = generate_uid(None)
    dimensions = {
        "ReferencedSegmentNumber": "SegmentIdentificationSequence",
        "ImagePositionPatient": "PlanePositionSequence",
    }
    attributes = build_dataset(
        FrameOfReferenceUID=source.frame_of_reference_uid,
        ReferencedSeriesSequence=source.series_references,
        ContentDate=header.InstanceCreationDate,
        ContentTime=header.InstanceCreationTime,
        ContentLabel="SEGBRIDGE",
        ContentDescription=summary.model_description,
        ImageComments=format_short_text(describe_result(summary)),
        ContentCreatorName=None,
        ImageType=["DERIVED", "PRIMARY"],
        SegmentationType="BINARY",
        SegmentsOverlap="NO",
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        PixelRepresentation=0,
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        LossyImageCompression="01" if source.header.get("LossyImageCompression") == "01" else "00",
        DimensionOrganizationSequence=[build_dataset(DimensionOrganizationUID=organization_uid)],
        DimensionIndexSequence=[
            build_dataset(
                DimensionOrganizationUID=organization_uid,
                DimensionIndexPointer=Tag(keyword),
                FunctionalGroupPointer=Tag(group),
                DimensionDescriptionLabel=keyword,
            )
            for keyword, group in dimensions.items()
        ],
    )
    header.update(attributes)
    return header


def _add_geometry(segmentation: Dataset, layout: SeriesLayout, slice_indices: Sequence[int]) -> None:
    """Add the frame size, orientation and pixel measures. With uneven gaps, each frame has its own thickness."""
    frame = layout.slice_frames[0]
    pixel_spacing = np.linalg.norm(frame.pixel_steps, axis=1)
    orientation = format_decimals((frame.pixel_steps / pixel_spacing[:, None]).ravel())
    voxel_volume = abs(np.linalg.det(layout.geometry.affine))
    slice_spacing = voxel_volume / np.linalg.norm(np.cross(*frame.pixel_steps))

    def build_measures(thickness: float) -> list[Dataset]:
        measures = build_dataset(
            PixelSpacing=format_decimals(pixel_spacing[::-1]),
            SliceThickness=format_decimals([thickness]),
            SpacingBetweenSlices=format_decimals([slice_spacing]),
        )
        return [measures]

    shared_groups = build_dataset(PlaneOrientationSequence=[build_dataset(ImageOrientationPatient=orientation)])
    slice_stack = layout.geometry.slice_stack
    if slice_stack and not np.allclose(slice_stack.thicknesses_mm, slice_spacing, rtol=_THICKNESS_TOLERANCE):
        for groups, slice_index in zip(segmentation.PerFrameFunctionalGroupsSequence, slice_indices, strict=True):
            groups.PixelMeasuresSequence = build_measures(slice_stack.thicknesses_mm[slice_index])
    else:
        shared_groups.PixelMeasuresSequence = build_measures(slice_spacing)
    segmentation.SharedFunctionalGroupsSequence = [shared_groups]
    segmentation.Columns, segmentation.Rows = frame.shape


def _build_segment(number: int, structure: Structure, summary: ResultSummary) -> Dataset:
    return build_dataset(
        SegmentNumber=number,
        SegmentLabel=format_long_string(structure.name),
        SegmentDescription=structure.name,  # Unlike SegmentLabel, it can hold any name exactly.
        RecommendedDisplayCIELabValue=convert_to_cielab(summary.colors[structure.name]),
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=PRODUCT_NAME,
        SegmentationAlgorithmIdentificationSequence=build_algorithm_sequence(),
        **build_terminology(resolve_concepts(structure), "SegmentedPropertyTypeCodeSequence"),
    )


def _build_frame_groups(
    segment_number: int, slice_index: int, layout: SeriesLayout, reference: dict[str, Any]
) -> Dataset:
    source_image = build_dataset(
        **reference,
        SpatialLocationsPreserved="YES",
        PurposeOfReferenceCodeSequence=build_code_sequence(_SOURCE_IMAGE),
    )
    derivation = build_dataset(
        SourceImageSequence=[source_image], DerivationCodeSequence=build_code_sequence(_SEGMENTATION)
    )
    position = format_decimals(layout.slice_frames[slice_index].origin)
    return build_dataset(
        DerivationImageSequence=[derivation],
        FrameContentSequence=[build_dataset(DimensionIndexValues=[segment_number, slice_index + 1])],
        PlanePositionSequence=[build_dataset(ImagePositionPatient=position)],
        SegmentIdentificationSequence=[build_dataset(ReferencedSegmentNumber=segment_number)],
    )
