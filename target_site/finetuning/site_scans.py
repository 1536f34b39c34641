"""The scans that a command works on: those at a path, or else those that the site has segmented."""

from dataclasses import replace
from pathlib import Path

from protocol.site.directory import Site
from shared.config.plan import Plan
from shared.datasets.case import Case
from shared.datasets.discovery import find_images
from shared.errors import raise_input_errors
from target_site.jobs.inputs import find_available_case
from target_site.jobs.migration import open_job_store
from target_site.jobs.store import Job, JobStore
from target_site.prediction.report_builder import get_case_name

MAX_JOB_CASE_COUNT = 200


def list_site_scans(site: Site, images_path: Path | None, channels: tuple[str, ...], plan: Plan) -> list[Case]:
    """Return the scans at `images_path`, or else the latest 200 of `predict` and `serve` whose files are intact."""
    if images_path is not None:
        dataset = find_images(images_path, channels=channels, model_channels=plan.channels)
        raise_input_errors(dataset.problems)
        return list(dataset.cases)
    cases_by_digest: dict[str | None, Case] = {}
    with open_job_store(site) as store:
        for job in store.list_jobs(
            "state = 'done' AND (is_adaptable OR origin = 'predict') ORDER BY id DESC LIMIT 5000"
        ):
            if job.scan_digest not in cases_by_digest and (case := find_job_case(store, job)):
                cases_by_digest[job.scan_digest] = case
            if len(cases_by_digest) == MAX_JOB_CASE_COUNT:
                break
    return sorted(cases_by_digest.values(), key=lambda case: case.name)


def find_job_case(store: JobStore, job: Job) -> Case | None:
    """Return a job's scan under the name of its result, or None if its files are no longer intact."""
    if (case := find_available_case(store, job.id)) is None:
        return None
    file_name = store.query_value("SELECT file_name FROM outputs WHERE job_id = ? ORDER BY length(file_name)", job.id)
    return replace(case, name=job.name or (get_case_name(Path(file_name)) if file_name else case.name))
