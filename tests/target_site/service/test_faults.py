"""A real service process under random kills, archive outages and a full disk: the benchmark's short form."""

import sys
from copy import deepcopy

import pytest

from benchmarks.service.result_checks import get_source_series_uid, iterate_result_errors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the full disk is simulated with prlimit")


def test_no_result_is_lost_duplicated_or_misattributed_under_faults(tmp_path):
    from benchmarks.service.faults import SHORT_PLAN, run_fault_test  # Imports `resource`, which Windows lacks.

    report = run_fault_test(tmp_path, SHORT_PLAN, seed=9)  # Its kill falls during reception.
    assert report.errors == [], "".join(report.log_lines)
    assert report.fault_counts.keys() >= {"killed", "archive down", "disk full"}

    # The check itself must detect each kind of wrong result.
    results = list({get_source_series_uid(result): result for result in report.segmentations}.values())
    duplicate = deepcopy(results[0])
    duplicate.SOPInstanceUID = "2.25.1"
    swapped = deepcopy(results[0])
    swapped.PixelData = results[1].PixelData
    for wrong_results, message in (
        (results[1:], "has 0 results"),
        ([*results, duplicate], "has 2 results"),
        ([swapped, *results[1:]], "differs from its mask"),
    ):
        (error,) = iterate_result_errors(report.all_series, wrong_results, report.expected_masks)
        assert message in error
