"""Orthanc and dcmtk as real processes, and an instance sink that keeps what it receives in memory."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import pydicom
import pytest
import requests

from protocol.transport.address import Address
from tests.helpers import wait_until

DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


class MemorySink:
    def __init__(self):
        self.instances = []
        self.error = None

    def store_instance(self, encoded, header):
        if self.error:
            raise self.error
        self.instances.append(pydicom.dcmread(BytesIO(encoded)))

    def get_instance_count(self, study_uid, series_uid):
        return len({item.SOPInstanceUID for item in self.instances if item.SeriesInstanceUID == series_uid})


def encode_dataset(dataset):
    stream = BytesIO()
    dataset.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


def save_datasets(directory, datasets):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index}.dcm" for index in range(len(datasets))]
    for path, dataset in zip(paths, datasets, strict=True):
        path.write_bytes(encode_dataset(dataset))
    return paths


def find_dcmtk_program(name):
    """Return the path of a dcmtk program, or skip the test. pynetdicom installs scripts with the same names."""
    if not (sibling := shutil.which("dcmdump")):
        pytest.skip("dcmtk is not installed")
    return Path(sibling).with_name(name)


def run_dcmtk_client(name, address, *arguments, called_ae_title="SEGBRIDGE"):
    command = [find_dcmtk_program(name), "-aec", called_ae_title, address.host, str(address.port), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | {"TCP_NODELAY": "1"})


def is_listening(address):
    with socket.socket() as connection:
        return connection.connect_ex((address.host, address.port)) == 0


@contextmanager
def run_server_process(command, address):
    environment = os.environ | {"TCP_NODELAY": "1"}
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=environment) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(address), 30)
            assert process.poll() is None
            yield
        finally:
            process.kill()


@contextmanager
def run_storescp(directory, *arguments):
    """Yield the address of a storescp that writes to `directory`."""
    directory.mkdir(exist_ok=True)
    address = Address.allocate_loopback()
    command = [find_dcmtk_program("storescp"), "-dhl", "-od", directory, *arguments, str(address.port)]
    with run_server_process(command, address):
        yield address


class Orthanc:
    """The addresses and REST API of an Orthanc that requires a password, and knows the AE title SEGBRIDGE."""

    CREDENTIALS = ("reader", "planted-password")

    def __init__(self):
        self.http_address = Address.allocate_loopback()
        self.dicom_address = Address.allocate_loopback()
        self.dicomweb_url = f"http://{self.http_address}/dicom-web"

    def send_request(self, method, path, **keywords):
        with requests.Session() as session:
            session.trust_env = False
            response = session.request(method, f"http://{self.http_address}/{path}", auth=self.CREDENTIALS, **keywords)
        response.raise_for_status()
        return response

    def upload_datasets(self, datasets):
        """Return Orthanc's ID of the last dataset's study."""
        responses = [self.send_request("POST", "instances", data=encode_dataset(dataset)) for dataset in datasets]
        return responses[-1].json()["ParentStudy"]

    def forward_study(self, study_id, address):
        self.send_request("PUT", "modalities/segbridge", json=["SEGBRIDGE", address.host, address.port])
        self.send_request("POST", "modalities/segbridge/store", data=study_id)

    def download_datasets(self, **query):
        instance_ids = self.send_request("POST", "tools/find", json={"Level": "Instance", "Query": query}).json()
        responses = [self.send_request("GET", f"instances/{instance_id}/file") for instance_id in instance_ids]
        return [pydicom.dcmread(BytesIO(response.content)) for response in responses]


@contextmanager
def run_orthanc(directory):
    if not (program := shutil.which("Orthanc") or shutil.which("/usr/sbin/Orthanc")) or not DICOMWEB_PLUGIN.exists():
        pytest.skip("Orthanc and its DICOMweb plugin are not installed")
    orthanc = Orthanc()
    configuration = {
        "StorageDirectory": str(directory / "storage"),
        "SyncStorageArea": False,
        "HttpPort": orthanc.http_address.port,
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": dict([Orthanc.CREDENTIALS]),
        "DicomAet": "ORTHANC",
        "DicomPort": orthanc.dicom_address.port,
        "DicomAlwaysAllowEcho": False,
        "DicomAlwaysAllowStore": False,
        "DicomCheckCalledAet": True,
        "DicomCheckModalityHost": True,
        "DicomModalities": {"segbridge": ["SEGBRIDGE", "127.0.0.1", Address.allocate_loopback().port]},
        "Plugins": [str(DICOMWEB_PLUGIN)],
    }
    directory.mkdir(exist_ok=True)
    (directory / "orthanc.json").write_text(json.dumps(configuration))
    with run_server_process([program, directory / "orthanc.json"], orthanc.http_address):
        yield orthanc
