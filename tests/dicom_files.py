"""DICOM test data, built from the standard's image plane equation without any segbridge code."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

VOXELS = np.random.default_rng(0).integers(0, 2000, (40, 36, 5)).astype(np.int16)
AFFINE = np.array([[0, 0.96 * 1.5, -0.28 * 4, 20], [-2.0, 0, 0, 31], [0, 0.28 * 1.5, 0.96 * 4, -7], [0, 0, 0, 1]])


def build_classic_series(voxels=VOXELS, affine=AFFINE, **attributes):
    """Return one dataset for each slice along the last axis of `voxels`."""
    lps_affine = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps_affine[:3, :3], axis=0)
    common_attributes = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "PatientID": uid.generate_uid()[-12:],
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "SeriesNumber": 2,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImageOrientationPatient": (lps_affine[:3, :2] / spacing[:2]).T.ravel().round(6).tolist(),
        "PixelSpacing": spacing[1::-1].round(6).tolist(),
        "SliceThickness": round(spacing[2], 4),
    }
    slices = []
    for index in range(voxels.shape[2]):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.update(common_attributes | attributes)
        dataset.ImagePositionPatient = (lps_affine @ [0, 0, index, 1])[:3].round(4).tolist()
        dataset.set_pixel_data(np.ascontiguousarray(voxels[..., index].T), "MONOCHROME2", 16)
        slices.append(dataset)
    return slices


def build_irregular_series(compute_values, positions, tilt_degrees=0, shape=(40, 36), **attributes):
    """Sample `compute_values` of (..., 3) RAS points on 1 mm slices at the table `positions`, with gantry tilt.

    Returns the datasets, and the RAS points of their pixels as (columns, rows, slices, 3).
    """
    angle = np.radians(tilt_degrees)
    steps = np.array([[-1, 0, 0], [0, -np.cos(angle), np.sin(angle)]])
    origins = np.outer(positions, [0, 0, 1]) - (np.array(shape) - 1) / 2 @ steps
    points = (np.moveaxis(np.indices(shape), 0, -1) @ steps)[:, :, None] + origins
    affine = np.eye(4)
    affine[:3, :2] = steps.T
    slices = build_classic_series(compute_values(points).round().astype(np.int16), affine, **attributes)
    for index, dataset in enumerate(slices):
        dataset.ImagePositionPatient = (origins[index] * [-1, -1, 1]).round(4).tolist()
        dataset.InstanceNumber = index + 1
    return slices, points


def build_enhanced_series(slices):
    """Return a list of one enhanced dataset whose frames are `slices`."""

    def build_functional_groups(source, **keywords_by_group):
        item = Dataset()
        for group, keywords in keywords_by_group.items():
            setattr(item, group, [Dataset()])
            getattr(item, group)[0].update({keyword: source.get(keyword) for keyword in keywords if keyword in source})
        return item

    first_slice = slices[0]
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = uid.EnhancedCTImageStorage
    for keyword in (
        "Modality",
        "PatientID",
        "StudyInstanceUID",
        "SeriesInstanceUID",
        "FrameOfReferenceUID",
        "ImageType",
    ):
        dataset[keyword] = first_slice[keyword]
    dataset.SharedFunctionalGroupsSequence = [
        build_functional_groups(
            first_slice,
            PlaneOrientationSequence=["ImageOrientationPatient"],
            PixelMeasuresSequence=["PixelSpacing", "SliceThickness"],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        build_functional_groups(
            slice_dataset,
            PlanePositionSequence=["ImagePositionPatient"],
            PixelValueTransformationSequence=["RescaleSlope", "RescaleIntercept"],
            MREchoSequence=["EffectiveEchoTime"],
            MRImageFrameTypeSequence=["ComplexImageComponent"],
        )
        for slice_dataset in slices
    ]
    dataset.set_pixel_data(np.stack([slice_dataset.pixel_array for slice_dataset in slices]), "MONOCHROME2", 16)
    return [dataset]


def build_radiograph(pixels=VOXELS[..., 0], **attributes):
    """Return a DX image of (columns, rows) pixels, without the attributes of the image plane module."""
    defaults = {"SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    (dataset,) = build_classic_series(pixels[..., None], **defaults | attributes)
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "FrameOfReferenceUID"):
        delattr(dataset, keyword)
    return dataset


def save_series(directory, datasets):
    """Save `datasets` under shuffled file names without a suffix, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    existing_file_count = len(list(directory.iterdir()))
    for number, dataset in zip(np.random.default_rng(0).permutation(len(datasets)), datasets, strict=True):
        dataset.save_as(directory / f"IM{existing_file_count + number}", enforce_file_format=True)
    return directory
