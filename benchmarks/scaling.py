"""Time each command, its API call and the service on few phantoms, on many, and on one 512×512×600 CT.

Training takes only ten steps, so those rows show the work around it. Linux only.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from urllib.request import urlopen

import segbridge
from benchmarks.experiment import CLI_COMMAND, run_cli
from benchmarks.memory import generate_large_ct
from benchmarks.service.phantom_site import COARSE_CT_SCANNER, install_trained_model, write_phantom_dataset
from benchmarks.service.service_process import ServiceProcess, wait_until
from benchmarks.tables import format_table
from segbridge.demo.dicom_phantoms import encode_study
from shared.io.formats import nifti
from shared.storage.atomic import write_atomically

_STEP_COUNT = 10
_CONVERGED_STEP_COUNT = 200
_CORRECTION_COUNT = 3
_SETTLE_SECONDS = 0.5
_TIMEOUT_SECONDS = 1800
_INTERFACES = ("CLI", "API")


@dataclass(frozen=True)
class Step:
    """A command, and the API call that does the same."""

    title: str
    run_command: Callable[[], object]
    call_api: Callable[[], object]


def create_step(command: str, arguments: tuple[object, ...], call_api: Callable[[], object], note: str = "") -> Step:
    """Return the step of a command that exits by itself."""
    return Step(f"`{command}`{note}", partial(run_cli, *command.split(), *arguments), call_api)


def iterate_cohort_steps(root: Path, dataset: Path, *, include_fixed_costs: bool) -> Iterator[Step]:
    """Yield the workflow of two new sites under `root`. Each step needs the results of the earlier ones.

    `include_fixed_costs` adds the slow commands that read no scan.
    """
    images, labels = dataset / "images", dataset / "labels"
    source_site, target_site, bundle, figure = root / "source", root / "target", root / "a.bundle", root / "figure.png"
    source_results, results = root / "source-results", root / "results"
    source = segbridge.Source.init(source_site, name="source")
    target = segbridge.Target.init(target_site, name="target")
    source.trust(target.card_path)
    target.trust(source.card_path)
    steps = ("--steps", _STEP_COUNT)
    yield create_step("check", (dataset, "--sheet", figure), lambda: segbridge.check(dataset, sheet=figure))
    yield create_step("source train", (source_site, dataset, *steps), lambda: source.train(dataset, steps=_STEP_COUNT))
    yield create_step(
        "source predict", (source_site, images, source_results), lambda: source.predict(images, source_results)
    )
    yield create_step(
        "source release",
        (source_site, "--to", "target", "--approved-by", "benchmark", "--out", bundle),
        lambda: source.release(to="target", approved_by="benchmark", out=bundle),
    )
    yield create_step(
        "source validate",
        (source_site, dataset, *steps, "--folds", 2, "--preset", "plain"),
        lambda: source.validate(dataset, steps=_STEP_COUNT, folds=2, preset="plain"),
    )
    if include_fixed_costs:
        yield create_step("doctor", (), segbridge.doctor)
        yield create_step(
            "export",
            (source_site, root / "export", "--approved-by", "benchmark"),
            lambda: source.export(root / "export", approved_by="benchmark"),
        )
    yield create_step("inspect", (bundle,), lambda: segbridge.inspect(bundle))
    yield create_step("target fetch", (target_site, bundle), lambda: target.fetch(bundle))
    yield create_step("target adapt", (target_site, images, *steps), lambda: target.adapt(images, steps=_STEP_COUNT))
    yield create_step("target predict", (target_site, images, results), lambda: target.predict(images, results))
    yield create_step("evaluate", (results, labels), lambda: segbridge.evaluate(results, labels))
    yield create_step(
        "analyse compare", (source_results, results, labels), lambda: segbridge.compare(source_results, results, labels)
    )
    yield create_step("analyse latents", (target_site, images, figure), lambda: target.draw_latents(images, figure))
    yield create_review_step(target_site, results)
    yield create_service_step(target_site, images, root / "service", len(list(images.iterdir())), images)
    yield create_step("target status", (target_site,), target.get_status)
    yield create_step("target suggest", (target_site, images), lambda: target.suggest(images))
    corrections = root / "corrections"
    corrections.mkdir()
    for path in sorted(labels.iterdir())[:_CORRECTION_COUNT]:
        shutil.copy(path, corrections)
    yield create_step(
        "target corrections import",
        (target_site, corrections, images, "--reader", "benchmark"),
        lambda: target.import_corrections(corrections, images, reader="benchmark"),
    )
    yield create_step(
        "target finetune", (target_site, images, *steps), lambda: target.finetune(images, steps=_STEP_COUNT)
    )
    yield create_step("target report", (target_site, results), lambda: target.refresh_report(results))
    yield create_step("target purge", (target_site, "--older-than", 0), lambda: target.purge(older_than_days=0))


def iterate_large_ct_steps(root: Path, trained_site: Path, large_ct: Path, dataset: Path) -> Iterator[Step]:
    """Yield the steps that read the scan of `write_large_ct`, on a copy of `trained_site`."""
    site = shutil.copytree(trained_site, root / "target")
    target = segbridge.Target(site)
    for input_name, output_format in (("NIfTI", "nifti"), ("DICOM", "nifti"), ("DICOM", "dicom-seg")):
        images, results = large_ct / input_name, root / f"{input_name}-{output_format}"
        yield create_step(
            "target predict",
            (site, images, results, "--format", output_format),
            partial(target.predict, images, results, format=output_format),
            f", {input_name} to `{output_format}`",
        )
    series = large_ct / "DICOM"
    yield create_step("check", (series,), lambda: segbridge.check(series))
    prediction = root / "NIfTI-nifti"
    yield create_step(
        "evaluate", (prediction, large_ct / "labels"), lambda: segbridge.evaluate(prediction, large_ct / "labels")
    )
    yield create_review_step(site, root / "DICOM-nifti")
    yield create_service_step(site, series, root / "service", 1, dataset / "images")


def create_review_step(site: Path, results: Path) -> Step:
    """Return the step that starts the viewer, fetches a slice of the first case, and stops it."""

    def fetch_first_slice(url: str) -> None:
        with urlopen(f"{url}api/cases") as response:
            case_id = json.load(response)[0]["id"]
        for path in (case_id, f"{case_id}/layers/scan/0/0"):
            with urlopen(f"{url}api/cases/{path}") as response:
                response.read()

    def run_command() -> None:
        command = [*CLI_COMMAND, "target", "review", str(site), str(results), "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                fetch_first_slice(next(line for line in process.stdout or () if line.startswith("http")).strip())
            finally:
                process.terminate()

    def call_api() -> None:
        with segbridge.Target(site).review(results, listen="127.0.0.1:0") as server:
            fetch_first_slice(server.url)

    return Step("`target review`, to the first slice", run_command, call_api)


def create_service_step(site: Path, scans: Path, root: Path, scan_count: int, adaptation_images: Path) -> Step:
    """Return the step that runs the service from its start until the outbox has the results of `scans`."""
    inbox, outbox = shutil.copytree(scans, root / "inbox"), root / "outbox"

    def wait_for_results(has_stopped: Callable[[], bool]) -> None:
        wait_until(lambda: has_stopped() or len(list(outbox.glob("*.nii.gz"))) >= scan_count, _TIMEOUT_SECONDS)
        if (result_count := len(list(outbox.glob("*.nii.gz")))) < scan_count:
            raise SystemExit(f"{outbox} has {result_count} results, expected {scan_count}.")

    def run_command() -> None:
        arguments = ("--inbox", inbox, "--outbox", outbox, "--settle", _SETTLE_SECONDS, "--steps", _STEP_COUNT)
        with ServiceProcess(site, (*arguments, "--images", adaptation_images)) as service:
            wait_for_results(lambda: service.get_exit_status() is not None)

    def call_api() -> None:
        stop_event = Event()
        with ThreadPoolExecutor(1) as executor:
            service = executor.submit(
                segbridge.Target(site).serve,
                inbox=inbox,
                outbox=outbox,
                stop=stop_event,
                settle_seconds=_SETTLE_SECONDS,
                steps=_STEP_COUNT,
                images=adaptation_images,
            )
            try:
                wait_for_results(service.done)
            finally:
                stop_event.set()
                service.result()

    return Step("`target serve`, to the last result", run_command, call_api)


def write_large_ct(directory: Path, slice_count: int) -> Path:
    """Write one phantom of 512×512 pixels to the subdirectories NIfTI, DICOM and labels."""
    image, label_map, geometry = generate_large_ct(slice_count)
    write_atomically(directory / "NIfTI/large.nii.gz", nifti.encode_volume(image, geometry))
    write_atomically(directory / "labels/large.nii.gz", nifti.encode_volume(label_map, geometry))
    (directory / "DICOM/large").mkdir(parents=True)
    for index, contents in enumerate(encode_study(image, geometry, "ct", "large")):
        (directory / f"DICOM/large/{index}.dcm").write_bytes(contents)
    return directory


def read_cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + usage.ru_utime + usage.ru_stime


def time_steps(steps: Iterator[Step], interface: str, read_clock: Callable[[], float]) -> dict[str, float]:
    """Run each step through `interface`, and return its seconds by title. Progress goes to standard error."""
    seconds = {}
    for step in steps:
        start_time = read_clock()
        (step.call_api if interface == "API" else step.run_command)()
        seconds[step.title] = read_clock() - start_time
        print(f"{step.title}, {interface}: {seconds[step.title]:.1f} s", file=sys.stderr)
    return seconds


def print_columns(heading: str, columns: dict[str, dict[str, float]]) -> None:
    """Print a table with a row for each step of the first column."""
    rows = [
        (title, *(f"{seconds[title]:.1f}" if title in seconds else "" for seconds in columns.values()))
        for title in next(iter(columns.values()))
    ]
    print(format_table((heading, *columns), rows), flush=True)


def main() -> None:
    """Print a table of seconds for the cohorts, and one for the large CT."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=[10, 240], help="The cohort sizes, from 10.")
    parser.add_argument("--slices", type=int, default=600, help="The slices of the large CT. 0 omits it.")
    parser.add_argument("--interfaces", nargs="+", choices=_INTERFACES, default=_INTERFACES)
    parser.add_argument("--cpu-time", action="store_true", help="Measure CPU time instead of wall time.")
    options = parser.parse_args()
    read_clock = read_cpu_seconds if options.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        columns = {}
        for case_count in options.cases:
            dataset = write_phantom_dataset(root / str(case_count), COARSE_CT_SCANNER, case_count, [0])
            for interface in options.interfaces:
                title = f"{case_count} cases, {interface}"
                steps = iterate_cohort_steps(root / title, dataset, include_fixed_costs=case_count == options.cases[0])
                columns[title] = time_steps(steps, interface, read_clock)
        print_columns("seconds", columns)
        if options.slices:
            large_ct = write_large_ct(root / "large", options.slices)
            dataset = root / str(options.cases[0])
            # After ten steps a model predicts noise, whose post-processing would dominate the time.
            trained_site = install_trained_model(root / "trained", dataset, _CONVERGED_STEP_COUNT)
            segbridge.Target(trained_site).adapt(dataset / "images", steps=_STEP_COUNT)
            columns = {
                interface: time_steps(
                    iterate_large_ct_steps(root / interface, trained_site, large_ct, dataset), interface, read_clock
                )
                for interface in options.interfaces
            }
            print_columns(f"seconds, 512×512×{options.slices}", columns)


if __name__ == "__main__":
    main()
