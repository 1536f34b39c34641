"""Label files written from arrays by their formats' specifications, without the code under test."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.pixels import pack_bits

from shared.datasets.discovery import find_dataset
from shared.datasets.reading import read_labels, read_scan

SHAPE = (13, 11, 6)
IMAGE = np.random.default_rng(0).integers(0, 2000, SHAPE).astype(np.int16)
LPS_AFFINE = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Voxel indices are LPS+ mm."""


def create_box(start, stop):
    mask = np.zeros(SHAPE, bool)
    mask[*map(slice, start, stop)] = True
    return mask


LIVER = create_box((1, 1, 1), (6, 7, 5))
SPLEEN = create_box((8, 2, 2), (12, 5, 4))
KIDNEY = create_box((8, 7, 1), (10, 9, 3))
TUMOR = create_box((2, 2, 2), (4, 5, 3))


def write_nrrd(path, voxels, origin=(0, 0, 0), segments=(), directions="(1,0,0) (0,1,0) (0,0,1)"):
    """Write (i, j, k) or (layers, i, j, k) `voxels` as raw NRRD. Each segment is a dict of Slicer's fields."""
    has_layers = voxels.ndim == 4
    lines = [
        "NRRD0004",
        "type: short",
        f"dimension: {voxels.ndim}",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, voxels.shape))}",
        f"space directions: {'none ' * has_layers}{directions}",
        f"kinds: {'list ' * has_layers}domain domain domain",
        "endian: little",
        "encoding: raw",
        f"space origin: ({','.join(map(str, origin))})",
        *(f"Segment{index}_{key}:={value}" for index, fields in enumerate(segments) for key, value in fields.items()),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*lines, "", ""]).encode() + voxels.astype("<i2").tobytes(order="F"))
    return path


def write_slicer(path, masks, **options):
    """Write one layer, whose values follow the order of `masks`."""
    voxels = sum(value * mask for value, mask in enumerate(masks.values(), 1))
    segments = [{"Name": name, "Layer": 0, "LabelValue": value} for value, name in enumerate(masks, 1)]
    return write_nrrd(path, voxels, segments=segments, **options)


def create_item(**attributes):
    item = Dataset()
    item.update(attributes)
    return item


def create_code(value, meaning, scheme="SCT", **attributes):
    return create_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning, **attributes)


def save_dataset(path, dataset):
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPInstanceUID = uid.generate_uid()
    dataset.SeriesInstanceUID = uid.generate_uid()
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def create_seg(slices, segments, pad_frames=False):
    """Return a binary SEG without its empty frames. `segments` are (label, mask) pairs."""
    groups = []
    frames = []
    for number, (_, mask) in enumerate(segments, 1):
        for index in np.flatnonzero(mask.any(axis=(0, 1))):
            frames.append(mask[..., index].T.astype(np.uint8).ravel())
            groups.append(
                create_item(
                    PlanePositionSequence=[create_item(ImagePositionPatient=slices[index].ImagePositionPatient)],
                    SegmentIdentificationSequence=[create_item(ReferencedSegmentNumber=number)],
                )
            )
    first_slice = slices[0]
    shared_group = create_item(
        PlaneOrientationSequence=[create_item(ImageOrientationPatient=first_slice.ImageOrientationPatient)],
        PixelMeasuresSequence=[
            create_item(PixelSpacing=first_slice.PixelSpacing, SliceThickness=first_slice.SliceThickness)
        ],
    )
    chunks = frames if pad_frames else [np.concatenate(frames)]
    return create_item(
        SOPClassUID=uid.SegmentationStorage,
        Modality="SEG",
        SegmentationType="BINARY",
        ReferencedSeriesSequence=[create_item(SeriesInstanceUID=first_slice.SeriesInstanceUID)],
        SegmentSequence=[
            create_item(SegmentNumber=number, SegmentLabel=label) for number, (label, _) in enumerate(segments, 1)
        ],
        SharedFunctionalGroupsSequence=[shared_group],
        PerFrameFunctionalGroupsSequence=groups,
        NumberOfFrames=len(frames),
        Rows=first_slice.Rows,
        Columns=first_slice.Columns,
        BitsAllocated=1,
        PixelData=b"".join(pack_bits(chunk, pad=False) for chunk in chunks),
    )


def create_rtstruct(slices, rois, contour_type="CLOSED_PLANAR"):
    """Return an RTSTRUCT. `rois` maps each name to (slice index, polygon) pairs, with (column, row) vertices."""

    def create_contour(slice_index, polygon):
        image = slices[slice_index]
        axis_vectors = np.reshape(image.ImageOrientationPatient, (2, 3)) * np.array(image.PixelSpacing)[::-1, None]
        points = np.array(image.ImagePositionPatient) + np.array(polygon) @ axis_vectors
        return create_item(
            ContourGeometricType=contour_type,
            NumberOfContourPoints=len(points),
            ContourData=points.round(4).ravel().tolist(),
        )

    series = create_item(SeriesInstanceUID=slices[0].SeriesInstanceUID)
    study = create_item(RTReferencedSeriesSequence=[series])
    return create_item(
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[create_item(RTReferencedStudySequence=[study])],
        StructureSetROISequence=[create_item(ROINumber=number, ROIName=name) for number, name in enumerate(rois, 1)],
        ROIContourSequence=[
            create_item(ReferencedROINumber=number, ContourSequence=[create_contour(*pair) for pair in contours])
            for number, contours in enumerate(rois.values(), 1)
        ],
    )


def create_rectangle(left, top, right, bottom):
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def outline_box(mask):
    """Return the contours along the voxel edges of a box."""
    indices = np.argwhere(mask)
    rectangle = create_rectangle(*indices.min(axis=0)[:2] - 0.5, *indices.max(axis=0)[:2] + 0.5)
    return [(slice_index, rectangle) for slice_index in np.unique(indices[:, 2])]


def read_structures(root, **options):
    """Return the mask of each structure by case and name, as training reads them."""
    dataset = find_dataset(root, **options)
    assert dataset.problems == ()
    structures = {}
    for case in dataset.cases:
        labels = read_labels(case.label, reference_geometry=read_scan(case).geometry)
        structures[case.name] = {
            dataset.labels.get_name(value): labels.voxels == value for value in labels.list_values()
        }
    return structures


def get_dice(evaluation):
    return {name: score.dice for name, score in evaluation.structures.items()}
