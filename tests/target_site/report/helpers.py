"""A site with results, on which a test can act as a reader."""

import csv
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np

from protocol.site.directory import Site
from segbridge import Target
from shared.datasets.case import Case
from shared.datasets.reading import read_scan
from shared.io.scan import LabelMap
from shared.io.volume_file import VolumeFile
from target_site.corrections.schema import Coverage
from target_site.corrections.store import Annotation, CorrectionStore, Prediction
from target_site.report.writer import read_report

INJECTION_NAME = "=1+1<b>x"


@dataclass
class Results:
    """The sites, and the directories images/, labels/ and out/, under `root`."""

    root: Path

    def __post_init__(self):
        self.output_directory = self.root / "out"
        self.target = Target(self.root / "sites/target")
        self.site = Site.open(self.root / "sites/target")

    def refresh_report(self):
        self.target.refresh_report(self.output_directory)
        return read_report(self.output_directory)

    def read_labels(self, directory_name, case_name):
        return np.asarray(nibabel.load(self.root / directory_name / f"{case_name}.nii.gz").dataobj).astype(np.uint8)

    def add_revision(self, case_name, status, voxels=None, coverage=None, reader="Reader A", model_number=2):
        case = Case(case_name, (VolumeFile.from_path(self.root / f"images/{case_name}.nii.gz"),))
        geometry = read_scan(case).geometry
        store = CorrectionStore(self.site.root)
        store.add_revision(
            case.compute_digest(),
            expected_revision=len(store.list_revisions(case.compute_digest())),
            status=status,
            reader=reader,
            origin="viewer",
            structures=self.site.models.get_model(2).read_metadata().plan.structures,
            case=case,
            annotation=None if voxels is None else Annotation(LabelMap(voxels, geometry), coverage or Coverage()),
            prediction=Prediction(LabelMap(self.read_labels("out", case_name), geometry), model_number),
        )

    def compute_volume_ml(self, mask):
        return mask.sum() * np.prod(nibabel.load(self.root / "images/b9.nii.gz").header.get_zooms()) / 1000


def read_csv_rows(output_directory):
    with (output_directory / "cases.csv").open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def find_case(report, name):
    return next(case for case in report.cases if case.name == name)
