"""The `segbridge target` commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from segbridge.api.target import Target
from segbridge.cli import cards, corrections, render, render_release, render_status
from segbridge.cli.option_flags import add_option_flags
from segbridge.cli.parameters import Images, JsonFlag, PredictionDirectory, SiteDirectory
from segbridge.cli.review import review_results
from segbridge.cli.service import install_signal_handlers
from segbridge.cli.startup import import_without_collection
from segbridge.cli.terminal import (
    create_progress_display,
    exit_on_errors,
    print_message,
    print_result,
    print_to_stderr,
    print_warnings,
)
from shared.config.options import AdaptationOptions, PredictionOptions, ServiceOptions

app = Typer(help="The target site, which has unlabeled scans: fetch, adapt and predict.", no_args_is_help=True)


@app.command("init")
def create_site(
    site_directory: SiteDirectory,
    site_name: cards.SiteName,
    export_path: cards.CardExportPath = None,
    certificate_path: cards.CertificatePath = None,
    key_path: cards.KeyPath = None,
    authority_path: cards.AuthorityPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Create a target site, its keys and its public card."""
    tls = cards.parse_tls_options(certificate_path, key_path, authority_path)
    target = Target.init(site_directory, name=site_name, tls=tls)
    cards.print_card(target, export_path, as_json)


@app.command("fetch")
def fetch_model(
    site_directory: SiteDirectory,
    location: Annotated[str, Argument(metavar="FROM", help="The source server's HOST:PORT, or a bundle file.")],
    allow_older: Annotated[
        bool, Option("--allow-older", help="Accept a release that is older than the installed one.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Verify a bundle and install its model."""
    target = Target(site_directory)
    print_warnings(target.certificate_warnings())
    with create_progress_display() as progress:
        result = target.fetch(location, allow_older=allow_older, progress=progress)
    print_result(result, render_release.render_fetch, as_json)


@app.command("adapt")
@add_option_flags(AdaptationOptions)
def adapt_model(site_directory: SiteDirectory, images: Images, as_json: JsonFlag = False, **keywords: Any) -> None:
    """Adapt the fetched model to unlabeled scans. Repeat the command to resume it."""
    with create_progress_display() as progress:
        model = Target(site_directory).adapt(images, progress=progress, **keywords)
    print_result(model, render.render_adapted_model, as_json)
    if not model.provenance.is_plausible:
        print_to_stderr(
            "WARNING: no candidate gives plausible segmentations, so the model was left unadapted. Do not rely on it. "
            "Check that these scans show the anatomy that it was trained on."
        )


@app.command("predict")
@add_option_flags(PredictionOptions)
def predict_images(
    site_directory: SiteDirectory,
    images: Images,
    output_directory: PredictionDirectory,
    as_json: JsonFlag = False,
    **keywords: Any,
) -> None:
    """Segment scans. Each segmentation is on its scan's native voxel grid."""
    target = Target(site_directory)
    import_without_collection("target_site.prediction.pipeline")
    with create_progress_display() as progress:
        result = target.predict(images, output_directory, progress=progress, **keywords)
    print_result(result, render.render_predictions, as_json)
    exit_on_errors(result.problems)


app.command("review")(review_results)
app.command("suggest")(corrections.suggest_cases)
app.command("finetune")(corrections.finetune_model)
app.add_typer(corrections.app, name="corrections")


@app.command("serve")
@add_option_flags(ServiceOptions)
def run_service(
    site_directory: SiteDirectory,
    source_address: Annotated[
        str | None, Option("--from", metavar="HOST:PORT", help="The source server to poll for releases.")
    ] = None,
    inbox: Annotated[Path | None, Option(help="The directory to watch for scans. It is never modified.")] = None,
    outbox: Annotated[Path | None, Option(help="The directory for the segmentations and report.")] = None,
    as_json: Annotated[bool, Option("--json", help="No effect: events are always JSON lines.")] = False,
    **keywords: Any,
) -> None:
    """Fetch and adapt each release, and segment each incoming scan, until stopped."""
    target = Target(site_directory)
    target.serve(source_address, inbox=inbox, outbox=outbox, stop=install_signal_handlers(), **keywords)


@app.command("report")
def refresh_report(
    site_directory: SiteDirectory,
    output_directory: Annotated[Path, Argument(metavar="OUT", help="The directory that holds the results.")],
    as_json: JsonFlag = False,
) -> None:
    """Rewrite report.html and cases.csv with readers' current decisions and corrections."""
    report_path = Target(site_directory).refresh_report(output_directory)
    print_message({"report": str(report_path)}, f"Report: {report_path}", as_json)


@app.command("purge")
def purge_site(
    site_directory: SiteDirectory,
    patient_id: Annotated[str | None, Option(metavar="ID", help="Select the scans with this DICOM PatientID.")] = None,
    older_than_days: Annotated[
        float | None, Option("--older-than", metavar="DAYS", help="Select the scans that arrived before then.")
    ] = None,
    include_corrections: Annotated[
        bool, Option("--include-corrections", help="With --older-than, also delete accepted and edited corrections.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete segbridge's copies, records and results of a patient, or of old scans."""
    result = Target(site_directory).purge(
        patient_id=patient_id, older_than_days=older_than_days, include_corrections=include_corrections
    )
    lines = [
        f"Deleted {result.job_count} job(s), {result.series_count} received series, "
        f"{result.correction_count} corrected scan(s) "
        f"and {len(result.deleted_files)} output file(s).",
        *(f"Kept {path}, which was edited and may show the patient." for path in result.kept_files),
    ]
    if result.kept_correction_count:
        lines.append(
            f"Kept {result.kept_correction_count} scan(s) with accepted or edited corrections. "
            "--include-corrections deletes them."
        )
    if patient_id and result.unidentified_job_count:
        lines.append(f"{result.unidentified_job_count} result(s) have no patient ID. Only --older-than selects them.")
    print_message(result, "\n".join(lines), as_json)


@app.command("health")
def check_health(site_directory: SiteDirectory, as_json: JsonFlag = False) -> None:
    """Exit with status 0 if `serve` is running on this site, and its queues advance."""
    Target(site_directory).check_health()
    print_message({"serving": True}, "Serving.", as_json)


@app.command("status")
def show_status(site_directory: SiteDirectory, as_json: JsonFlag = False) -> None:
    """Show the service's queue, failures, deliveries, latency, quality and drift."""
    print_result(Target(site_directory).get_status(), render_status.render_status, as_json)
