"""Each scan gets one result under the right patient, whatever happens to the inbox, the outbox or the archive."""

import errno
import io
import os
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager

import nibabel
import numpy as np
import pydicom
import pytest

from segbridge import InputError, SiteError
from target_site.jobs.database import Database
from target_site.service import heartbeat, runner, segmentation
from target_site.service.destinations.base import DeliveryError
from target_site.service.inbox import Inbox
from tests.dicom_files import save_series
from tests.helpers import hash_directory, read_voxels, save_nifti, wait_until
from tests.target_site.service.running_service import ServiceHarness

ACCEPT_CT = '[series]\nmodalities = ["CT"]'


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_ITERATION_INTERVAL_SECONDS", 0.05)
    return ServiceHarness(tmp_path)


class InMemoryArchive:
    """Stands for both ends of the network, whose protocols have their own tests."""

    name = "archive"

    def __init__(self):
        self.sink = None
        self.is_down = False
        self.attempted_uids = set()
        self.received = []

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.sink = None

    def poll(self):
        pass

    def create_sources(self, site, options, sink):
        self.sink = sink
        return [self]

    def send(self, datasets):
        sink = wait_until(lambda: self.sink, 30)
        for dataset in datasets:
            stream = io.BytesIO()
            dataset.save_as(stream, enforce_file_format=True)
            sink.store_instance(stream.getvalue(), dataset)

    def deliver(self, path):
        dataset = pydicom.dcmread(path)
        self.attempted_uids.add(dataset.SOPInstanceUID)
        if self.is_down:
            raise DeliveryError("the archive is down")
        self.received.append(dataset)

    def wait_for_objects(self, count):
        wait_until(lambda: len(self.received) >= count, 30)
        return sorted((dataset.PatientID, dataset.Modality) for dataset in self.received)


@pytest.fixture
def archive(monkeypatch):
    archive = InMemoryArchive()
    monkeypatch.setattr(runner, "create_dicom_sources", archive.create_sources)
    monkeypatch.setattr(runner, "create_dicom_destinations", lambda site, options: [archive])
    return archive


@contextmanager
def stage_directory(service, name):
    """Yield a directory that replaces the inbox entry `name` at once when the block ends."""
    directory = service.root / "staging"
    directory.mkdir()
    yield directory
    if (service.inbox / name).exists():
        shutil.rmtree((service.inbox / name).rename(service.root / "removed"))
    directory.rename(service.inbox / name)


def predict_voxels(service, index):
    (path,) = service.target.predict(service.get_scan_path(index), service.root / "expected").files.values()
    return read_voxels(path)


def list_files_containing(directory, text):
    return [
        path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes() + bytes(path)
    ]


def test_equal_file_names_in_two_directories_give_two_results(service):
    for index, name in enumerate("ab"):
        (service.inbox / name).mkdir()
        shutil.copy(service.get_scan_path(index), service.inbox / name / "ct.nii.gz")
    with service.run():
        service.wait_for_results("a_ct", "b_ct")
    for index, name in enumerate("ab"):
        np.testing.assert_array_equal(read_voxels(service.outbox / f"{name}_ct.nii.gz"), predict_voxels(service, index))
    assert not any(path.stat().st_mode & 0o007 for path in service.outbox.iterdir())
    assert not (service.site_directory / "jobs.sqlite").stat().st_mode & 0o077


def test_restored_scan_gets_its_own_result_again(service, events):
    with service.run():
        for count, index in enumerate((0, 1, 0), start=1):
            shutil.copy2(service.get_scan_path(index), service.inbox / "x.nii.gz")
            wait_until(lambda count=count: len(events("segmented")) == count, 30)
    assert not np.array_equal(predict_voxels(service, 0), predict_voxels(service, 1))
    np.testing.assert_array_equal(read_voxels(service.outbox / "x.nii.gz"), predict_voxels(service, 0))
    assert service.list_results() == ["x"]


def test_reused_directory_keeps_no_result_of_the_previous_patient(service):
    service.append_settings(ACCEPT_CT)
    save_series(service.inbox / "P1", service.build_series(0, "FIRST"))
    with service.run():
        service.wait_for_results("P1")
        with stage_directory(service, "P1") as directory:
            for number in (3, 4):
                save_series(directory, service.build_series(number, "SECOND", SeriesNumber=number))
        service.wait_for_results("P1_s3", "P1_s4")
        with stage_directory(service, "P1") as directory:
            (directory / "IM0").write_bytes(bytes(128) + b"DICM" + b"\x02\x00\x10\x00UI")
        service.wait_for_results()
        wait_until((service.outbox / "P1.error.txt").exists, 30)
    assert service.read_patient_ids() == {}


def test_series_and_patient_that_join_a_directory_leave_earlier_results_unchanged(service, events):
    service.append_settings(ACCEPT_CT)
    directory = save_series(service.inbox / "2027-01-08", service.build_series(0, "FIRST"))
    with service.run(settle_seconds=0.4):
        service.wait_for_results("2027-01-08")
        first_stat = (service.outbox / "2027-01-08.nii.gz").stat()
        save_series(directory, service.build_series(1, "FIRST", SeriesNumber=3))
        service.wait_for_results("2027-01-08", "2027-01-08_s3")
        save_series(directory, service.build_series(2, "SECOND"))
        service.wait_for_results("2027-01-08", "2027-01-08_s3", "2027-01-08_job-3")
    assert service.read_patient_ids() == {"2027-01-08": "FIRST", "2027-01-08_s3": "FIRST", "2027-01-08_job-3": "SECOND"}
    assert (service.outbox / "2027-01-08.nii.gz").stat().st_mtime_ns == first_stat.st_mtime_ns
    assert len(events("segmented")) == 3


def test_loose_files_of_patients_with_colliding_uids_are_never_mixed(service, caplog, events):
    service.append_settings(ACCEPT_CT)
    for index in range(2):
        series = service.build_series(index, f"PATIENT{index}", StudyInstanceUID="1.2", SeriesInstanceUID="1.2.3")
        for slice_index, dataset in enumerate(series):
            dataset.SOPInstanceUID = f"1.2.3.{slice_index}"
        save_series(service.inbox, series)
    with service.run():
        service.wait_for_results("job-1", "job-2")
    patient_ids = service.read_patient_ids()
    assert sorted(patient_ids.values()) == ["PATIENT0", "PATIENT1"]
    for name, patient_id in patient_ids.items():
        directory = save_series(service.root / patient_id, service.build_series(int(patient_id[-1]), patient_id))
        result = service.target.predict(directory, service.root / "expected")
        assert result.identity[patient_id].patient_id == patient_id
        np.testing.assert_array_equal(
            read_voxels(service.outbox / f"{name}.nii.gz"), read_voxels(result.files[patient_id])
        )
    assert len(events("segmented")) == 2
    assert "PATIENT" not in repr([getattr(record, "fields", None) for record in caplog.records])


def test_each_unusable_entry_has_a_reason_and_stops_nothing(service, monkeypatch, caplog, events):
    service.append_settings(ACCEPT_CT)
    inbox = service.inbox
    (inbox / "dangling.nii.gz").symlink_to("missing")
    (inbox / "loop").symlink_to("loop")
    (inbox / "parent").symlink_to(".")
    with zipfile.ZipFile(inbox / "study.zip", "w") as zip_file:
        zip_file.write(service.get_scan_path(0), "scan.nii.gz")
    for index, name in enumerate(("n" * 243, os.fsdecode(b"M\xfcller"), "crash")):
        shutil.copy(service.get_scan_path(index), inbox / f"{name}.nii.gz")
    save_series(inbox / "P1/dicom", service.build_series(3, "FIRST"))
    shutil.copy(service.get_scan_path(4), inbox / "P1/beside.nii.gz")
    segment_case = segmentation.InferencePipeline.segment_case

    def segment_or_crash(pipeline, case):
        if case.images[0].name == "crash":
            raise ZeroDivisionError("crash.nii.gz")
        return segment_case(pipeline, case)

    monkeypatch.setattr(segmentation.InferencePipeline, "segment_case", segment_or_crash)
    for _ in range(2):
        with service.run(settle_seconds=0):
            service.wait_for_results("n" * 200, "M%FCller", "P1")
            service.wait_for_jobs("failed", 5)
            time.sleep(0.3)
    reasons = {path.name.removesuffix(".error.txt"): path.read_text() for path in service.outbox.glob("*.error.txt")}
    assert reasons.keys() == {"dangling", "loop", "parent", "study.zip", "crash"}
    assert "does not exist" in reasons["dangling"]
    assert "ZeroDivisionError" in reasons["crash"]
    assert "beside.nii.gz" in service.list_jobs("held")[0].reason
    assert len(events("segmented")) == 3
    assert len(events("scan-refused")) == 5
    logged = repr([getattr(record, "fields", None) for record in caplog.records])
    assert not [name for name in ("dangling", "study.zip", "crash.nii", "ller", "P1") if name in logged]


def test_outbox_is_retried_and_refilled_without_segmenting_again(service, events):
    shutil.copy(service.get_scan_path(0), service.inbox)
    with service.run():
        service.wait_for_results("0")
        contents = (service.outbox / "0.nii.gz").read_bytes()
        service.outbox.rename(service.root / "removed")
        service.wait_for_results("0")
        blocker = service.outbox / "1.error.txt"  # Permissions would not stop root.
        blocker.mkdir()
        shutil.copy(service.get_scan_path(1), service.inbox)
        wait_until(lambda: events("delivery-failed"), 30)
        blocker.rmdir()
        service.wait_for_results("0", "1")
    assert (service.outbox / "0.nii.gz").read_bytes() == contents
    assert len(events("segmented")) == 2


def test_release_that_ties_on_unsuitable_scans_stays_on_standby(service, events):
    shutil.copytree(service.site_directory / "models/0001", service.site_directory / "models/0009")
    service.target.use(1)
    noise = np.random.default_rng(0).normal(size=(60, 60, 20)).astype(np.float32)
    save_nifti(service.inbox / "other.nii.gz", noise)
    with service.run(images=None):
        (event,) = wait_until(lambda: events("model-on-standby") + events("model-in-use"), 30)
    assert event["evidence"] == event["evidence_in_use"] < 50
    assert service.target.model_in_use().number == 1


def test_scans_that_are_removed_after_their_results_are_still_adapted_on(service, events):
    shutil.copytree(service.site_directory / "models/0001", service.site_directory / "models/0009")
    with service.run(images=None):
        for index in range(4):
            shutil.copy(service.get_scan_path(index), service.inbox)
            wait_until((service.outbox / f"{index}.nii.gz").exists, 30)
            (service.inbox / f"{index}.nii.gz").unlink()
        wait_until(lambda: {"scans": 4} in events("adapting"), 30)


def test_health_fails_when_the_process_is_killed(service):
    script = (
        "import sys, time, pathlib\n"
        "from filelock import FileLock\n"
        "with FileLock(sys.argv[1] + '/heartbeat.lock'):\n"
        "    pathlib.Path(sys.argv[1], 'heartbeat').touch(); print(flush=True); time.sleep(60)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, service.site_directory / "node"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        service.target.check_health()
        process.kill()
    with pytest.raises(SiteError, match="is not running"):
        service.target.check_health()


def test_full_disk_fails_health_and_loses_no_job(service, monkeypatch, events):
    def fail_to_write(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with service.run():
        wait_until(lambda: events("watching"), 30)
        service.target.check_health()
        with monkeypatch.context() as patch:
            patch.setattr(segmentation, "write_result_file", fail_to_write)
            patch.setattr(heartbeat, "_TIMEOUT_SECONDS", 0.3)
            shutil.copy(service.get_scan_path(0), service.inbox)
            wait_until(lambda: events("segmenting-failed"), 30)
            time.sleep(0.4)
            with pytest.raises(SiteError, match="has not advanced"):
                service.target.check_health()
        service.wait_for_results("0")


def test_idle_inbox_costs_a_bounded_number_of_stat_calls(tmp_path, monkeypatch):
    for study_index in range(40):
        (tmp_path / str(study_index)).mkdir()
        for file_index in range(100):
            (tmp_path / f"{study_index}/{file_index}").touch()
    inbox = Inbox(tmp_path)
    for group in inbox.list_pending_groups():
        inbox.mark_processed(group)
    stat_calls = []
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda path, **keywords: stat_calls.append(path) or stat(path, **keywords))
    assert not inbox.list_pending_groups()
    assert len(stat_calls) < 700
    (tmp_path / "0/0").write_bytes(b"overwritten in place")
    assert {group.name for _ in range(24) for group in inbox.list_pending_groups()} == {"0"}


def test_series_that_arrives_by_both_routes_and_repeatedly_gets_one_result(service, archive, events):
    service.append_settings(ACCEPT_CT)
    series = service.build_series(0, "FIRST")
    save_series(service.inbox / "half", series[:2])
    with service.run(settle_seconds=0.8):
        archive.send(series[2:])
        assert archive.wait_for_objects(2) == [("FIRST", "SEG"), ("FIRST", "SR")]
        archive.send([*series, *archive.received])
        save_series(service.inbox / "again", series)
        archive.send(service.build_series(1, "FIRST", Modality="MR"))
        (held_job,) = service.wait_for_jobs("held", 1)
        time.sleep(0.3)
    assert "series.modalities" in held_job.reason
    assert len(events("segmented")) == 1
    assert len(archive.received) == 2
    assert nibabel.load(service.outbox / "half.nii.gz").shape[2] == len(series)


def test_late_instances_replace_the_outbox_result_but_not_the_delivered_one(service, archive, events):
    service.append_settings(ACCEPT_CT)
    series = service.build_series(0, "FIRST")
    with service.run(settle_seconds=0.4):
        archive.send(series[:3])
        archive.wait_for_objects(2)
        archive.send(series[3:])
        wait_until(lambda: len(events("segmented")) == 2, 30)
    assert events("late-instances") == [{"job": 1, "instances": 1}]
    assert nibabel.load(service.outbox / "job-1.nii.gz").shape[2] == 4
    with Database(service.site_directory) as database:
        assert database.query_value("SELECT count(*) FROM deliveries WHERE destination = 'archive'") == 2


def test_delivery_survives_an_outage_and_a_restart_with_the_same_uids(service, archive, events):
    service.append_settings(ACCEPT_CT + "\n[retention]\ndays = 0")
    series = service.build_series(0, "FIRST")
    archive.is_down = True
    with service.run(inbox=None, outbox=None, settle_seconds=0.4):
        archive.send(series)
        wait_until(lambda: events("delivery-failed"), 30)
        wait_until(lambda: not list(service.site_directory.glob("spool/*")), 30)
        assert archive.sink.get_instance_count(series[0].StudyInstanceUID, series[0].SeriesInstanceUID) == 4
    archive.is_down = False
    with service.run(inbox=None, outbox=None):
        assert archive.wait_for_objects(2) == [("FIRST", "SEG"), ("FIRST", "SR")]
    assert archive.attempted_uids == {dataset.SOPInstanceUID for dataset in archive.received}


def test_implausible_series_is_held_without_rules(service, archive):
    series = service.build_series(0, "FIRST", PixelSpacing=[20, 20])
    with service.run(settle_seconds=0.4):
        archive.send(series)
        (job,) = service.wait_for_jobs("held", 1)
        series[0].SOPInstanceUID = "../../escape"
        with pytest.raises(InputError, match="SOPInstanceUID"):
            archive.sink.store_instance(b"", series[0])
    assert "quality score" in job.reason
    assert not job.is_adaptable
    assert not archive.attempted_uids
    assert not service.list_results()


def test_purge_removes_one_patient_everywhere_but_in_the_users_files(service, archive):
    service.append_settings(ACCEPT_CT)
    series = service.build_series(0, "PURGED-ID")
    directory = save_series(service.inbox / "PURGED-ID", service.build_series(1, "PURGED-ID"))
    save_series(service.inbox / "other", service.build_series(2, "OTHER-ID"))
    predictions = service.root / "predictions"
    edited_path = service.target.predict(service.inbox, predictions, format="dicom-seg").files["PURGED-ID"]
    edited_path.write_bytes(edited_path.read_bytes() + b"\0\0")
    inbox_digests = hash_directory(directory)
    with service.run(settle_seconds=0.4, format="dicom-seg"):
        archive.send(series)
        archive.wait_for_objects(6)
        assert list_files_containing(service.site_directory, "PURGED-ID")
        result = service.target.purge(patient_id="PURGED-ID")
        assert archive.sink.get_instance_count(series[0].StudyInstanceUID, series[0].SeriesInstanceUID) == 4
        time.sleep(0.3)
    assert (result.job_count, result.series_count, result.kept_files) == (3, 1, (str(edited_path),))
    assert not list_files_containing(service.site_directory, "PURGED-ID")
    assert not list_files_containing(service.outbox, "PURGED-ID")
    assert list_files_containing(predictions, "PURGED-ID") == [edited_path]
    assert service.read_patient_ids() == {"other": "OTHER-ID"}
    assert hash_directory(directory) == inbox_digests
    assert service.target.purge(older_than_days=1).job_count == 0
    with pytest.raises(InputError, match="Nothing is selected"):
        service.target.purge()


def test_identical_results_of_two_patients_keep_separate_records(service):
    for patient_id in ("FIRST", "SECOND"):
        directory = save_series(service.root / patient_id / "scan", service.build_series(0, patient_id))
        service.target.predict(directory, service.root / f"out-{patient_id}")
    assert len({(service.root / f"out-{name}/scan.nii.gz").read_bytes() for name in ("FIRST", "SECOND")}) == 1
    assert not service.target.predict(service.root / "FIRST/scan", service.root / "out-FIRST").problems
    assert not list_files_containing(service.root / "out-FIRST", "SECOND")


@pytest.mark.parametrize(("missing", "message"), [("inbox", "no input"), ("outbox", "no output")])
def test_service_needs_an_input_and_an_output(service, missing, message):
    with pytest.raises(InputError, match=message):
        service.target.serve(**{"inbox": service.inbox, "outbox": service.outbox, missing: None})
