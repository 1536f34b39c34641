"""Network failures, and configuration changes while the server is running."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import grpc
import numpy as np
import pytest

from protocol.site import keys
from protocol.site.certificates import get_tls_identity
from protocol.site.directory import Site
from protocol.transport import client
from protocol.transport.address import Address
from protocol.transport.server import CHUNK_BYTES
from protocol.wire import releases_pb2, releases_pb2_grpc
from segbridge import BundleError, SiteError, Source, Target, TransportError
from tests.helpers import hash_directory
from tests.network import HospitalAuthority, relay_connection, run_tcp_server


@pytest.fixture
def address(sites):
    with sites.source.serve("127.0.0.1:0") as address:
        yield address


def list_download_offsets(source):
    return [entry.details["offset"] for entry in source.log().entries if entry.event == "download"]


@pytest.mark.parametrize("seed", range(3))
def test_download_completes_despite_repeated_disconnection(sites, address, seed):
    max_bytes = int(np.random.default_rng(seed).uniform(1.2, 3) * CHUNK_BYTES)
    with run_tcp_server(lambda connection: relay_connection(connection, address, max_bytes=max_bytes)) as relay_address:
        assert sites.target.fetch(relay_address).is_new
    offsets = list_download_offsets(sites.source)
    assert len(offsets) > 1
    assert offsets == sorted(set(offsets))


def test_stalled_download_times_out_and_resumes(sites, address, monkeypatch):
    monkeypatch.setattr(client, "DOWNLOAD_TIMEOUT_SECONDS", 1.0)
    stalling_relay = run_tcp_server(
        lambda connection: relay_connection(connection, address, max_bytes=2 * CHUNK_BYTES, stall=True)
    )
    with stalling_relay as relay_address, pytest.raises(TransportError, match="stopped sending"):
        sites.target.fetch(relay_address)
    assert sites.target.fetch(address).is_new
    assert list_download_offsets(sites.source)[-1] > 0


def test_unresponsive_server_times_out(sites, monkeypatch):
    monkeypatch.setattr(client, "CALL_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("protocol.transport.diagnosis._PROBE_TIMEOUT_SECONDS", 0.5)
    with (
        run_tcp_server(lambda connection: connection.makefile("rb").read()) as server_address,
        pytest.raises(TransportError, match="does not answer"),
    ):
        sites.target.fetch(server_address)


def test_non_tls_service_is_diagnosed(sites):
    with (
        run_tcp_server(lambda connection: connection.sendall(b"HTTP/1.1 400\r\n\r\n")) as server_address,
        pytest.raises(TransportError, match="does not speak TLS"),
    ):
        sites.target.fetch(server_address)


def test_tls_interception_is_diagnosed(sites, tmp_path):
    files = HospitalAuthority(tmp_path).issue_certificate("firewall")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files.certificate, files.key)
    with (
        run_tcp_server(
            lambda connection: context.wrap_socket(connection, server_side=True).close()
        ) as firewall_address,
        pytest.raises(TransportError, match=r"CN=Hospital CA.*intercepts TLS"),
    ):
        sites.target.fetch(firewall_address)


def test_configured_proxy_is_used_and_its_rejection_is_reported(sites, address):
    is_allowed = False
    tunnel_addresses = []

    def handle_proxy_connection(connection):
        request = connection.recv(4096)
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" if is_allowed else b"HTTP/1.0 403 Forbidden\r\n\r\n")
        if is_allowed:
            tunnel_addresses.append(request.split()[1].decode())
            relay_connection(connection, address)

    with run_tcp_server(handle_proxy_connection) as proxy_address:
        (sites.target_directory / "site.toml").write_text(f'proxy = "http://{proxy_address}"')
        with pytest.raises(TransportError, match=r"proxy in site\.toml.*403"):
            sites.target.fetch(address)
        is_allowed = True
        assert sites.target.fetch(address).is_new
    assert tunnel_addresses[0] == address


@contextmanager
def run_substitute_server(sites, servicer):
    """Serve `servicer` with the real source's certificate."""
    identity = get_tls_identity(Site.open(sites.source_directory))
    server = grpc.server(ThreadPoolExecutor(2))
    if servicer:
        releases_pb2_grpc.add_ReleasesServicer_to_server(servicer, server)
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(identity.key, identity.certificate)]))
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


class FixedSizeServicer(releases_pb2_grpc.ReleasesServicer):
    def __init__(self, size, chunk_count):
        self.size = size
        self.chunk_count = chunk_count

    def Newest(self, request, context):  # noqa: N802
        return releases_pb2.ReleaseDescriptor(sequence_number=1, size=self.size, sha256=bytes(32))

    def Download(self, request, context):  # noqa: N802
        return (releases_pb2.BundleChunk(data=bytes(1000)) for _ in range(self.chunk_count))


@pytest.mark.parametrize(
    ("servicer", "expected_message"),
    [
        (None, "another version of the protocol"),
        (FixedSizeServicer(2500, 1000), "more bytes than it offered"),
        (FixedSizeServicer(2500, 0), "fewer bytes than it offered"),
        (FixedSizeServicer(1 << 40, 0), "cannot be a bundle"),
        (FixedSizeServicer(2000, 2), "not a signed"),
    ],
)
def test_invalid_server_response_does_not_modify_the_site(sites, servicer, expected_message):
    initial_hashes = hash_directory(sites.target_directory)
    with (
        run_substitute_server(sites, servicer) as address,
        pytest.raises((TransportError, BundleError), match=expected_message),
    ):
        sites.target.fetch(address)
    assert hash_directory(sites.target_directory) == initial_hashes


def test_server_rejects_missing_deadline_invalid_offset_and_oversized_request(sites, address):
    with client.open_channel(Site.open(sites.target_directory), Address.parse(address), [sites.source.card]) as channel:
        download = channel.unary_stream("/segbridge.v1.Releases/Download")
        codes = []
        requests = [
            releases_pb2.DownloadRequest(sequence_number=1, offset=offset).SerializeToString()
            for offset in (0, 1 << 50)
        ]
        for request, timeout in ((requests[0], None), (requests[1], 10), (bytes(5000), 10)):
            with pytest.raises(grpc.RpcError) as error_info:
                next(download(request, timeout=timeout))
            codes.append(error_info.value.code().name)
    assert codes == ["INVALID_ARGUMENT", "OUT_OF_RANGE", "RESOURCE_EXHAUSTED"]


def test_patient_identifiers_are_not_transmitted_and_traffic_is_encrypted(sites, address):
    ciphertext = bytearray()
    plaintext = bytearray()
    with (
        run_tcp_server(
            lambda connection: relay_connection(connection, address, captured_bytes=ciphertext)
        ) as relay_address,
        client.open_channel(
            Site.open(sites.target_directory), Address.parse(relay_address), [sites.source.card]
        ) as channel,
    ):
        plaintext += client.get_latest_release(channel).SerializeToString()
        stub = releases_pb2_grpc.ReleasesStub(channel)
        plaintext += b"".join(
            chunk.data for chunk in stub.Download(releases_pb2.DownloadRequest(sequence_number=1), timeout=10)
        )
    assert b"planted" in (sites.source_directory / "releases/0001/patients.json").read_bytes().lower()
    assert b"manifest.json" in plaintext
    assert b"planted" not in plaintext.lower()
    assert len(ciphertext) > sites.bundle.stat().st_size
    assert b"manifest.json" not in ciphertext


def test_withdrawn_and_expired_releases_are_not_served(sites, address):
    sites.source.withdraw(sites.source.release(to="south", approved_by="officer").terms.sequence_number)
    assert sites.target.fetch(address).terms.sequence_number == 1
    record_path = sites.source_directory / "releases/0001/release.json"
    record_path.write_text(record_path.read_text().replace('"expires": "2', '"expires": "1'))
    assert [release.state for release in sites.source.releases()] == ["expired", "withdrawn"]
    with pytest.raises(TransportError, match="no current release"):
        sites.target.fetch(address)


def test_ca_renewal_preserves_fingerprint_and_needs_no_restart(sites, address):
    site = Site.open(sites.source_directory)
    fingerprint = sites.source.card.fingerprint

    def set_ca_expiry(days):
        start = datetime.now(UTC) - keys.CA_LIFETIME + timedelta(days=days)
        authority = keys.create_ca_certificate(
            site.read_private_key("authority"), start, site.card.load_ca_certificates()[0].subject
        )
        site.card_path.write_bytes(site.card.model_copy(update={"authority": authority.decode()}).to_bytes())
        sites.target.trust(site.card_path)

    set_ca_expiry(10)
    assert "The authority of 'north' is valid only until" in sites.target.certificate_warnings()[0]
    set_ca_expiry(-1)
    with pytest.raises(TransportError, match="source's certificate expired on"):
        sites.target.fetch(address)
    assert sites.source.renew().fingerprint == fingerprint
    sites.target.trust(sites.source.card_path)
    assert not sites.target.certificate_warnings()
    assert sites.target.fetch(address).is_new


def test_invalid_settings_do_not_stop_running_server(sites, address):
    (sites.source_directory / "site.toml").write_text("hosts = [")
    assert sites.target.fetch(address).is_new


class TestHospitalCertificates:
    @pytest.fixture
    def hospital_address(self, tmp_path):
        self.authority = HospitalAuthority(tmp_path)
        self.source = Source.init(tmp_path / "s", name="north", tls=self.authority.issue_certificate("north"))
        self.target = Target.init(tmp_path / "t", name="south", tls=self.authority.issue_certificate("south"))
        self.source.trust(self.target.card_path)
        self.target.trust(self.source.card_path)
        with self.source.serve("127.0.0.1:0") as address:
            yield address

    def get_fetch_error(self, address, target=None):
        with pytest.raises(TransportError) as error:
            (target or self.target).fetch(address)
        return str(error.value)

    def test_only_pinned_subject_of_hospital_ca_is_trusted(self, hospital_address, tmp_path):
        assert "no current release" in self.get_fetch_error(hospital_address)
        other_target = Target.init(
            tmp_path / "c", name="south", tls=self.authority.issue_certificate("another department")
        )
        other_target.trust(self.source.card_path)
        assert "does not trust this site" in self.get_fetch_error(hospital_address, other_target)

    def test_bundle_from_another_subject_of_hospital_ca_is_rejected(self, hospital_address, ct_data, tmp_path):
        other_source = Source.init(tmp_path / "o", name="north", tls=self.authority.issue_certificate("web server"))
        other_source.trust(self.target.card_path)
        other_source.train(ct_data, preset="plain", steps=1)
        other_source.release(to="south", approved_by="officer")
        with other_source.serve("127.0.0.1:0") as address, pytest.raises(BundleError, match="trust"):
            self.target.fetch(address)
        assert not self.target.models()

    @pytest.mark.parametrize(("site", "owner"), [("north", "The source's"), ("south", "This site's")])
    def test_expiry_and_clock_skew_are_diagnosed_and_replaced_files_are_reloaded(self, hospital_address, site, owner):
        self.authority.issue_certificate(site, days=(-10, -2))
        assert f"{owner} certificate expired on" in self.get_fetch_error(hospital_address)
        self.authority.issue_certificate(site, days=(2, 10))
        assert "A clock is wrong" in self.get_fetch_error(hospital_address)
        self.authority.issue_certificate(site, days=(-1, 10))
        assert "no current release" in self.get_fetch_error(hospital_address)
        assert len(self.source.certificate_warnings() + self.target.certificate_warnings()) == 1

    def test_renewed_chain_preserves_fingerprint_and_different_chain_is_rejected(self, hospital_address, tmp_path):
        original_card = self.source.card
        self.authority.renew_chain((-1, 300))
        renewed_card = self.source.renew(authority=self.authority.chain_path)
        assert renewed_card.fingerprint == original_card.fingerprint
        assert renewed_card != original_card
        with pytest.raises(SiteError, match="other keys"):
            self.source.renew(authority=HospitalAuthority(tmp_path).chain_path)

    def test_private_key_in_chain_file_is_excluded_from_card(self, tmp_path):
        files = HospitalAuthority(tmp_path).issue_certificate("north")
        files.authority.write_bytes(files.authority.read_bytes() + files.key.read_bytes())
        assert "PRIVATE" not in Source.init(tmp_path / "s", name="north", tls=files).card_path.read_text()
