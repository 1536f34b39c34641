"""The `segbridge doctor` command."""

from __future__ import annotations

from typing import TYPE_CHECKING

from segbridge.api import tools
from segbridge.cli.parameters import Device, JsonFlag
from segbridge.cli.terminal import Renderables, build_table, exit_on_errors, print_result

if TYPE_CHECKING:
    from segbridge.inspection.diagnostics import DoctorReport


def run_doctor(device: Device = "auto", as_json: JsonFlag = False) -> None:
    """Show versions, device and precision, and test training and prediction against float32 on the CPU."""
    report = tools.doctor(device=device)
    print_result(report, _render_report, as_json)
    if not report.passed:
        exceptions = dict.fromkeys(check.exception for check in report.checks if check.exception)
        remedy = "Reinstall torch." if report.device == "cpu" else "Use --device cpu, or update the driver and torch."
        exit_on_errors([*exceptions, f"The self-test failed on {report.device} in {report.precision}. {remedy}"])


def _render_report(report: DoctorReport) -> Renderables:
    version_rows = [(name, version or "none") for name, version in report.versions.items()]
    yield build_table(["component", "version"], version_rows)
    yield f"Device: {report.device} ({report.device_name})"
    yield f"Precision: {report.precision}"
    yield f"Threads: {report.threads}"
    check_rows = []
    for check in report.checks:
        relative_error = "-" if check.relative_error is None else f"{check.relative_error:.1e}"
        outcome = "passed" if check.passed else "FAILED"
        check_rows.append((check.network, check.quantity, relative_error, check.tolerance, outcome))
    yield build_table(["network", "quantity", "relative error", "tolerance", "result"], check_rows)
    if report.passed:
        yield "The self-test passed."
