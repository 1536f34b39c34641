"""A service in a thread, with the smallest stored model."""

import csv
import tarfile
import threading
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np

from segbridge import Target
from target_site.jobs.store import JobStore
from tests.dicom_files import build_classic_series
from tests.helpers import wait_until


class ServiceHarness:
    """A target site whose active model is adapted, its scans in data/images, an inbox and an outbox."""

    def __init__(self, root):
        with tarfile.open(Path(__file__).parents[2] / "stored/format-2.tar.xz") as archive:
            archive.extractall(root, filter="data")
        self.root = root
        self.site_directory = root / "target"
        self.target = Target(self.site_directory)
        self.inbox = root / "inbox"
        self.outbox = root / "outbox"
        self.inbox.mkdir()
        self.target.purge(older_than_days=0)
        self.target.use(1)
        with JobStore(self.site_directory) as store:
            store.execute("DELETE FROM sqlite_sequence")

    @contextmanager
    def run(self, **options):
        """Without `images=None`, the service does not adapt, since the stored site already has."""
        stop = threading.Event()
        defaults = {
            "inbox": self.inbox,
            "outbox": self.outbox,
            "images": self.root / "data/images",
            "settle_seconds": 0.1,
            "method": "none",
            "device": "cpu",
        }
        thread = threading.Thread(target=self.target.serve, kwargs={"stop": stop} | defaults | options)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def get_scan_path(self, index):
        return self.root / f"data/images/{index}.nii.gz"

    def build_series(self, index, patient_id, **attributes):
        scan = nibabel.load(self.get_scan_path(index))
        voxels = np.asarray(scan.dataobj).astype(np.int16)
        return build_classic_series(voxels, scan.affine, PatientID=patient_id, **attributes)

    def append_settings(self, text):
        with (self.site_directory / "site.toml").open("a") as stream:
            stream.write(f"\n{text}\n")

    def list_jobs(self, state):
        with JobStore(self.site_directory) as store:
            return store.list_jobs("state = ? ORDER BY id", state)

    def wait_for_jobs(self, state, count):
        wait_until(lambda: len(self.list_jobs(state)) >= count, 30)
        return self.list_jobs(state)

    def list_results(self):
        return sorted(path.name.removesuffix(".nii.gz") for path in self.outbox.glob("*.nii.gz"))

    def wait_for_results(self, *names):
        wait_until(lambda: self.list_results() == sorted(names), 30)

    def read_patient_ids(self):
        """Return the patient ID of each case in cases.csv."""
        with (self.outbox / "cases.csv").open(encoding="utf-8-sig") as stream:
            return {row["case"]: row["patient_id"] for row in csv.DictReader(stream)}
