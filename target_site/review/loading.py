"""Reading a listed case's scan and model output at full resolution."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import nibabel
import numpy as np

from shared.config.plan import Plan
from shared.config.structure import Structure
from shared.datasets.case import Case, CaseLabels
from shared.datasets.reading import read_labels, read_scan
from shared.errors import InputError
from shared.html.display import DISPLAY_DIRECTIONS
from shared.io.labels.label_map_file import LabelMapFile
from shared.io.orientation import Orientation
from shared.io.scan import Geometry, Scan
from shared.io.validation import translate_read_errors
from shared.io.volume_file import VolumeFile
from target_site.corrections.store import CorrectionStore
from target_site.jobs.inputs import find_available_case, list_case_files, load_input
from target_site.jobs.store import JobStore
from target_site.review.catalog import ReviewEntry


@dataclass(frozen=True, eq=False)
class LoadedCase:
    """A case in memory. Every array is on the scan's native grid, as (i, j, k).

    Attributes:
        case: The files that `scan` was read from.
        plan: That of the model that made the result.
        layers: "prediction" and "baseline" hold label values, and "uncertainty" holds 0 to 255. The last two are added
            on request. An import may have no prediction.
    """

    case: Case
    scan: Scan
    plan: Plan
    layers: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def orientation(self) -> Orientation:
        """The permutation and flips from the native axes to those that the viewer shows and edits."""
        return Orientation.from_geometry(self.scan.geometry, DISPLAY_DIRECTIONS)


def load_case(entry: ReviewEntry, plan: Plan, jobs: JobStore, corrections: CorrectionStore) -> LoadedCase:
    """Read the scan and the model output of `entry`.

    Raises:
        InputError: The scan is no longer available, or a file cannot be read.
    """
    case = replace(_find_scan(entry, jobs, corrections), name=entry.name)
    scan = read_scan(case)
    if len(scan.voxels) != len(plan.channels):
        raise InputError(plan.describe_channel_mismatch(len(scan.voxels)))
    prediction = None
    if entry.result_path:
        prediction = _read_result(entry.result_path, scan.geometry, plan.structures)
    elif revision := corrections.get_latest_revision(entry.scan_digest):
        prediction = corrections.load_prediction(revision)
    return LoadedCase(case, scan, plan, {} if prediction is None else {"prediction": prediction})


def _find_scan(entry: ReviewEntry, jobs: JobStore, corrections: CorrectionStore) -> Case:
    """Return only files that are known to be the segmented scan, since a path may since show another patient."""
    if entry.job_id is None or corrections.get_latest_revision(entry.scan_digest):
        return corrections.load_case(entry.scan_digest)
    if case := find_available_case(jobs, entry.job_id):
        return case
    cause = "The location of its scan is not recorded"
    if job_input := load_input(jobs, entry.job_id):
        paths = list_case_files(job_input.case)
        if all(path.is_file() for path in paths) and job_input.case.compute_digest() == entry.scan_digest:
            return job_input.case
        cause = f"Its scan, {paths[0]}, has been moved, replaced or deleted"
    raise InputError(f"{cause}. Run `segbridge target predict` on the scan again, or send it to the service again.")


def _read_result(path: Path, geometry: Geometry, structures: tuple[Structure, ...]) -> np.ndarray:
    """Return the label values in a segmentation file that this site wrote."""
    if path.name.endswith(".nii.gz"):
        # `read_labels` converts to float32 and validates each voxel, which is slow and not needed for these files.
        with translate_read_errors(path.name):
            image = nibabel.Nifti1Image.from_filename(path)
            if Geometry(image.shape, image.affine).matches(geometry):
                return np.asarray(image.dataobj)
    if volume := VolumeFile.from_path(path):
        labels = CaseLabels(
            LabelMapFile.from_volume(volume, {structure.value: structure.name for structure in structures})
        )
    else:
        labels = _parse_dicom_result(path, structures)
    return read_labels(labels, reference_geometry=geometry, titles=(path.name, "its scan")).voxels


def _parse_dicom_result(path: Path, structures: tuple[Structure, ...]) -> CaseLabels:
    from shared.io.dicom.derived_objects import format_long_string  # Slow to import.
    from shared.io.dicom.frames import open_dicom
    from shared.io.dicom.label_objects import parse_label_object

    with translate_read_errors(path.name):
        source = parse_label_object(open_dicom(path, with_pixels=False), path, path.name)
    # A segment's label may be a shortened name. Its description, where it has one, is the exact name.
    values = {format_long_string(structure.name): structure.value for structure in structures}
    values |= {structure.name: structure.value for structure in structures}
    pairs = []
    for segment in source.segments:
        if (value := values.get(segment.description) or values.get(segment.label)) is None:
            raise InputError(f"{path.name} has the structure {segment.label!r}, expected one of {list(values)}.")
        pairs.append((segment.number, value))
    return CaseLabels(source, tuple(pairs))
