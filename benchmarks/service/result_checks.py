"""Check delivered segmentations against the series that were sent, by their headers and by their voxels."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import nibabel
import numpy as np
from pydicom import Dataset

import segbridge
from benchmarks.service.synthetic_series import SHAPE, SPACING_MM, SyntheticSeries

_IDENTITY_KEYWORDS = ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID")


def predict_expected_masks(
    site_directory: Path, all_series: Sequence[SyntheticSeries], work_directory: Path
) -> dict[str, np.ndarray]:
    """Return each series' mask by its UID, from `predict` on NIfTI files at a copy of the site."""
    images_directory = work_directory / "images"
    images_directory.mkdir(parents=True)
    affine = np.diag([-SPACING_MM[0], -SPACING_MM[1], SPACING_MM[2], 1])
    for index, series in enumerate(all_series):
        nibabel.save(nibabel.Nifti1Image(series.voxels, affine), images_directory / f"{index}.nii.gz")
    target = segbridge.Target(shutil.copytree(site_directory, work_directory / "site"))
    paths = target.predict(images_directory, work_directory / "masks", device="cpu").files
    return {
        series.uid: nibabel.Nifti1Image.from_filename(paths[str(index)]).get_fdata() > 0
        for index, series in enumerate(all_series)
    }


def get_source_series_uid(segmentation: Dataset) -> str:
    """Return the UID of the series that a SEG says it was made from."""
    return str(segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID)


def decode_mask(segmentation: Dataset) -> np.ndarray:
    """Return the mask of a SEG on the grid of a synthetic series, using pydicom alone."""
    mask = np.zeros(SHAPE, bool)
    frames = segmentation.pixel_array.reshape(-1, segmentation.Rows, segmentation.Columns)
    for frame, groups in zip(frames, segmentation.PerFrameFunctionalGroupsSequence, strict=True):
        slice_index = round(groups.PlanePositionSequence[0].ImagePositionPatient[2] / SPACING_MM[2])
        mask[..., slice_index] |= frame.T > 0
    return mask


def iterate_result_errors(
    all_series: Sequence[SyntheticSeries], segmentations: Sequence[Dataset], expected_masks: Mapping[str, np.ndarray]
) -> Iterator[str]:
    """Describe each result that is missing, duplicated, incomplete or another patient's.

    A repeated delivery of one SOP instance is not a duplicate.
    """
    results_by_series = defaultdict(list)
    for segmentation in segmentations:
        results_by_series[get_source_series_uid(segmentation)].append(segmentation)
    for series_uid in results_by_series.keys() - expected_masks.keys():
        yield f"series {series_uid} was not sent, and has a result"
    for series in all_series:
        results = results_by_series[series.uid]
        if (result_count := len({result.SOPInstanceUID for result in results})) != 1:
            yield f"series {series.uid} has {result_count} results, expected 1"
        for result in results:
            for error in _iterate_content_errors(series, result, expected_masks):
                yield f"the result of series {series.uid} {error}"


def _iterate_content_errors(
    series: SyntheticSeries, result: Dataset, expected_masks: Mapping[str, np.ndarray]
) -> Iterator[str]:
    for keyword in _IDENTITY_KEYWORDS:
        if result.get(keyword) != series.instances[0].get(keyword):
            yield f"has {keyword} {result.get(keyword)}, expected {series.instances[0].get(keyword)}"
    references = result.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    referenced_uids = {reference.ReferencedSOPInstanceUID for reference in references}
    if missing_uids := {instance.SOPInstanceUID for instance in series.instances} - referenced_uids:
        yield f"lacks {len(missing_uids)} of {len(series.instances)} instances"
    # Rounding can differ between two processes, so the nearest mask is accepted if it is the only nearest one.
    mask = decode_mask(result)
    distances = {series_uid: np.count_nonzero(mask != expected) for series_uid, expected in expected_masks.items()}
    distance_to_expected = distances.pop(series.uid)
    if any(distance <= distance_to_expected for distance in distances.values()):
        yield f"differs from its mask in {distance_to_expected} voxels, and from another in {min(distances.values())}"
