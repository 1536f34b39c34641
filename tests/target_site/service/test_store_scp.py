"""The C-STORE SCP and SCU against dcmtk and pynetdicom."""

import errno
import socket
import struct
import subprocess
from contextlib import contextmanager

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from protocol.site.creation import create_site
from protocol.site.settings import DicomCaller
from protocol.transport.address import Address
from shared.config.options import ServiceOptions
from shared.errors import InputError, SiteError, TransportError
from target_site.service.destinations.base import DeliveryError
from target_site.service.dicom_endpoints import create_dicom_destinations, create_dicom_sources
from target_site.service.sources.store_scp import find_callers_at_address
from tests.dicom_files import build_classic_series
from tests.network import HospitalAuthority
from tests.pacs import MemorySink, find_dcmtk_program, run_dcmtk_client, run_storescp, save_datasets


@pytest.fixture
def site(tmp_path):
    return create_site(tmp_path / "site", "south", "target", (), None)


@pytest.fixture
def sink():
    return MemorySink()


@contextmanager
def run_scp(site, sink, settings="", listen_address="127.0.0.1:0"):
    site.settings_path.write_text(f"format = 1\n{settings}")
    (source,) = create_dicom_sources(site, ServiceOptions(dicom_listen=listen_address), sink)
    with source:
        yield source.address


def open_association(address, syntax=uid.ExplicitVRLittleEndian, **keywords):
    entity = AE("PACS")
    entity.add_requested_context(uid.CTImageStorage, syntax)
    entity.add_requested_context(Verification)
    return entity.associate(address.host, address.port, ae_title="SEGBRIDGE", **keywords)


def test_each_lossless_transfer_syntax_arrives_unchanged(site, sink, tmp_path):
    voxels = np.random.default_rng(0).integers(0, 4000, (96, 96, 1)).astype(np.int16)
    conversions = {
        uid.ImplicitVRLittleEndian: ("dcmconv", "+ti", "-xi"),
        uid.ExplicitVRBigEndian: ("dcmconv", "+tb", "-xb"),
        uid.DeflatedExplicitVRLittleEndian: ("dcmconv", "+td", "-xd"),
        uid.JPEGLosslessSV1: ("dcmcjpeg", "+e1", "-xs"),
        uid.JPEGLSLossless: ("dcmcjpls", "+el", "-xt"),
        uid.RLELossless: ("dcmcrle", "-q", "-xr"),
    }
    (original_path,) = save_datasets(tmp_path, build_classic_series(voxels))
    path = tmp_path / "converted.dcm"
    with run_scp(site, sink) as address:
        for syntax, (program, conversion_flag, proposal_flag) in conversions.items():
            subprocess.run([find_dcmtk_program(program), conversion_flag, original_path, path], check=True)
            result = run_dcmtk_client("storescu", address, "-R", proposal_flag, "--max-send-pdu", "4096", path)
            assert result.returncode == 0, result.stderr
            assert sink.instances[-1].file_meta.TransferSyntaxUID == syntax
            assert sink.instances[-1] == pydicom.dcmread(path)
            np.testing.assert_array_equal(sink.instances[-1].pixel_array, voxels[..., 0].T)


def test_only_listed_callers_are_accepted(site, sink, events):
    callers = '[[dicom.callers]]\nae_title = "PACS"\nhost = "localhost"\n'
    callers += '[[dicom.callers]]\nae_title = "ELSEWHERE"\nhost = "192.0.2.0/24"\n'
    with run_scp(site, sink, callers) as address:
        for ae_title in ("UNKNOWN", "ELSEWHERE"):
            assert "Calling AE Title Not Recognized" in run_dcmtk_client("echoscu", address, "-aet", ae_title).stderr
        result = run_dcmtk_client("echoscu", address, "-aet", "PACS", called_ae_title="OTHER")
        assert "Called AE Title Not Recognized" in result.stderr
        assert run_dcmtk_client("echoscu", address, "-aet", "PACS").returncode == 0
    with run_scp(site, sink, '[[dicom.callers]]\nae_title = "PACS"\nhost = "192.0.2.1"') as address:
        assert run_dcmtk_client("echoscu", address, "-aet", "PACS").returncode != 0
    assert len(events("association-rejected")) == 4


@pytest.mark.parametrize(("peer", "is_listed"), [("192.0.2.7", True), ("::ffff:192.0.2.7", True), ("192.0.3.7", False)])
def test_caller_network_matches_peer_address(peer, is_listed):
    assert bool(find_callers_at_address([DicomCaller(ae_title="PACS", host="192.0.2.0/24")], peer)) == is_listed


def test_listener_without_callers_binds_to_loopback(site, sink, events):
    with run_scp(site, sink, listen_address="0.0.0.0:0") as address:
        assert address.host == "127.0.0.1"
        assert run_dcmtk_client("echoscu", address).returncode == 0
        with pytest.raises(TransportError, match="Cannot listen"), run_scp(site, sink, listen_address=str(address)):
            pass
    assert len(events("dicom-loopback-only")) == 1


def test_failed_instances_get_their_status_and_the_association_continues(site, sink, events):
    dataset = build_classic_series(PatientID="PLANTED")[0]
    oversized = build_classic_series(np.zeros((800, 800, 1), np.int16))[0]
    with run_scp(site, sink, "[dicom]\nmax_instance_megabytes = 1") as address:
        association = open_association(address, max_pdu=64)  # The responses need several fragments.
        assert association.send_c_store(oversized).Status == 0xA701
        sink.error = OSError(errno.ENOSPC, "No space left on device", "PLANTED.dcm")
        assert association.send_c_store(dataset).Status == 0xA700
        sink.error = InputError("PLANTED")
        assert association.send_c_store(dataset).Status == 0xC000
        sink.error = None
        assert association.send_c_store(dataset).Status == 0
        association.release()
        association = open_association(address, uid.DeflatedExplicitVRLittleEndian)
        assert association.send_c_store(oversized).Status == 0xA701  # A few kilobytes, until it is inflated.
        association.release()
    assert sink.instances == [dataset]
    assert len(events("instance-rejected")) == 4
    assert "PLANTED" not in str(events("instance-rejected"))


def test_associations_beyond_the_limit_are_told_to_retry(site, sink):
    with run_scp(site, sink, "[dicom]\nmax_associations = 1") as address:
        association = open_association(address)
        assert "Local Limit Exceeded" in run_dcmtk_client("echoscu", address).stderr
        assert association.send_c_echo().Status == 0
    association.join(10)  # Stopping the source disconnects its peers.
    assert association.is_aborted


@pytest.mark.parametrize("data", [struct.pack(">BxL", 1, 2**31), struct.pack(">BxL4x", 1, 4), b"\x01"])
def test_malformed_or_stalled_connection_is_aborted(site, sink, data):
    with run_scp(site, sink, "[dicom]\ntimeout_seconds = 0.5") as address:
        with socket.create_connection((address.host, address.port), timeout=10) as connection:
            connection.sendall(data)
            assert connection.recv(1) == b"\x07"
        assert run_dcmtk_client("echoscu", address).returncode == 0


def test_tls_authenticates_both_peers_in_each_direction(site, sink, tmp_path):
    files = HospitalAuthority(tmp_path).issue_certificate("segbridge")
    (tmp_path / "other").mkdir()
    other_files = HospitalAuthority(tmp_path / "other").issue_certificate("other")
    settings = f'[dicom.tls]\ncertificate = "{files.certificate}"\nkey = "{files.key}"\nauthority = "{files.authority}"'
    (path,) = save_datasets(tmp_path, build_classic_series()[:1])
    trusted_flags = ["+tls", files.key, files.certificate, "-ic"]
    untrusted_flags = ["+tls", other_files.key, other_files.certificate, "-ic"]
    with run_scp(site, sink, settings) as address, socket.create_connection((address.host, address.port)):
        for flags in ([], ["+tla", "-ic"], untrusted_flags):
            assert run_dcmtk_client("storescu", address, *flags, path).returncode != 0
        assert run_dcmtk_client("storescu", address, *trusted_flags, path).returncode == 0
    assert len(sink.instances) == 1

    with run_storescp(tmp_path / "received", *untrusted_flags) as address:
        (destination,) = create_dicom_destinations(site, ServiceOptions(dicom_send=f"PACS@{address}"))
        with pytest.raises(DeliveryError, match="No association"):
            destination.deliver(path)
    with run_storescp(tmp_path / "received", *trusted_flags) as address:
        create_dicom_destinations(site, ServiceOptions(dicom_send=f"PACS@{address}"))[0].deliver(path)
    assert len(list((tmp_path / "received").iterdir())) == 1

    files.key.unlink()
    with pytest.raises(SiteError, match=r"dicom\.tls"):
        create_dicom_destinations(site, ServiceOptions(dicom_send=f"PACS@{address}"))


@pytest.mark.parametrize(("flag", "message"), [("--refuse", "AE title"), ("--abort-after", "aborted"), ("+xi", None)])
def test_delivery_succeeds_only_if_storescp_stores_the_file(site, tmp_path, flag, message):
    (path,) = save_datasets(tmp_path, build_classic_series()[:1])
    with run_storescp(tmp_path / "received", flag) as address:
        (destination,) = create_dicom_destinations(site, ServiceOptions(dicom_send=f"PACS@{address}"))
        if message:
            with pytest.raises(DeliveryError, match=message):
                destination.deliver(path)
        else:
            destination.deliver(path)
            (received_path,) = (tmp_path / "received").iterdir()
            assert pydicom.dcmread(received_path).PixelData == pydicom.dcmread(path).PixelData


def test_delivery_fails_on_a_failure_status(site, sink, tmp_path):
    (path,) = save_datasets(tmp_path, build_classic_series()[:1])
    sink.error = OSError()
    with run_scp(site, sink) as address, pytest.raises(DeliveryError, match="A700"):
        create_dicom_destinations(site, ServiceOptions(dicom_send=f"SEGBRIDGE@{address}"))[0].deliver(path)


@pytest.mark.parametrize(
    ("settings", "has_receiver", "expected_names"),
    [
        ("", False, ["dicomweb"]),
        ("", True, ["dicom"]),
        ("deliver = true", True, ["dicom", "dicomweb"]),
        ("deliver = false", False, []),
    ],
)
def test_dicom_send_replaces_stow_by_default(site, settings, has_receiver, expected_names):
    site.settings_path.write_text(f"[dicomweb]\n{settings}")
    address = Address.allocate_loopback()
    options = ServiceOptions(dicomweb=f"http://{address}", dicom_send=f"PACS@{address}" if has_receiver else None)
    assert [destination.name for destination in create_dicom_destinations(site, options)] == expected_names
