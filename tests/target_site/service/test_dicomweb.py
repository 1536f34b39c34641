"""DICOMweb polling and STOW-RS against Orthanc, and against a scripted server for the other responses."""

import json
import time
from contextlib import contextmanager
from datetime import date
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import pytest

from protocol.site.creation import create_site
from shared.config.options import ServiceOptions
from shared.errors import InputError, TransportError
from target_site.service import dicomweb_client
from target_site.service.destinations.base import DeliveryError
from target_site.service.dicom_endpoints import create_dicom_destinations, create_dicom_sources
from tests.dicom_files import build_classic_series
from tests.network import run_tcp_server
from tests.pacs import MemorySink, Orthanc, encode_dataset, run_orthanc, save_datasets


@pytest.fixture(scope="module")
def orthanc_server(tmp_path_factory):
    with run_orthanc(tmp_path_factory.mktemp("orthanc")) as orthanc:
        yield orthanc


@pytest.fixture
def orthanc(orthanc_server):
    for patient_id in orthanc_server.send_request("GET", "patients").json():
        orthanc_server.send_request("DELETE", f"patients/{patient_id}")
    return orthanc_server


@pytest.fixture
def site(tmp_path):
    site = create_site(tmp_path / "site", "south", "target", (), None)
    (site.root / "credentials").write_text(":".join(Orthanc.CREDENTIALS) + "\r\n")
    site.settings_path.write_text('[dicomweb]\ncredentials_file = "credentials"\n')
    return site


def create_source(site, url, sink, settings="", settle_seconds=0):
    site.settings_path.write_text(site.settings_path.read_text() + settings)
    (source,) = create_dicom_sources(site, ServiceOptions(dicomweb=url, settle_seconds=settle_seconds), sink)
    return source


@contextmanager
def run_http_server(get_response):
    """Yield the URL of a server that answers with `get_response(path, query)`: a status, and bytes or a JSON value."""

    class Handler(BaseHTTPRequestHandler):
        def send_scripted_response(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            url = urlsplit(self.path)
            status, body = get_response(url.path, parse_qs(url.query))
            self.send_response_only(status)
            self.send_header("Content-Type", "application/dicom" if isinstance(body, bytes) else "application/json")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_GET = do_POST = send_scripted_response  # noqa: N815

    with run_tcp_server(lambda connection: Handler(connection, ("127.0.0.1", 0), None)) as address:
        yield f"http://{address}"


def test_polling_pages_filters_and_retrieves_each_series_once(site, orthanc, monkeypatch):
    monkeypatch.setattr(dicomweb_client, "_PAGE_SIZE", 2)
    today = f"{date.today():%Y%m%d}"
    expected = [dataset for _ in range(3) for dataset in build_classic_series(StudyDate=today)[:3]]
    old_series = build_classic_series(StudyDate="19990101")[:1]
    excluded_series = build_classic_series(StudyDate=today, SeriesDescription="Lung MIP")[:1]
    orthanc.upload_datasets(expected + old_series + excluded_series)
    sink = MemorySink()
    source = create_source(site, orthanc.dicomweb_url, sink, "lookback_days = 2\n[series]\nexclude_description = 'mip'")
    source.poll_archive()
    source.poll_archive()
    create_source(site, orthanc.dicomweb_url, sink).poll_archive()  # As after a restart.
    assert sorted(map(encode_dataset, sink.instances)) == sorted(map(encode_dataset, expected))


def test_growing_series_is_retrieved_only_after_it_settles(site, orthanc):
    series = build_classic_series()
    sink = MemorySink()
    source = create_source(site, orthanc.dicomweb_url, sink, settle_seconds=0.3)
    for part in (series[:2], series[2:]):
        orthanc.upload_datasets(part)
        source.poll_archive()
        assert not sink.instances
        time.sleep(0.3)
    source.poll_archive()
    assert len(sink.instances) == len(series)


def test_stow_bypasses_proxies_on_loopback_and_reports_wrong_credentials(site, orthanc, tmp_path, monkeypatch):
    dataset = build_classic_series()[0]
    (path,) = save_datasets(tmp_path, [dataset])
    with run_http_server(lambda *_: (502, None)) as proxy_url:
        monkeypatch.setenv("http_proxy", proxy_url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("PACS_LOGIN", "reader:planted-wrong")
        site.settings_path.write_text(f'[dicomweb]\ncredentials_variable = "PACS_LOGIN"\nproxy = "{proxy_url}"')
        (destination,) = create_dicom_destinations(site, ServiceOptions(dicomweb=orthanc.dicomweb_url))
        with pytest.raises(DeliveryError, match="HTTP 401") as error_info:
            destination.deliver(path)
        assert "planted" not in str(error_info.value)
        monkeypatch.setenv("PACS_LOGIN", ":".join(Orthanc.CREDENTIALS))
        destination.deliver(path)
        destination.deliver(path)
    assert orthanc.download_datasets() == [dataset]


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (202, {"00081198": {"vr": "SQ", "Value": [{}]}}),
        (200, {"00081198": {"vr": "SQ", "Value": [{}]}}),
        (202, {}),
        (409, {}),
        (302, {}),
        (200, b"<html>Sign in</html>"),
    ],
)
def test_partial_stow_failure_is_a_failure(site, tmp_path, status, body):
    (path,) = save_datasets(tmp_path, build_classic_series()[:1])
    with run_http_server(lambda *_: (status, body)) as url, pytest.raises(DeliveryError):
        create_dicom_destinations(site, ServiceOptions(dicomweb=url))[0].deliver(path)


def test_interrupted_series_does_not_reach_the_sink_and_is_retried(site, events):
    series = build_classic_series()
    failing_uids = {series[3].SOPInstanceUID}

    def get_response(path, query):
        """Answer as an archive that gives no instance counts, and ignores `offset`."""
        name = path.rpartition("/")[2]
        if name in failing_uids:
            return 503, None
        if name in ("studies", "series", "instances"):
            keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
            return 200, [{f"{item[key].tag:08X}": {"Value": [item[key].value]} for key in keywords} for item in series]
        return 200, next(encode_dataset(dataset) for dataset in series if dataset.SOPInstanceUID == name)

    sink = MemorySink()
    with run_http_server(get_response) as url:
        source = create_source(site, url, sink)
        source.poll_archive()
        assert not sink.instances
        failing_uids.clear()
        source.poll_archive()
    assert sink.instances == series
    (failure,) = events("dicomweb-failed")
    assert "HTTP 503" in failure["reason"]
    assert series[0].StudyInstanceUID not in failure["reason"]


def test_idle_poll_queries_no_unchanged_study_and_a_large_archive_needs_a_lookback(site):
    study_count = 3
    paths = []

    def get_response(path, query):
        paths.append(path)
        if path != "/studies":
            return 200, [{"0020000E": {"Value": ["1"]}, "00201209": {"Value": [1]}, "00080060": {"Value": ["SEG"]}}]
        offset = int(query["offset"][0])
        indices = range(study_count)[offset : offset + 100]  # Fewer than the client's limit.
        return 200, [{"0020000D": {"Value": [f"1.{index}"]}, "00201208": {"Value": [1]}} for index in indices]

    with run_http_server(get_response) as url:
        source = create_source(site, url, MemorySink())
        source.poll_archive()
        assert set(paths) == {"/studies", *(f"/studies/1.{index}/series" for index in range(3))}
        paths.clear()
        source.poll_archive()
        assert set(paths) == {"/studies"}
        study_count = 10**6
        with pytest.raises(InputError, match="lookback_days"):
            source.poll_archive()
        assert len(paths) < 15


def test_oversized_instance_is_not_downloaded_whole(site):
    site.settings_path.write_text("[dicom]\nmax_instance_megabytes = 1")
    settings = site.read_settings()
    with run_http_server(lambda *_: (200, bytes(2_000_000))) as url, pytest.raises(InputError, match="exceeds"):
        dicomweb_client.DicomwebClient(url, settings.dicomweb, settings.dicom, site.root).retrieve_instance("1", "*")


def test_unreachable_archive_raises_a_transport_error(site):
    with run_http_server(None) as url:
        source = create_source(site, url, MemorySink())
    with pytest.raises(TransportError, match="unreachable"):
        source.poll_archive()


@pytest.mark.parametrize("url", ["http://user:planted@localhost/", "http://localhost/?token=planted", "localhost:8042"])
def test_invalid_url_is_rejected_without_quoting_a_secret(site, url):
    with pytest.raises(InputError, match="dicomweb must be a URL") as error_info:
        create_source(site, url, MemorySink())
    assert "planted" not in str(error_info.value)
