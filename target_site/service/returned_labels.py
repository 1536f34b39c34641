"""Store a SEG or RTSTRUCT that comes back from the PACS as a pending correction. It may be another program's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from protocol.site.directory import Site
from shared.config.options import PredictionOptions
from shared.datasets.label_discovery import LabelFile, combine_label_files
from shared.datasets.reading import read_scan
from shared.errors import InputError
from shared.io.dicom.label_objects import is_label_object, parse_label_object
from shared.io.labels.source import LabelSource
from shared.io.validation import translate_read_errors
from shared.runtime.device import DeviceContext
from shared.runtime.events import emit_event
from target_site.corrections.label_files import AnnotationReader
from target_site.corrections.store import CorrectionStore, Prediction
from target_site.finetuning.site_scans import find_job_case
from target_site.jobs.files import get_data_directory
from target_site.jobs.instance_identity import InstanceIdentity, read_header
from target_site.jobs.store import Job, JobStore
from target_site.prediction.inference import InferencePipeline


@dataclass(frozen=True)
class ReturnedLabelImporter:
    """Matches a received series of label objects to the job of the series that they reference."""

    site: Site
    store: JobStore
    device: str

    def import_series(self, paths: Sequence[Path], identity: InstanceIdentity) -> bool:
        """Import the label objects at `paths`. Return False if their scan may still be on its way to a result.

        Raises:
            InputError: They reference no segmented series of their patient, or cannot be read on its grid.
        """
        if (source := _combine_objects(paths)) is None:
            return True
        jobs = [
            job
            for job in self.store.list_jobs(
                "patient_id = ? AND +patient_key = ?", identity.patient_id, identity.patient_key
            )
            if (scan_identity := job.parse_identity()) and scan_identity.series_uid == source.series_uid
        ]
        if any(job.state == "queued" for job in jobs) or (not jobs and self._is_receiving_scan(identity)):
            return False
        finished_jobs = [job for job in jobs if job.state == "done"]
        if len(finished_jobs) != 1:
            raise InputError(f"its series has {len(finished_jobs)} results of this patient at this site, expected 1.")
        self._add_pending_revision(finished_jobs[0], source)
        return True

    def _is_receiving_scan(self, identity: InstanceIdentity) -> bool:
        """Other label series do not count, since two of them would wait for each other."""
        rows = self.store.execute(
            "SELECT series_key, (SELECT min(file_name) FROM instances WHERE series_key = series.series_key)"
            " FROM series WHERE is_pending = 1 AND patient_id = ?",
            identity.patient_id,
        )
        return any(
            not is_label_object(read_header(get_data_directory(self.store, "spool", series_key) / file_name))
            for series_key, file_name in rows
            if file_name
        )

    def _add_pending_revision(self, job: Job, source: LabelSource) -> None:
        corrections = CorrectionStore(self.site.root)
        scan_digest = job.scan_digest or ""
        revisions = corrections.list_revisions(scan_digest)
        if (case := corrections.load_case(scan_digest) if revisions else find_job_case(self.store, job)) is None:
            raise InputError(f"the site no longer has the scan of job {job.id}. Send it again.")
        model = self.site.models.get_model(job.model_number)
        structures = model.read_metadata().plan.structures
        annotation, _ = AnnotationReader(structures).read_annotation(source, read_scan(case).geometry)
        if corrections.has_annotation(scan_digest, annotation, "pacs"):
            return
        pipeline = InferencePipeline(self.site, model, DeviceContext.detect(self.device), PredictionOptions().overlap)
        label_map, quality, *_ = pipeline.segment_case(case)
        corrections.add_revision(
            scan_digest,
            expected_revision=len(revisions),
            status="pending",
            reader="",
            origin="pacs",
            structures=structures,
            case=case,
            annotation=annotation,
            prediction=Prediction(label_map, model.number, quality),
        )
        emit_event("correction-pending", job=job.id)


def _combine_objects(paths: Sequence[Path]) -> LabelSource | None:
    """Return the objects as one source, or the latest if they repeat a structure. None for unreviewed results."""
    label_files = []
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns):
        with translate_read_errors("a label object"):
            source = parse_label_object(read_header(path), path, "label")
        if not source.is_model_output:
            label_files.append(LabelFile("label", source))
    label_files = [file for file in label_files if file.source.series_uid == label_files[-1].source.series_uid]
    if not label_files:
        return None
    try:
        return combine_label_files(label_files)
    except InputError:
        return label_files[-1].source
