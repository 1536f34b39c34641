"""Time the viewer in headless Chromium, on a 512×512×300 CT and on a list of 1,000 cases.

Each run has a new server process and a new browser, so no shader is compiled yet. The server starts to read the first
case when it starts; the third case is not prefetched. The files are in the operating system's cache. Without a GPU,
Chromium renders in software. The CT is a noisy phantom, and its true labels are registered as its result, since the
viewer's time does not depend on which model made them.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright
from scipy import ndimage

from benchmarks.service.synthetic_series import extract_target_site
from benchmarks.tables import format_table
from segbridge.demo.dicom_phantoms import encode_study
from segbridge.demo.phantoms import SCANNERS, generate_phantom
from shared.datasets.discovery import find_images
from shared.datasets.reading import read_scan
from shared.io.formats.nifti import encode_volume
from shared.io.scan import Geometry
from shared.storage.atomic import write_atomically
from target_site.jobs.inputs import JobInput, save_input
from target_site.jobs.store import JobStore
from target_site.prediction.output_registry import OutputRecord, OutputRegistry
from target_site.quality.schema import CaseQuality
from target_site.report.views import CaseViews
from target_site.report.writer import REPORT_FILENAME

_CT_SHAPE = (512, 512, 300)
_UPSAMPLING_FACTOR = 4
_NOISE_HOUNSFIELD_UNITS = 12
_CASE_COUNT = 1000
_IS_CASE_SHOWN = '() => !document.querySelector("#accept").disabled && !document.querySelector("[aria-busy=true]")'
_IS_LIST_SHOWN = f'() => document.querySelectorAll("#cases li").length === {_CASE_COUNT}'
# The result is the page's clock in the frame after the one in which the condition became true.
_WAIT_FOR_PAINT = """async () => {
  const deadline = performance.now() + 60_000;
  while (!(%s)()) {
    if (performance.now() > deadline) throw new Error(`Timeout. The page shows: ${document.body.innerText}`);
    await new Promise(requestAnimationFrame);
  }
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() / 1000;
}"""


def write_ct(directory: Path) -> tuple[dict[str, Path], np.ndarray]:
    """Write the phantom as compressed NIfTI and as DICOM. Return the path of each, and its mask."""
    rng = np.random.default_rng(0)
    column_count, row_count, slice_count = (size // _UPSAMPLING_FACTOR for size in _CT_SHAPE)
    scanner = replace(SCANNERS["ct"], shape=(column_count, row_count, slice_count), signed_spacing=(-2.8, -2.8, 3.2))
    image, label_map, coarse_geometry = generate_phantom(scanner, rng)
    image, mask = (ndimage.zoom(volume, _UPSAMPLING_FACTOR, order=0) for volume in (image, label_map > 0))
    image = (image + _NOISE_HOUNSFIELD_UNITS * rng.standard_normal(_CT_SHAPE, np.float32)).astype(np.int16)
    geometry = Geometry(_CT_SHAPE, coarse_geometry.affine @ np.diag([*[1 / _UPSAMPLING_FACTOR] * 3, 1]))
    paths = {".nii.gz": directory / "ct.nii.gz", "DICOM": directory / "series"}
    write_atomically(paths[".nii.gz"], encode_volume(image, geometry))
    paths["DICOM"].mkdir()
    for index, contents in enumerate(encode_study(image, geometry, "ct", "review")):
        (paths["DICOM"] / f"{index}.dcm").write_bytes(contents)
    return paths, mask.astype(np.uint8)


def register_results(site_directory: Path, scan_path: Path, mask: np.ndarray, directory: Path, case_count: int) -> None:
    """Write `mask` as `case_count` results in `directory`. All belong to one scan, which each case reads again."""
    (case,) = find_images(scan_path).cases
    contents = encode_volume(mask, read_scan(case).geometry)
    scan_digest = case.compute_digest()
    write_atomically(directory / REPORT_FILENAME, b"")
    with JobStore(site_directory) as store, store.open_transaction():
        registry = OutputRegistry(store)
        for index in range(case_count):
            score = 100 * index / case_count
            reasons = ("label_1 is unstable",) if index % 3 == 0 else ()
            record = OutputRecord(
                model_digest="benchmark",
                scan_digest=scan_digest,
                model_number=1,
                quality=CaseQuality(score=score, structures={"label_1": score}, volumes_ml={}, reasons=reasons),
            )
            job_id = registry.add_prediction(record, CaseViews(stacks=(), key_slices=()), None)
            save_input(store, job_id, JobInput.from_case(case))
            registry.write_output(directory / f"case-{index}.nii.gz", contents, job_id)


@contextmanager
def open_viewer(site_directory: Path, output_directory: Path) -> Iterator[Page]:
    """Start a server and a browser, and yield a page that has begun to load the viewer."""
    command = [sys.executable, "-P", "-m", "segbridge", "target", "review", site_directory, output_directory, "--json"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as server, sync_playwright() as playwright:
        try:
            url = json.loads(server.stdout.readline())["url"] if server.stdout else ""
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium") or shutil.which("google-chrome"),
                args=["--disable-background-networking"],
            )
            page = browser.new_page(viewport={"width": 1440, "height": 850})
            page.add_init_script('localStorage.setItem("segbridge-reader", "Benchmark")')
            page.goto(url, wait_until="domcontentloaded")
            yield page
            browser.close()
        finally:
            server.terminate()


def measure_ct(page: Page) -> dict[str, float]:
    """Return the seconds until three planes are drawn, and those of a slice change and of a save."""
    seconds = {"page and first case shown": page.evaluate(_WAIT_FOR_PAINT % _IS_CASE_SHOWN)}
    page.wait_for_function('() => performance.getEntries().some((entry) => entry.name.endsWith("/prefetch"))')
    start_time = time.perf_counter()
    page.locator("#cases a").last.click()
    page.wait_for_selector("#accept:disabled")
    page.evaluate(_WAIT_FOR_PAINT % _IS_CASE_SHOWN)
    seconds["case that is not prefetched shown"] = time.perf_counter() - start_time
    start_time = time.perf_counter()
    page.keyboard.press("ArrowDown")
    page.evaluate(_WAIT_FOR_PAINT % _IS_CASE_SHOWN)
    seconds["next slice"] = time.perf_counter() - start_time
    # Both strokes lie in the air at the left edge. The first save also copies the scan into the site.
    for name, key in (("first stroke saved", "b"), ("second stroke saved", "e")):
        page.keyboard.press(key)
        start_time = time.perf_counter()
        page.locator(".viewport").first.click(position={"x": 5, "y": 300})
        page.evaluate(_WAIT_FOR_PAINT % '() => document.querySelector("#save-state").textContent === "Saved"')
        seconds[name] = time.perf_counter() - start_time
    return seconds


def main() -> None:
    """Print the median and the maximum of each time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    run_count = parser.parse_args().runs
    seconds: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory_name:
        root = Path(directory_name)
        site_directory = extract_target_site(root)
        scan_paths, mask = write_ct(root / "scans")
        for index, (format_name, scan_path) in enumerate(scan_paths.items()):
            register_results(site_directory, scan_path, mask, root / f"out-{index}", 3)
            for _ in range(run_count):
                with open_viewer(site_directory, root / f"out-{index}") as page:
                    for name, value in measure_ct(page).items():
                        seconds[f"CT as {format_name}: {name}"].append(value)
                shutil.rmtree(site_directory / "corrections")
        (small_case,) = find_images(small_path := root / "data/images/0.nii.gz").cases
        small_mask = np.zeros(read_scan(small_case).geometry.shape, np.uint8)
        register_results(site_directory, small_path, small_mask, root / "list", _CASE_COUNT)
        for _ in range(run_count):
            with open_viewer(site_directory, root / "list") as page:
                seconds[f"list of {_CASE_COUNT:,} cases shown"].append(page.evaluate(_WAIT_FOR_PAINT % _IS_LIST_SHOWN))
    rows = [(name, f"{statistics.median(values):.2f}", f"{max(values):.2f}") for name, values in seconds.items()]
    print(format_table(("step", "median, s", "maximum, s"), rows), end="")


if __name__ == "__main__":
    main()
