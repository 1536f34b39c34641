"""A SEG or RTSTRUCT that comes back from the PACS is pending until a reader accepts it."""

import copy
import time

import numpy as np
import pytest
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

from protocol.site.directory import Site
from shared.config.options import ServiceOptions
from target_site.corrections.store import CorrectionStore
from target_site.jobs.store import JobStore
from target_site.service.model_updates import adapt_pending_release, request_adaptation
from tests.helpers import wait_until
from tests.label_files import create_rectangle, create_rtstruct, create_seg
from tests.pacs import Orthanc, run_orthanc
from tests.target_site.service.test_jobs import ACCEPT_CT, archive, service  # noqa: F401


def complete_instance(dataset, series, **attributes):
    """Add the attributes that make `dataset` a new series in the study of `series`."""
    for keyword in ("PatientID", "PatientName", "StudyInstanceUID"):
        setattr(dataset, keyword, series[0].get(keyword))
    dataset.update({"SeriesInstanceUID": generate_uid(), "SOPInstanceUID": generate_uid(), **attributes})
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


@pytest.fixture
def series(service):  # noqa: F811
    service.append_settings(ACCEPT_CT)
    return service.build_series(0, "FIRST")


@pytest.fixture
def structure_name(service):  # noqa: F811
    return service.target.models()[0].read_metadata().plan.structures[0].name


def test_returned_seg_is_learned_only_after_acceptance(service, archive, series, structure_name, events):  # noqa: F811
    mask = np.zeros((series[0].Columns, series[0].Rows, len(series)), bool)
    mask[2:9, 3:8, 1:3] = True
    seg = complete_instance(create_seg(series, [(structure_name, mask)]), series)
    other_patient_seg = complete_instance(copy.deepcopy(seg), series, PatientID="SECOND")
    store = CorrectionStore(service.site_directory)
    with service.run(settle_seconds=0.3, poll_seconds=0.1, steps=2):
        archive.send([seg, other_patient_seg, *series])
        wait_until(lambda: events("correction-pending"), 30)
        archive.wait_for_objects(2)
        archive.send([seg, *archive.received])
        (held_job,) = service.wait_for_jobs("held", 1)
        time.sleep(0.6)
        (summary,) = service.target.list_corrections()
        assert (summary.status, summary.origin, summary.revision, summary.patient_id) == ("pending", "pacs", 1, "FIRST")
        assert not events("finetuning") and service.target.get_status().verified_accuracy is None

        service.target.accept_correction(summary.id, reader="Reader A")
        wait_until(lambda: events("model-in-use") or events("finetuning-rejected"), 30)
        time.sleep(0.3)
    assert len(events("finetuning")) == 1
    assert "has 0 results of this patient" in held_job.reason
    assert np.count_nonzero(store.load_mask(*store.list_accepted_revisions())) == mask.sum()
    stages = []
    with JobStore(service.site_directory) as jobs:
        request_adaptation(jobs)
        options = ServiceOptions(method="none", step_count=2, images=service.get_scan_path(1))
        adapt_pending_release(
            Site.open(service.site_directory), jobs, options, lambda stage, *_: stages.append(stage), bool
        )
    assert "Fold 1: corrections" in stages
    assert service.target.purge(older_than_days=0).kept_correction_count == 1
    assert service.target.purge(patient_id="SECOND").correction_count == 0
    assert service.target.purge(patient_id="FIRST").correction_count == 1


def test_rtstruct_is_retrieved_by_dicomweb(service, series, structure_name, tmp_path, events):  # noqa: F811
    rtstruct = create_rtstruct(series, {structure_name: [(1, create_rectangle(1.5, 1.5, 6.5, 5.5))]})
    service.append_settings('[dicomweb]\ncredentials_file = "credentials"\npoll_seconds = 0.2')
    (service.site_directory / "credentials").write_text(":".join(Orthanc.CREDENTIALS))
    with run_orthanc(tmp_path / "orthanc") as orthanc:
        orthanc.upload_datasets(series)
        with service.run(inbox=None, outbox=None, dicomweb=orthanc.dicomweb_url):
            wait_until(lambda: orthanc.download_datasets(Modality="SEG"), 30)
            orthanc.upload_datasets([complete_instance(rtstruct, series)])
            wait_until(lambda: events("correction-pending"), 30)
    store = CorrectionStore(service.site_directory)
    assert np.count_nonzero(store.load_mask(*store.list_latest_revisions().values())) == 5 * 4
    assert len(events("series-retrieved")) == 2
