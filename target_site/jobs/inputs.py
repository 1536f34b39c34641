"""The files of a job's scan: where they are, and whether they are still the ones that were queued."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from shared.datasets.case import Case
from shared.io.dicom.series import DicomSeries
from shared.io.volume import Volume
from shared.io.volume_file import VolumeFile
from shared.storage.digests import compute_cache_key
from target_site.jobs.database import Database
from target_site.jobs.files import create_data_directory, get_data_directory, get_file_state, remove_directory

InputTable = Literal["inputs", "samples"]
"""The original files, or the site's copy of them for adaptation."""

SAMPLE_COUNT = 16
"""How many of the latest inbox scans are copied for adaptation."""


@dataclass(frozen=True)
class JobInput:
    """A case, and a digest of the paths and states of its files at the time when it was discovered."""

    case: Case
    files_key: str

    @classmethod
    def from_case(cls, case: Case) -> "JobInput":
        """Record the current state of the files of `case`."""
        return cls(case, _compute_files_key(list_case_files(case)))

    def is_unchanged(self) -> bool:
        """Return False if a file was removed or replaced, in which case it may now show another patient."""
        return self.files_key == _compute_files_key(list_case_files(self.case))


def list_case_files(case: Case) -> list[Path]:
    """Return the files of all images of `case`."""
    return [path for image in case.images for path in image.files]


def make_paths_absolute(case: Case) -> Case:
    """Return `case` with image paths that stay valid in another working directory."""
    images = (
        replace(image, paths=tuple(str(path.absolute()) for path in image.files))
        if isinstance(image, DicomSeries)
        else replace(image, path=image.path.absolute())
        for image in case.images
    )
    return replace(case, images=tuple(images))


def save_input(database: Database, job_id: int, job_input: JobInput, table: InputTable = "inputs") -> None:
    """Store or replace the input of a job."""
    case = job_input.case
    document = {
        "files_key": job_input.files_key,
        "images": list(map(encode_image, case.images)),
        "channel_indices": case.channel_indices,
        "channel_names": case.channel_names,
    }
    database.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", job_id, json.dumps(document))


def load_input(database: Database, job_id: int, table: InputTable = "inputs") -> JobInput | None:
    """Return a job's input, or None if it has none. The case is named after the job, so no log shows a file name."""
    if (text := database.query_value(f"SELECT files FROM {table} WHERE job_id = ?", job_id)) is None:
        return None
    document = json.loads(text)
    case = Case(
        name=f"job-{job_id}",
        images=tuple(map(decode_image, document["images"])),
        channel_indices=tuple(document["channel_indices"] or ()) or None,
        channel_names=tuple(document["channel_names"]),
    )
    return JobInput(case, document["files_key"])


def find_available_case(database: Database, job_id: int) -> Case | None:
    """Return a job's scan from the site's copy or the original files, or None if neither is intact."""
    for table in ("samples", "inputs"):
        if (job_input := load_input(database, job_id, table)) and job_input.is_unchanged():
            return job_input.case
    return None


def copy_sample(database: Database, job_id: int, case: Case) -> None:
    """Copy a scan that its owner may remove before the next adaptation, and delete the oldest copies."""
    delete_sample(database, job_id)
    directory = get_data_directory(database, "samples", job_id)
    create_data_directory(directory)
    images = tuple(copy_image(image, directory / str(index)) for index, image in enumerate(case.images))
    save_input(database, job_id, JobInput.from_case(replace(case, images=images)), "samples")
    for old_job_id in sorted(int(path.name) for path in directory.parent.iterdir())[:-SAMPLE_COUNT]:
        delete_sample(database, old_job_id)


def delete_sample(database: Database, job_id: int) -> None:
    """Delete the site's copy of a job's scan, if there is one."""
    remove_directory(get_data_directory(database, "samples", job_id))
    database.execute("DELETE FROM samples WHERE job_id = ?", job_id)


def copy_image(image: Volume, directory: Path) -> Volume:
    """Copy the files of `image` into the new `directory`, and return the copy."""
    directory.mkdir()
    if isinstance(image, DicomSeries):
        copies = (shutil.copyfile(path, directory / str(index)) for index, path in enumerate(image.paths))
        return replace(image, paths=tuple(map(str, copies)))
    for path in image.files:  # A detached header refers to its data file by name.
        shutil.copyfile(path, directory / path.name)
    return replace(image, path=directory / image.path.name)


def _compute_files_key(paths: Iterable[Path]) -> str:
    states: list[object] = []
    for path in paths:
        try:
            states.append((str(path), get_file_state(path.stat())))
        except OSError:
            states.append(None)
    return compute_cache_key(states)


def encode_image(image: Volume) -> dict[str, Any]:
    """Return a JSON object that refers to the files of `image`."""
    if isinstance(image, VolumeFile):
        return {"path": str(image.path), "suffix": image.suffix}
    return {
        "name": image.name,
        "paths": image.paths,
        "uid": image.uid,
        "patient_key": image.patient_key,
        "modality": image.modality,
        "frame_indices": image.frame_indices,
        "is_radiograph": image.is_radiograph,
        "decoding_revision": image.decoding_revision,
    }


def decode_image(document: dict[str, Any]) -> Volume:
    """Return the volume that `encode_image` described."""
    if "path" in document:
        return VolumeFile(Path(document["path"]), document["suffix"])
    return DicomSeries(
        name=document["name"],
        paths=tuple(document["paths"]),
        uid=document["uid"],
        patient_key=document["patient_key"],
        modality=document["modality"],
        frame_indices=tuple(map(tuple, document["frame_indices"] or ())) or None,
        is_radiograph=document["is_radiograph"],
        decoding_revision=document["decoding_revision"],
    )
