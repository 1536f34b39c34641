"""Give a site a long history quickly, by copying what the service stored for one real job."""

import io
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks.service.synthetic_series import generate_series
from shared.storage.digests import compute_cache_key
from target_site.jobs.files import get_data_directory
from target_site.jobs.store import JobStore
from target_site.prediction.output_registry import OutputRegistry
from target_site.service.inbox import Inbox


def copy_finished_job(store: JobStore, outbox: Path, copy_count: int) -> None:
    """Add copies of the first finished job, each with its own series, deliveries, views, results and outbox file."""
    template = store.list_jobs("state = 'done' AND origin = 'network' ORDER BY id LIMIT 1")[0]
    (output_path,) = outbox.glob(f"{template.name}.*")
    contents = output_path.read_bytes()
    first_id = store.query_value("SELECT max(id) + 1 FROM jobs")
    with store.open_transaction():
        for job_id in range(first_id, first_id + copy_count):
            key = compute_cache_key("copy", job_id)
            name = f"job-{job_id}"
            job_columns = dict.fromkeys(("input_key", "series_key", "scan_digest", "patient_id", "patient_key"), key)
            _copy_rows(store, "jobs", "id", template.id, {"id": job_id, "name": name, **job_columns})
            _copy_rows(store, "series", "series_key", template.series_key, {"series_key": key, "uid_key": key})
            _copy_rows(store, "instances", "series_key", template.series_key, {"series_key": key})
            _copy_rows(store, "deliveries", "job_id", template.id, {"id": None, "job_id": job_id})
            for table in ("inputs", "views"):
                _copy_rows(store, table, "job_id", template.id, {"job_id": job_id})
            shutil.copytree(
                get_data_directory(store, "results", template.id), get_data_directory(store, "results", job_id)
            )
            copy_path = outbox / output_path.name.replace(str(template.name), name)
            OutputRegistry(store).write_output(copy_path, contents, job_id)


def write_processed_studies(store: JobStore, inbox_directory: Path, study_count: int, file_count: int) -> None:
    """Write directories of `file_count` DICOM files each, and record them as processed."""
    buffer = io.BytesIO()
    generate_series(0, np.random.default_rng(0)).instances[0].save_as(buffer, enforce_file_format=True)
    for study_index in range(study_count):
        directory = inbox_directory / f"study-{study_index}/series"
        directory.mkdir(parents=True)
        for file_index in range(file_count):
            (directory / f"{file_index}.dcm").write_bytes(buffer.getvalue())
    with store.open_transaction():
        for group in Inbox(inbox_directory).list_pending_groups():
            store.execute("INSERT INTO file_groups (group_key, signature) VALUES (?, ?)", group.key, group.signature)


def _copy_rows(store: JobStore, table: str, column: str, value: object, overrides: Mapping[str, object]) -> None:
    for row in store.execute(f"SELECT * FROM {table} WHERE {column} = ?", value):
        values = dict(row) | dict(overrides)
        store.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", *values.values())
