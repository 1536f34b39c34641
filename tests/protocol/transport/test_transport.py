import socket

import grpc
import pytest

from protocol.site.directory import Site
from protocol.transport.address import Address
from protocol.transport.client import get_latest_release, open_channel
from protocol.transport.server import CHUNK_BYTES, CertificateReloader
from protocol.wire import releases_pb2, releases_pb2_grpc
from segbridge import BundleError, Source, Target, TransportError
from tests.helpers import hash_directory


@pytest.fixture
def address(sites):
    with sites.source.serve("127.0.0.1:0") as address:
        yield address


@pytest.fixture
def untrusted_target(sites, tmp_path):
    site = Target.init(tmp_path / "untrusted", name="east")
    site.trust(sites.source.card_path)
    return site


def open_source_channel(site_directory, sites, address):
    return open_channel(Site.open(site_directory), Address.parse(address), [sites.source.card])


def test_served_bundle_equals_released_file(sites, address, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    assert sites.target.fetch(address).is_new
    assert not sites.target.fetch(sites.bundle).is_new
    assert not list(sites.target_directory.glob(".download-*"))


def test_new_release_is_served_without_restart(sites, address):
    sites.target.fetch(address)
    sites.source.release(to="south", approved_by="officer")
    assert sites.target.fetch(address).terms.sequence_number == 2


def test_interrupted_download_resumes(sites, address):
    def raise_interrupt(stage, completed, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sites.target.fetch(address, progress=raise_interrupt)
    progress_offsets = []
    assert sites.target.fetch(
        address, progress=lambda stage, completed, total: progress_offsets.append(completed)
    ).is_new
    assert progress_offsets[0] > CHUNK_BYTES


def test_download_requires_trust_and_release_addressed_to_caller(sites, address, untrusted_target, tmp_path):
    with pytest.raises(TransportError, match="does not trust this site"):
        untrusted_target.fetch(address)
    sites.source.trust(untrusted_target.card_path)
    with pytest.raises(TransportError, match="no current release"):
        untrusted_target.fetch(address)
    with (
        pytest.raises(TransportError, match="no current release"),
        open_source_channel(tmp_path / "untrusted", sites, address) as channel,
    ):
        next(
            releases_pb2_grpc.ReleasesStub(channel).Download(
                releases_pb2.DownloadRequest(sequence_number=1), timeout=10
            )
        )


def test_revocation_applies_to_open_connection(sites, address):
    with open_source_channel(sites.target_directory, sites, address) as channel:
        assert get_latest_release(channel).sequence_number == 1
        sites.source.revoke("south")
        with pytest.raises(grpc.RpcError) as error_info:
            get_latest_release(channel)
    assert error_info.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_server_rejects_plaintext_and_tls_without_client_certificate(sites, address):
    anonymous_credentials = grpc.ssl_channel_credentials(sites.source.card.authority.encode())
    for channel in (grpc.insecure_channel(address), grpc.secure_channel(address, anonymous_credentials)):
        with channel, pytest.raises(grpc.RpcError) as error_info:
            get_latest_release(channel)
        assert error_info.value.code() == grpc.StatusCode.UNAVAILABLE


def test_target_rejects_unpinned_server(sites, tmp_path):
    same_name_source = Source.init(tmp_path / "same-name", name="north")
    same_name_source.trust(sites.target.card_path)
    with (
        same_name_source.serve("127.0.0.1:0") as address,
        pytest.raises(TransportError, match="this site does not trust"),
    ):
        sites.target.fetch(address)


def test_host_name_must_be_listed_in_source_settings(sites):
    with sites.source.serve("127.0.0.2:0") as address:
        with pytest.raises(TransportError, match=r"not 127\.0\.0\.2"):
            sites.target.fetch(address)
        (sites.source_directory / "site.toml").write_text('hosts = ["127.0.0.2"]')
        assert sites.target.fetch(address).is_new


def test_closed_port_is_diagnosed(sites):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(TransportError, match="Nothing is listening"):
            sites.target.fetch(f"127.0.0.1:{bound_socket.getsockname()[1]}")


def test_second_server_cannot_bind_same_port(sites, address):
    sites.source.check_health(address)
    with pytest.raises(TransportError, match="Cannot listen"), sites.source.serve(address):
        pass


def test_server_exception_text_is_not_sent_to_peer(sites, address):
    (sites.source_directory / "releases/0001/release.bundle").unlink()
    with (
        open_source_channel(sites.target_directory, sites, address) as channel,
        pytest.raises(grpc.RpcError) as error_info,
    ):
        get_latest_release(channel)
    assert error_info.value.details() == "internal error"


def test_corrupted_download_does_not_modify_the_site(sites, address):
    bundle_path = sites.source_directory / "releases/0001/release.bundle"
    data = bytearray(bundle_path.read_bytes())
    data[len(data) // 2] ^= 1
    bundle_path.write_bytes(data)
    initial_hashes = hash_directory(sites.target_directory)
    with pytest.raises(BundleError, match="not what was signed"):
        sites.target.fetch(address)
    assert hash_directory(sites.target_directory) == initial_hashes


def test_certificates_are_reloaded_only_when_changed(tmp_path):
    source = Source.init(tmp_path / "a", name="a")
    target = Target.init(tmp_path / "b", name="b")
    reloader = CertificateReloader(Site.open(tmp_path / "a"))
    assert reloader.reload_if_changed() is None
    source.trust(target.card_path)
    assert reloader.reload_if_changed() is not None
    assert reloader.reload_if_changed() is None
