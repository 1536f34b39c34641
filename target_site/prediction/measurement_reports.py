"""The DICOM SR that `predict --measurements` writes beside each SEG or RTSTRUCT."""

from pathlib import Path

from shared.config.plan import Plan
from shared.errors import InputError
from shared.io.dicom.authorship import is_segbridge_output
from shared.io.validation import translate_read_errors
from shared.io.writers.dicom import DicomObjectWriter
from shared.io.writers.registry import get_writer
from target_site.prediction.output_formats import MEASUREMENT_REPORT_SUFFIX, encode_measurement_report
from target_site.prediction.output_registry import OutputRecord, OutputRegistry
from target_site.report.backup import move_to_backup


def check_measurements_format(output_format: str) -> None:
    """Raise InputError unless an SR can reference a result in `output_format`."""
    if not isinstance(get_writer(output_format), DicomObjectWriter):
        raise InputError(
            f"--measurements needs a DICOM result, and --format is {output_format!r}. "
            "Add --format dicom-seg or --format rtstruct."
        )


def remove_measurement_report(segmentation_path: Path) -> None:
    """Delete segbridge's SR of a segmentation file that is about to be replaced, if it has one."""
    report_path = segmentation_path.with_suffix(MEASUREMENT_REPORT_SUFFIX)
    if segmentation_path.suffix == ".dcm" and is_measurement_report(report_path):
        report_path.unlink()


def write_measurement_report(
    registry: OutputRegistry, segmentation_path: Path, job_id: int, record: OutputRecord, plan: Plan
) -> None:
    """Write the SR of a job's SEG or RTSTRUCT file unless it has one. Another file of that name moves to earlier/."""
    report_path = segmentation_path.with_suffix(MEASUREMENT_REPORT_SUFFIX)
    if (job := registry.find_job(report_path)) and job.id == job_id:
        return
    if report_path.exists():
        move_to_backup(report_path)
    contents = encode_measurement_report(segmentation_path.read_bytes(), plan, record.model_number, record.quality)
    registry.write_output(report_path, contents, job_id)


def is_measurement_report(path: Path) -> bool:
    """Return whether `path` is segbridge's SR. Its name does not suffice, since a case's name may end in .sr."""
    if not (path.name.endswith(MEASUREMENT_REPORT_SUFFIX) and path.is_file()):
        return False
    from shared.io.dicom.frames import open_dicom  # Slow to import.

    try:
        with translate_read_errors(path.name):
            header = open_dicom(path, with_pixels=False)
    except InputError:
        return False
    return is_segbridge_output(header) and header.get("Modality") == "SR"
