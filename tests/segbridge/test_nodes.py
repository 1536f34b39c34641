"""The source and target services, as real processes."""

import json
import shutil
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import nibabel
import numpy as np
import pytest

from tests.dicom_files import build_classic_series, save_series
from tests.helpers import SEGBRIDGE_COMMAND, run_cli, wait_until


class ServiceProcess:
    def __init__(self, log_path, exit_stack):
        self.log_path = log_path
        self.exit_stack = exit_stack

    def start(self, *arguments):
        with self.log_path.open("ab") as stream:
            self.process = self.exit_stack.enter_context(
                subprocess.Popen([*SEGBRIDGE_COMMAND, *map(str, arguments)], stderr=stream)
            )
        self.exit_stack.callback(self.process.kill)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0

    def read_events(self, name):
        """Return the events called `name`. Every complete line of the log must be JSON."""
        return [
            event for event in map(json.loads, self.log_path.read_text().split("\n")[:-1]) if event["event"] == name
        ]


def test_services_segment_every_scan_once_across_releases_and_restarts(sites, mr_data, tmp_path):
    scans = sorted((mr_data / "imagesTr").iterdir())
    inbox = tmp_path / "inbox"
    outbox = tmp_path / "outbox"
    with ExitStack() as stack:
        source = ServiceProcess(tmp_path / "source.log", stack)
        target = ServiceProcess(tmp_path / "target.log", stack)
        source.start("source", "serve", sites.source_directory, "--listen", "127.0.0.1:0")
        address = wait_until(lambda: source.read_events("listening"))[0]["address"]
        serve_arguments = [
            "target",
            "serve",
            sites.target_directory,
            "--from",
            address,
            "--inbox",
            inbox,
            "--outbox",
            outbox,
        ]
        serve_arguments += ["--poll", 1, "--settle", 0.5, "--method", "bn", "--steps", 5]
        target.start(*serve_arguments)
        wait_until(lambda: target.read_events("fetched"))
        (inbox / "broken.nii").write_bytes(b"not a scan")
        shutil.copy(scans[0], inbox)
        wait_until(lambda: target.read_events("segmented"))
        assert run_cli("target", "health", sites.target_directory).returncode == 0

        source.stop()
        wait_until(lambda: target.read_events("fetching-failed"))
        shutil.copy(scans[1], inbox)
        wait_until((outbox / "case01.nii.gz").exists)
        modification_time = (outbox / "case00.nii.gz").stat().st_mtime_ns

        target.stop()
        assert run_cli("target", "health", sites.target_directory).returncode == 1
        sites.source.release(to="south", approved_by="officer")
        source.start("source", "serve", sites.source_directory, "--listen", address)
        shutil.copy(scans[2], inbox)
        target.start(*serve_arguments)
        wait_until(lambda: len(target.read_events("fetched")) == 2)
        second_model_number = target.read_events("fetched")[1]["model"]
        wait_until(
            lambda: any(
                event["model"] > second_model_number
                for event in target.read_events("model-in-use") + target.read_events("model-on-standby")
            )
        )
        wait_until(lambda: len(target.read_events("segmented")) == 3)

        shutil.copy(scans[3], inbox)
        target.process.kill()
        target.process.wait()
        target.start(*serve_arguments)
        wait_until(lambda: len(target.read_events("segmented")) >= 4)
        target.stop()
        source.stop()

    assert list(Counter(event["job"] for event in target.read_events("segmented")).values()) == [1] * 4
    assert (outbox / "case00.nii.gz").stat().st_mtime_ns == modification_time
    assert "cannot be read" in (outbox / "broken.error.txt").read_text()
    assert len(list(outbox.glob("*.nii.gz"))) == len((outbox / "cases.csv").read_text().splitlines()) - 1 == 4
    assert [event["release"] for event in source.read_events("download")] == [1, 2]


@contextmanager
def run_services(sites, tmp_path, **options):
    stop = threading.Event()
    options = {
        "inbox": tmp_path / "inbox",
        "outbox": tmp_path / "outbox",
        "poll_seconds": 0.2,
        "settle_seconds": 0,
    } | options
    with sites.source.serve("127.0.0.1:0") as address:
        thread = threading.Thread(
            target=sites.target.serve, args=(address,), kwargs={"stop": stop, "method": "none"} | options
        )
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


@pytest.mark.parametrize("always_newest", [False, True])
def test_lower_scoring_release_stays_on_standby_unless_always_newest(sites, ct_data, tmp_path, events, always_newest):
    sites.source.train(ct_data, preset="plain", steps=1)
    with run_services(sites, tmp_path, images=ct_data, always_newest=always_newest):
        wait_until(lambda: events("model-in-use"))
        sites.source.release(to="south", approved_by="officer", model=2)
        wait_until(lambda: len(events("model-in-use") + events("model-on-standby")) == 2)
    assert sites.target.model_in_use().number == (4 if always_newest else 2)


def test_series_is_not_segmented_until_its_files_are_stable(target, sites, ct_data, tmp_path, events):
    scan = nibabel.load(next((ct_data / "imagesTr").iterdir()))
    with run_services(sites, tmp_path, settle_seconds=2.5):
        for dataset in build_classic_series(np.asarray(scan.dataobj), scan.affine):
            save_series(tmp_path / "inbox/patient", [dataset])
            time.sleep(0.25)
        wait_until(lambda: events("segmented"))
    assert len(events("segmented")) == 1
    assert nibabel.load(tmp_path / "outbox/patient.nii.gz").shape == scan.shape


def test_new_scan_with_a_reused_name_preserves_the_earlier_result(target, sites, ct_data, tmp_path, events):
    (tmp_path / "inbox").mkdir()
    with run_services(sites, tmp_path):
        for count, scan in enumerate(sorted((ct_data / "imagesTr").iterdir())[:2], start=1):
            shutil.copy(scan, tmp_path / "arriving").rename(tmp_path / "inbox/scan.nii.gz")
            wait_until(lambda count=count: len(events("segmented")) == count)
    assert len(list((tmp_path / "outbox").rglob("*scan.nii.gz"))) == 2
