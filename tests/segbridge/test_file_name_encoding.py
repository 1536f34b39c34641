"""File names that are not UTF-8, as older systems and ZIP archives produce them."""

import json
import os

import nibabel
import numpy as np
import pytest
import SimpleITK
from pydantic_core import to_json

import segbridge
from tests.dicom_files import build_classic_series, save_series
from tests.helpers import write_dataset
from tests.label_files import IMAGE, LIVER, write_slicer

LATIN_1_NAME = os.fsdecode("Müller".encode("latin-1"))


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".mhd"])
def test_itk_formats_with_non_utf8_names_are_read(tmp_path, suffix):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(IMAGE.T), tmp_path / f"a{suffix}", useCompression=True)
    for path in list(tmp_path.iterdir()):
        data = path.read_bytes().replace(b"a.zraw", os.fsencode(f"{LATIN_1_NAME}.zraw"))
        path.with_stem(LATIN_1_NAME).write_bytes(data)
        path.unlink()
    write_slicer(tmp_path / f"{LATIN_1_NAME}.seg.nrrd", {"liver": LIVER})
    summary = segbridge.check(tmp_path)
    assert (summary.cases, summary.problems, summary.labels[0].name) == (1, (), "liver")


def test_problems_and_skipped_files_are_json_serializable(tmp_path):
    save_series(tmp_path / LATIN_1_NAME, build_classic_series(ImageType=["LOCALIZER"]))
    save_series(tmp_path / f"{LATIN_1_NAME}2", build_classic_series())
    (tmp_path / f"{LATIN_1_NAME}3.nii").write_bytes(b"damaged")
    summary = json.loads(to_json(segbridge.check(tmp_path, sheet=tmp_path / "contact-sheet.png")))
    assert summary["cases"] == 1
    assert summary["problems"][0].startswith("case M%FCller3: M%FCller3.nii")
    assert "M%FCller" in summary["skipped"][0]


def test_non_utf8_case_name_is_escaped_in_training_prediction_and_evaluation(sites, target, tmp_path):
    data = write_dataset(tmp_path / "data", "ct", 2)
    for path in list(data.glob("*/case00*")):
        path.rename(path.with_name(path.name.replace("case00", LATIN_1_NAME)))
    predictions = target.predict(data, tmp_path / "out")
    assert json.loads(to_json(predictions))["files"].keys() == {"M%FCller", "case01"}
    assert np.asarray(nibabel.load(predictions.files["M%FCller"]).dataobj).any()
    assert "M%FCller" in segbridge.evaluate(tmp_path / "out", data / "labelsTr", report=True).cases
    for file_name in ("report.html", "cases.csv"):
        assert "M%FCller" in (tmp_path / "out" / file_name).read_text()
    assert sites.source.train(data, steps=1, preset="plain").provenance.case_count == 2
