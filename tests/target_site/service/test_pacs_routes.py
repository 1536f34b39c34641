"""A study that reaches the running service by each route gets exactly one result, under its own patient."""

import logging
from contextlib import contextmanager
from functools import partial

import pydicom
import pytest

from protocol.transport.address import Address
from tests.dicom_files import build_classic_series
from tests.helpers import wait_until
from tests.pacs import Orthanc, is_listening, run_dcmtk_client, run_orthanc, run_storescp, save_datasets
from tests.target_site.service.running_service import ServiceHarness

SETTINGS = """
[[dicom.callers]]
ae_title = "ORTHANC"
host = "127.0.0.1"

[dicomweb]
credentials_file = "credentials"
poll_seconds = 0.2

[series]
modalities = ["CT"]
exclude_image_types = ["DERIVED"]
"""
PATIENT_IDS = ("PLANTED-A", "PLANTED-B")


@pytest.fixture
def service(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    service = ServiceHarness(tmp_path)
    service.append_settings(SETTINGS)
    (service.site_directory / "credentials").write_text(":".join(Orthanc.CREDENTIALS))
    yield service
    assert "planted" not in str([vars(record) for record in caplog.get_records("call")]).lower()


@pytest.fixture
def studies(service):
    """For each patient, the instances of a suitable series, followed by those of a derived one."""
    studies = []
    for index, patient_id in enumerate(PATIENT_IDS):
        build_series = partial(service.build_series, index, patient_id, StudyInstanceUID=f"1.2.3.{index}")
        studies.append(build_series() + build_series(ImageType=["DERIVED", "SECONDARY"]))
    return studies


@contextmanager
def run_service(service, **options):
    """Run the service, and expect one finished and one held job for each patient when it stops."""
    with service.run(inbox=None, outbox=None, settle_seconds=0.5, **options):
        yield
        service.wait_for_jobs("held", len(PATIENT_IDS))
    for state in ("done", "held"):
        assert sorted(job.patient_id for job in service.list_jobs(state)) == list(PATIENT_IDS)
    assert not service.list_jobs("queued") + service.list_jobs("failed")


def wait_for_result(orthanc, patient_id):
    wait_until(lambda: orthanc.download_datasets(Modality="SR", PatientID=patient_id), 30)
    wait_until(lambda: orthanc.download_datasets(Modality="SEG", PatientID=patient_id), 30)


def assert_one_result_for_each_study(datasets, studies):
    """A result is a SEG of the suitable series, and its measurement report."""
    for study in studies:
        results = [item for item in datasets if item.PatientID == study[0].PatientID and item.Modality != "CT"]
        assert sorted(result.Modality for result in results) == ["SEG", "SR"]
        assert {result.StudyInstanceUID for result in results} == {study[0].StudyInstanceUID}
        (segmentation,) = [result for result in results if result.Modality == "SEG"]
        assert [item.SeriesInstanceUID for item in segmentation.ReferencedSeriesSequence] == [
            study[0].SeriesInstanceUID
        ]
        assert segmentation.pixel_array.any()


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_dcmtk_route(service, studies, tmp_path, events):
    address = Address.allocate_loopback()
    received_directory = tmp_path / "received"
    traversal_instance = build_classic_series(SeriesInstanceUID="../../1.2")[:1]

    def send_datasets(datasets):
        paths = save_datasets(tmp_path / "sent", datasets)
        return run_dcmtk_client("storescu", address, "-R", "-aet", "ORTHANC", *paths).returncode

    with (
        run_storescp(received_directory, "--unique-filenames") as receiver_address,
        run_service(service, dicom_listen=str(address), dicom_send=f"PACS@{receiver_address}"),
    ):
        wait_until(lambda: is_listening(address), 30)
        assert send_datasets(traversal_instance) != 0
        assert send_datasets(studies[0]) == 0
        wait_until(lambda: list(received_directory.iterdir()), 30)
        assert send_datasets(studies[0] + studies[1]) == 0
        wait_until(lambda: len(events("delivered")) == 4, 30)
    assert [event["status"] for event in events("instance-rejected")] == ["C000"]
    assert_one_result_for_each_study(list(map(pydicom.dcmread, received_directory.iterdir())), studies)


def test_orthanc_store_route(service, studies, tmp_path):
    address = Address.allocate_loopback()
    with run_orthanc(tmp_path / "orthanc") as orthanc:
        study_ids = [orthanc.upload_datasets(study) for study in studies]
        with run_service(service, dicom_listen=str(address), dicom_send=f"ORTHANC@{orthanc.dicom_address}"):
            wait_until(lambda: is_listening(address), 30)
            orthanc.forward_study(study_ids[0], address)
            wait_for_result(orthanc, PATIENT_IDS[0])
            for study_id in study_ids:  # The first study is sent again, now with its result.
                orthanc.forward_study(study_id, address)
            wait_for_result(orthanc, PATIENT_IDS[1])
        assert_one_result_for_each_study(orthanc.download_datasets(), studies)


def test_orthanc_dicomweb_route(service, studies, tmp_path, events):
    with run_orthanc(tmp_path / "orthanc") as orthanc:
        with run_service(service, dicomweb=orthanc.dicomweb_url):
            for patient_id, study in zip(PATIENT_IDS, studies, strict=True):
                orthanc.upload_datasets(study)
                wait_for_result(orthanc, patient_id)
        assert_one_result_for_each_study(orthanc.download_datasets(), studies)
    assert len(events("series-retrieved")) == 4
