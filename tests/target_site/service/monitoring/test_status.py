"""`target status` and the Prometheus endpoint, on a job store with known contents."""

import json
import subprocess
import sys
import time
from datetime import UTC, datetime
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from segbridge import InputError, Target
from segbridge.cli.app import app
from target_site.jobs.store import JobStore
from target_site.service.monitoring.metrics import start_metrics_server
from target_site.service.monitoring.status import MAX_SCANNER_COUNT

DAY_SECONDS = 86400
SCANNER = 'Acme "One"'


def format_month(timestamp):
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m}"


@pytest.fixture
def now(site):
    """The time relative to which the site's jobs were stored."""
    now = time.time()
    columns = {"manufacturer": "Acme", "scanner_model": '"One"', "patient_id": "PATIENT-1"}
    with JobStore(site.root) as store, store.open_transaction():
        for age_days, latency_seconds, score in ((0, 1, 90), (0, 2, 80), (40, 3, 70), (400, 10, 60)):
            finished_at = now - age_days * DAY_SECONDS
            times = {"created_at": finished_at - latency_seconds, "finished_at": finished_at}
            store.add_job("network", "done", quality_score=score, **times, **columns)
        store.add_job("predict", "done", quality_score=0, **columns)
        store.add_job("network", "queued", created_at=now - 500, **columns)
        store.add_job("network", "held", reason="too few slices", **columns)
        store.add_job("inbox", "failed", reason="PATIENT-1.nii is truncated\x1b[2J")
        for job_id, delivered_at, error in ((1, now, None), (2, None, "connection refused")):
            store.execute(
                "INSERT INTO deliveries (job_id, destination, file_name, created_at, delivered_at, error) "
                "VALUES (?, 'archive', 'PATIENT-1.dcm', ?, ?, ?)",
                *(job_id, now - 200, delivered_at, error),
            )
    return now


def scrape_metrics(site):
    with start_metrics_server(site, "127.0.0.1:0") as address:
        connection = HTTPConnection(address.host, address.port)
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
        with pytest.raises(InputError, match=f"Cannot serve metrics on {address}"):
            start_metrics_server(site, str(address)).__enter__()
    return text


def test_status_json_summarizes_jobs_without_importing_torch(site, now):
    script = "import sys; sys.modules['torch'] = None; from segbridge.cli.app import main; main()"
    command = [sys.executable, "-P", "-c", script, "target", "status", site.root, "--json"]
    status = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert [status[f"{state}_count"] for state in ("queued", "done", "held", "failed")] == [1, 4, 1, 1]
    assert status["oldest_queued_seconds"] == pytest.approx(530, abs=30)
    assert status["held_jobs"][0]["reason"] == "too few slices"
    assert (status["latency"]["median_seconds"], status["latency"]["max_seconds"]) == (2.5, 10)
    assert [list(row.values()) for row in status["quality"]] == [
        [SCANNER, format_month(now - 40 * DAY_SECONDS), 1, 70, 70],
        [SCANNER, format_month(now), 2, 85, 80],
    ]
    (queue,) = status["deliveries"]
    assert (queue["delivered_count"], queue["pending_count"], queue["last_error"]) == (1, 1, "connection refused")
    assert not status["is_serving"]


def test_status_text_escapes_control_characters(site, now):
    output = CliRunner().invoke(app, ["target", "status", str(site.root)]).stdout
    assert "4 done, 1 held, 1 failed" in output
    assert r"truncated\x1b[2J" in output


def test_status_of_site_that_never_served_is_empty(site):
    status = Target(site.root).get_status()
    assert status.is_idle
    assert (status.done_count, status.latency, status.quality) == (0, None, ())


def test_metrics_match_status_and_identify_no_patient(site, now):
    text = scrape_metrics(site)
    samples = {
        (sample.name, frozenset(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["segbridge_jobs", frozenset({"done"})] == 4
    assert samples["segbridge_deliveries", frozenset({"archive", "pending"})] == 1
    assert samples["segbridge_job_latency_seconds", frozenset({"median"})] == 2.5
    assert samples["segbridge_mean_quality_score", frozenset({SCANNER, format_month(now)})] == 85
    assert "PATIENT" not in text
    assert str(site.root) not in text


def test_rare_scanners_are_merged_to_bound_label_cardinality(site):
    with JobStore(site.root) as store, store.open_transaction():
        for index in [*range(100), 99]:
            store.add_job("network", "done", quality_score=index, scanner_model=f"model {index}")
    scan_counts = {row.scanner: row.scan_count for row in Target(site.root).get_status().quality}
    assert len(scan_counts) == MAX_SCANNER_COUNT + 1
    assert (scan_counts["model 99"], scan_counts["other"], sum(scan_counts.values())) == (2, 80, 101)
