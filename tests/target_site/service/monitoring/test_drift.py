"""Drift events, warnings and adaptation requests, across scanners and models."""

from http.client import HTTPConnection

import numpy as np

from target_site.report.writer import read_report
from target_site.service.monitoring.drift import DriftState, check_drift, list_drift_warnings
from tests.dicom_files import build_classic_series, save_series
from tests.target_site.service.running_service import ServiceHarness


def record_scores(site, scores, scanner="Acme One", model_number=1):
    """Return the indices of the scores at which an adaptation was requested."""
    return [
        index
        for index, score in enumerate(scores)
        if check_drift(site, job_id=index, scanner=scanner, model_number=model_number, quality_score=score)
    ]


def enable_adaptation(site):
    site.settings_path.write_text("format = 1\n[monitoring]\nadapt_on_drift = true\n")


def test_sustained_fall_is_reported_once_until_quality_recovers(site, events):
    assert record_scores(site, [90.0] * 50 + [60.0] * 12) == []
    expected_fields = {"reason": "quality-fall", "scanner": "Acme One", "job": 55, "model": 1}
    assert events("drift") == [expected_fields | {"quality": 60.0, "reference_quality": 90.0}]
    (warning,) = list_drift_warnings(site)
    assert "Acme One has fallen from 90.0 to 60.0" in warning.message
    record_scores(site, [90.0] * 8)
    assert len(events("drift-ended")) == 1
    assert list_drift_warnings(site) == []


def test_new_model_restarts_the_test_and_clears_the_warning(site, events):
    enable_adaptation(site)
    assert record_scores(site, [90.0] * 50 + [60.0] * 8) == [55]
    site.models.set_active_model(2)
    assert list_drift_warnings(site) == []
    assert record_scores(site, [70.0] * 30, model_number=2) == []
    assert list_drift_warnings(site) == []
    assert len(events("drift")) == 1


def test_new_scanner_is_reported_at_once_and_has_its_own_reference(site, events):
    enable_adaptation(site)
    record_scores(site, [90.0] * 25)
    assert record_scores(site, [60.0] * 12, scanner="Acme\n Two ") == [7]
    assert record_scores(site, [60.0, None], scanner=None) == []
    assert events("drift") == [{"reason": "new-scanner", "scanner": "Acme Two", "job": 0, "model": 1}]
    assert [(warning.scanner, warning.reason) for warning in list_drift_warnings(site)] == [("Acme Two", "new-scanner")]


def test_running_service_reports_new_scanner_and_counts_each_scan_once(tmp_path, events):
    service = ServiceHarness(tmp_path)
    save_series(service.inbox / "a", service.build_series(0, "A", Manufacturer="Acme"))
    noise = np.random.default_rng(0).integers(0, 200, (12, 12, 4), dtype=np.int16)
    with service.run(metrics_listen="127.0.0.1:0"):
        service.wait_for_jobs("done", 1)
        save_series(service.inbox / "b", build_classic_series(noise, np.diag([9, 9, 9, 1]), Manufacturer="Bolt"))
        service.wait_for_jobs("held", 1)
        service.append_settings('[series]\nmodalities = ["CT"]')  # The held scan is segmented again.
        service.wait_for_jobs("done", 2)
        connection = HTTPConnection(events("metrics-listening")[0]["address"])
        connection.request("GET", "/metrics")
        metrics = connection.getresponse().read().decode().splitlines()
    assert {"segbridge_healthy 1.0", 'segbridge_drift{reason="new-scanner",scanner="Bolt"} 1.0'} <= set(metrics)
    assert [(event["reason"], event["scanner"]) for event in events("drift")] == [("new-scanner", "Bolt")]
    (notice,) = read_report(service.outbox).notices
    assert "scanner Bolt is new" in notice
    state = DriftState.from_json((service.site_directory / "node/drift.json").read_bytes())
    assert state.scanners["Bolt"].scan_count == 1
