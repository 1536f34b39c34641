"""The site's copy of a corrected scan, which outlives the original files."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from shared.datasets.case import Case
from shared.datasets.scan_identity import ScanIdentity, read_scan_identity
from shared.errors import InputError, SiteError
from shared.io.dicom.series import DicomSeries
from shared.io.volume import Volume
from shared.storage.atomic import open_atomic_directory, write_atomically
from shared.storage.schemas import StrictSchema, read_json
from target_site.jobs.inputs import copy_image, decode_image, encode_image

_RECORD_FILENAME = "scan.json"


class ScanRecord(StrictSchema):
    """The schema of scan.json. `images` holds the results of `encode_image`."""

    format: Literal[1] = 1
    name: str
    images: tuple[dict[str, Any], ...]
    channel_indices: tuple[int, ...] | None
    channel_names: tuple[str, ...]
    identity: ScanIdentity | None


def copy_scan(case: Case, scan_digest: str, directory: Path) -> None:
    """Create `directory` atomically, with a copy of the images of `case`.

    Raises:
        InputError: The files are missing, or no longer have `scan_digest`.
    """
    with open_atomic_directory(directory) as staging_directory:
        try:
            images = tuple(copy_image(image, staging_directory / str(index)) for index, image in enumerate(case.images))
        except FileNotFoundError as error:
            raise InputError(f"The scan of case {case.name} is no longer at {error.filename}.") from error
        copied_case = replace(case, images=images, label=None)
        if copied_case.compute_digest() != scan_digest:
            raise InputError(f"The scan of case {case.name} has changed since it was segmented. Segment it again.")
        record = ScanRecord(
            name=case.name,
            images=tuple(encode_image(_relocate_image(image, Path())) for image in images),
            channel_indices=case.channel_indices,
            channel_names=case.channel_names,
            identity=read_scan_identity(copied_case),
        )
        write_atomically(staging_directory / _RECORD_FILENAME, record.to_bytes(), private=True)


def read_scan_record(directory: Path) -> ScanRecord:
    """Return the description of the copy in `directory`."""
    return read_json(directory / _RECORD_FILENAME, ScanRecord, SiteError)


def load_scan_copy(directory: Path) -> Case:
    """Return the unlabeled case that `copy_scan` stored in `directory`."""
    record = read_scan_record(directory)
    images = tuple(
        _relocate_image(decode_image(document), directory / str(index)) for index, document in enumerate(record.images)
    )
    return Case(record.name, images, None, record.channel_indices, record.channel_names)


def _relocate_image(image: Volume, directory: Path) -> Volume:
    """Only file names are stored, so that the site directory can be moved."""
    if isinstance(image, DicomSeries):
        return replace(image, paths=tuple(str(directory / path.name) for path in image.files))
    return replace(image, path=directory / image.path.name)
