"""Measure the time that the report adds to `predict`, and its size and load time with many cases."""

import argparse
import cProfile
import pstats
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from protocol.site.directory import Site
from segbridge import Target
from target_site.jobs.store import JobStore
from target_site.prediction.output_registry import OutputRegistry
from target_site.prediction.pipeline import predict_cases
from target_site.prediction.report_builder import build_report
from target_site.report.views import render_views
from target_site.report.writer import write_report

_REPORT_FUNCTIONS = (render_views, build_report, write_report)


def measure_load_seconds(report_path: Path) -> float:
    """Return the time until Chromium has rendered the first case's images."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start_time = time.perf_counter()
        page.goto(report_path.as_uri())
        page.wait_for_selector("#cases tbody tr")
        page.screenshot()
        return time.perf_counter() - start_time


def compute_report_overhead(profile: cProfile.Profile) -> float:
    """Return the time spent on the report, as a fraction of the rest of the profiled prediction."""
    function_profiles = pstats.Stats(profile).get_stats_profile().func_profiles
    report_seconds = sum(function_profiles[function.__name__].cumtime for function in _REPORT_FUNCTIONS)
    return report_seconds / (function_profiles[predict_cases.__name__].cumtime - report_seconds)


def duplicate_outputs(registry: OutputRegistry, paths: list[Path], case_count: int) -> None:
    """Copy the registered outputs at `paths` within their directory, until there are `case_count`."""
    for index in range(len(paths), case_count):
        path = paths[index % len(paths)]
        if job := registry.find_job(path):
            registry.write_output(path.with_name(f"{index}-{path.name}"), path.read_bytes(), job.id)


def main() -> None:
    """Predict with a temporary copy of the site, and print the measurements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="A target site that has a model.")
    parser.add_argument("images", type=Path, help="The scans to segment.")
    parser.add_argument("--cases", type=int, default=500, help="Duplicate the results up to this number of cases.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        site_directory = shutil.copytree(options.site, Path(directory, "site"))
        output_directory = Path(directory, "out")
        with cProfile.Profile() as profile:
            result = Target(site_directory).predict(options.images, output_directory)
        print(f"The report adds {compute_report_overhead(profile):.0%} to predict.")

        site = Site.open(site_directory)
        registry = OutputRegistry(JobStore(site_directory))
        duplicate_outputs(registry, list(result.files.values()), options.cases)
        start_time = time.perf_counter()
        report = build_report(site, site.models.get_model(result.model), registry, output_directory, ())
        report_path = write_report(report, output_directory)
        write_seconds = time.perf_counter() - start_time
        size_megabytes = report_path.stat().st_size / 1e6
        print(f"{options.cases} cases: {size_megabytes:.1f} MB, written in {write_seconds:.1f} s, ", end="")
        print(f"loaded in {measure_load_seconds(report_path):.1f} s.")


if __name__ == "__main__":
    main()
