import hashlib
import json
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pytest

from shared.config.structure import Structure
from shared.datasets.discovery import find_images
from shared.datasets.reading import read_scan
from shared.errors import InputError
from shared.io.scan import LabelMap
from target_site.corrections.schema import Coverage
from target_site.corrections.store import Annotation
from target_site.jobs.store import JobStore
from target_site.review.guard import MAX_BODY_BYTES
from tests.dicom_files import build_classic_series, save_series
from tests.helpers import SEGBRIDGE_COMMAND, read_voxels, save_nifti
from tests.target_site.review.client import Client, decode_mask
from tests.target_site.review.conftest import HOSTILE_NAME, LABEL_VALUE, SCANS, generate_voxels
from tests.target_site.service.running_service import ServiceHarness

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture
def client(results):
    with results.start_server() as server:
        yield Client(server.url)


def read_on_display_axes(path):
    """Reorient with nibabel to (inferior, posterior, left)."""
    return np.flip(read_voxels(path).T)


def add_import(results, image_path, voxels, expected_revision=0, coverage=None):
    (case,) = find_images(image_path).cases
    results.corrections.add_revision(
        case.compute_digest(),
        expected_revision=expected_revision,
        status="pending",
        reader="",
        origin="pacs",
        structures=[Structure("left_atrium", LABEL_VALUE)],
        case=case,
        annotation=Annotation(LabelMap(voxels, read_scan(case).geometry), coverage or Coverage()),
    )


def test_request_without_the_token_or_with_another_host_or_origin_is_refused(client, results):
    case = client.open_case("oblique")
    port = int(client.host.rpartition(":")[2])
    for path in ("", "main.js", "api/cases", f"api/cases/{case['summary']['id']}/layers/scan/0/0"):
        assert client.send_request(path)[0] == 200
        for prefix in ("/", "/wrong/", client.prefix[:-2] + "/", client.prefix[:-1] + "x/"):
            assert client.send_request(prefix + path)[0] == 403
    for headers in (
        {"Host": f"example.invalid:{port}"},
        {"Host": "127.0.0.1"},
        {"Host": f"example.invalid:{port}", "Origin": f"http://example.invalid:{port}"},
        {"Origin": "http://example.invalid"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": "null"},
    ):
        assert client.send_request("api/cases", headers=headers)[0] == 403
        assert client.save_case(case, "accepted", headers)[0] == 403
    assert not results.list_revisions("oblique")
    localhost_headers = {"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}
    assert client.save_case(case, "accepted", localhost_headers)[0] == 200
    headers = client.send_request("")[1]
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert headers["Cache-Control"] == "no-store"


def test_path_or_job_outside_the_results_is_refused(client, results):
    listed_ids = {summary["id"] for summary in client.list_cases().values()}
    with JobStore(results.site_directory) as store:
        other_ids = {str(job.id) for job in store.list_jobs("origin = 'predict'")} - listed_ids
    assert len(other_ids) == len(SCANS)
    case_path = f"api/cases/{min(listed_ids)}"
    for path in (
        *(f"api/cases/{case_id}" for case_id in other_ids),
        *("../server.py", "%2e%2e/server.py", "..%2Fguard.py", "vendor", "vendor/../../routes.py", "docs"),
        *("api/cases/..%2F..%2Ftarget%2Fsite.toml", "api/cases/%00", f".{results.site_directory}/site.toml"),
        *(f"{case_path}/layers/scan/{suffix}" for suffix in ("0/-1", "0/99", "3/0", "-1/0", "0/0?channel=1")),
    ):
        assert client.send_request(path)[0] == 404, path


def test_oversized_or_invalid_body_is_refused_and_nothing_is_stored(client, results):
    case = client.open_case("oblique")
    path = f"api/cases/{case['summary']['id']}/revisions"
    # No body follows these headers, so a reply shows that the server did not wait for it.
    assert client.send_request(path, headers={"Content-Length": MAX_BODY_BYTES + 1}, method="POST")[0] == 413
    assert client.send_request(path, b"", {"Transfer-Encoding": "chunked"})[0] == 411
    assert client.send_request(path, b"{", {"Content-Type": "application/json"})[0] == 422
    for fields in ({"reader": " "}, {"reader": "a\nb"}, {"reader": "x" * 201}, {"runs": [0, 10**30, 1]}, {"other": 1}):
        assert client.save_case(case, "accepted", **fields)[0] == 422
    assert client.save_case(case, "pending")[0] == 422
    assert not results.corrections.list_scan_digests()


def test_only_one_of_concurrent_saves_is_stored(client, results):
    case = client.open_case("oblique")
    with ThreadPoolExecutor(4) as executor:
        replies = list(executor.map(lambda index: client.save_case(case, "edited", runs=[index, 1, 1]), range(4)))
    statuses = [status for status, _ in replies]
    assert sorted(statuses) == [200, 409, 409, 409]
    assert len(results.list_revisions("oblique")) == 1
    difference = decode_mask(client.open_case("oblique")) != decode_mask(case)
    assert np.flatnonzero(difference).tolist() == [statuses.index(200)]


def test_layers_match_the_files_of_predict_and_are_purged(client, results):
    case = client.open_case("flipped")
    scan = read_on_display_axes(results.root / "images/flipped.nii.gz")
    np.testing.assert_array_equal(client.read_layer(case, "scan"), scan)
    for layer, directory_name in (("prediction", "out"), ("baseline", "unadapted")):
        expected = read_on_display_axes(results.root / directory_name / "flipped.nii.gz") == LABEL_VALUE
        np.testing.assert_array_equal(client.read_layer(case, layer), expected)
        assert client.get_json(f"api/cases/{case['summary']['id']}/layers/{layer}") == [0, expected.sum()]
    mask = decode_mask(case)
    assert (mask != client.read_layer(case, "baseline")).any()
    uncertainty = client.read_layer(case, "uncertainty")
    is_boundary = mask != np.roll(mask, 1, axis=2)
    assert uncertainty[is_boundary].mean() > 1.5 * uncertainty[~is_boundary].mean()

    cache_paths = list(results.site_directory.glob("cache/*"))
    modification_times = [path.stat().st_mtime_ns for path in cache_paths]
    with results.start_server() as server:
        np.testing.assert_array_equal(Client(server.url).read_layer(case, "uncertainty"), uncertainty)
    assert [path.stat().st_mtime_ns for path in cache_paths] == modification_times
    assert len(cache_paths) == 2
    results.target.purge(older_than_days=0)
    assert not any(path.exists() for path in cache_paths)
    assert client.send_request(f"api/cases/{case['summary']['id']}/layers/scan/0/0")[0] == 404
    assert client.save_case(case, "accepted")[0] == 404


def test_replaced_scan_is_never_shown_under_its_old_result(results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan_path = save_nifti(Path("scans/new.nii.gz"), generate_voxels((12, 12, 4), 5))
    results.target.predict(scan_path, results.output_directory)
    moved_path = Path(shutil.copy(scan_path, tmp_path))
    monkeypatch.chdir(results.root)
    (tmp_path / scan_path).touch()
    with results.start_server() as server:
        case_path = f"api/cases/{Client(server.url).open_case('new')['summary']['id']}"
    save_nifti(tmp_path / scan_path, generate_voxels((12, 12, 4), 6))
    with results.start_server() as server:
        client = Client(server.url)
        status, _, body = client.send_request(case_path)
        assert (status, b"moved, replaced or deleted" in body) == (422, True)
        results.target.predict(moved_path, results.output_directory)
        assert client.save_case(client.open_case("new"), "accepted")[0] == 200
    moved_path.unlink()
    with results.start_server() as server:
        assert Client(server.url).open_case("new")["summary"]["status"] == "accepted"


def test_new_model_keeps_a_correction_and_reopens_a_rejected_case(client, results):
    stale_case = client.open_case(HOSTILE_NAME)
    client.save_case(client.open_case("oblique"), "accepted", runs=[0, 2, 1])
    client.save_case(client.open_case("flipped"), "rejected")
    corrected_mask = decode_mask(client.open_case("oblique"))
    results.target.predict(results.root / "images", results.output_directory, model=1)
    assert client.save_case(stale_case, "accepted")[0] == 404
    case = client.open_case("oblique")
    np.testing.assert_array_equal(decode_mask(case), corrected_mask)
    assert (case["summary"]["status"], case["summary"]["model_number"]) == ("accepted", 1)
    assert case["summary"]["status_description"].endswith("for model 3")
    assert client.save_case(case, "accepted", result_key=stale_case["result_key"])[0] == 409

    case = client.open_case("flipped")
    assert case["summary"]["status"] == "unreviewed"
    assert client.save_case(case, "accepted")[0] == 200
    revision = results.list_revisions("flipped")[-1]
    assert (revision.prediction.model_number, revision.is_modified) == (1, False)
    np.testing.assert_array_equal(results.corrections.load_mask(revision), results.read_prediction("flipped"))


def test_imports_are_listed_first_and_count_only_once_accepted(client, results, tmp_path):
    voxels = np.zeros(SCANS["oblique"][0], np.uint16)
    voxels[:3, :2, 1] = LABEL_VALUE
    other_path = save_nifti(tmp_path / "other.nii.gz", generate_voxels(voxels.shape, 7))
    add_import(results, other_path, voxels, coverage=Coverage(slice_indices=(1,)))
    add_import(results, results.root / "images/oblique.nii.gz", voxels)
    cases = client.list_cases()
    assert set(list(cases)[:2]) == {"other", "oblique"}
    assert "covers all structures on 1 slice(s)" in cases["other"]["status_description"]

    case = client.open_case("oblique")
    assert (case["summary"]["status"], decode_mask(case).sum()) == ("pending", 6)
    assert client.save_case(case, "rejected")[1]["summary"]["status"] == "unreviewed"
    assert decode_mask(client.open_case("oblique")).sum() == np.count_nonzero(results.read_prediction("oblique"))
    assert not results.corrections.list_accepted_revisions()

    assert client.save_case(client.open_case("other"), "edited", runs=[0, 1, 0])[0] == 200
    with results.start_server() as server:
        client = Client(server.url)
        assert client.save_case(client.open_case("other"), "accepted")[0] == 200
    (revision,) = results.corrections.list_accepted_revisions()
    assert (revision.case_name, revision.reader, revision.coverage.slice_indices) == ("other", "Reader 1", (1,))
    np.testing.assert_array_equal(results.corrections.load_mask(revision), voxels)


def test_list_is_worst_first_and_words_a_score_and_an_estimate_differently(client, results):
    records = {
        "oblique": {"score": 99, "reasons": ["left_atrium is unstable"]},
        "flipped": {"score": 99, "reasons": [], "expected_dice": {"value": 61.2, "lower": 50, "upper": 70.4}},
        "raster": {"score": 70, "reasons": [], "expected_dice": None},
        HOSTILE_NAME: {"score": 80, "reasons": [], "expected_dice": None},
    }
    for name, fields in records.items():
        results.update_quality(name, **fields)
    cases = client.list_cases()
    assert list(cases) == list(records)
    assert cases["oblique"]["reasons"] == ["the left atrium contour changes when the image is slightly altered"]
    assert cases["flipped"]["quality"] == "Estimated Dice 61 (50–70)"
    assert cases["raster"]["quality"] == "Quality score 70"
    assert "not an accuracy" in client.open_case("raster")["quality_note"]


@pytest.mark.parametrize("output_format", ["dicom-seg", "rtstruct"])
def test_dicom_result_opens_with_each_structure_and_its_patient(target, ct_data, tmp_path, output_format):
    scan = nibabel.load(min(ct_data.glob("imagesTr/*")))
    save_series(tmp_path / "a", build_classic_series(np.int16(scan.dataobj), scan.affine, PatientID="P-17"))
    expected = read_on_display_axes(target.predict(tmp_path / "a", tmp_path / "nifti").files["a"])
    target.predict(tmp_path / "a", tmp_path / "out", format=output_format, measurements=True)
    with target.review(tmp_path / "out") as server:
        client = Client(server.url)
        assert (list(client.list_cases()), client.get_json("api/problems")) == (["a"], [])
        case = client.open_case("a")
        assert client.save_case(case, "accepted")[0] == 200
    assert case["summary"]["patient"] == "Patient P-17"
    assert case["channels"][0]["windows"]["Lung"] == [-600, 1500]
    assert len(np.unique(expected)) > 2
    label_values = np.array(target.models()[0].read_metadata().plan.label_values)
    np.testing.assert_array_equal(label_values[decode_mask(case)], expected)


def test_service_results_open_with_and_without_the_outbox(tmp_path):
    service = ServiceHarness(tmp_path)
    save_series(service.inbox / "a", service.build_series(0, "P-1"))
    (service.inbox / "damaged.nii.gz").write_bytes(b"not a scan")
    with service.run():
        service.wait_for_results("a")
        service.wait_for_jobs("failed", 1)
    for revision_number, output_directory in enumerate((service.outbox, None)):
        with service.target.review(output_directory) as server:
            client = Client(server.url)
            case = client.open_case("a")
            np.testing.assert_array_equal(decode_mask(case), read_on_display_axes(service.outbox / "a.nii.gz"))
            assert client.save_case(case, "accepted")[1]["revision"] == revision_number + 1
            assert ["damaged" in problem for problem in client.get_json("api/problems")] == [True]


def test_invalid_directory_or_address_is_rejected(results, client):
    with pytest.raises(InputError, match=r"has no report\.html"):
        results.target.review(results.root / "images")
    for address, message in (("0.0.0.0:0", "loopback"), ("example.invalid:1", "loopback"), (client.host, "in use")):
        with pytest.raises(InputError, match=message):
            results.target.review(results.output_directory, listen=address)


def test_command_prints_the_address_and_opens_a_case_without_torch(results):
    command = [*SEGBRIDGE_COMMAND, "target", "review", results.site_directory, results.output_directory, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            assert Client(url).open_case("oblique")["shape"] == [5, 15, 18]
            if (maps_path := Path(f"/proc/{process.pid}/maps")).exists():
                assert "libtorch" not in maps_path.read_text()
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_vendored_niivue_has_the_digest_in_the_makefile():
    expected = re.search(r"^NIIVUE_SHA256 := (\w+)$", (REPOSITORY_ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    contents = (REPOSITORY_ROOT / "target_site/review/static/vendor/niivue.umd.js").read_bytes()
    assert hashlib.sha256(contents).hexdigest() == expected
