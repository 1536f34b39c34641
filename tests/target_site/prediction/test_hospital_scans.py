"""End-to-end tests of `predict` on one scan in every input format."""

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from PIL import Image

import segbridge
from shared.datasets.discovery import find_dataset
from shared.datasets.reading import read_labels, read_scan
from target_site.report.writer import read_report
from tests.dicom_files import build_classic_series, build_enhanced_series, build_radiograph, save_series
from tests.helpers import ORIENTATIONS, read_voxels, save_nifti


@pytest.fixture
def scan(ct_data):
    return nibabel.load(sorted((ct_data / "imagesTr").iterdir())[0])


@pytest.fixture
def expected_path(target, scan, tmp_path):
    (path,) = target.predict(scan.get_filename(), tmp_path / "baseline").files.values()
    assert np.unique(read_voxels(path)).tolist() == [0, 1, 2, 3, 4]
    return path


def convert_to_series(scan, **attributes):
    return build_classic_series(np.asarray(scan.dataobj), scan.affine, **attributes)


def test_every_input_format_gives_the_same_segmentation(target, scan, expected_path, tmp_path):
    directory = save_series(tmp_path / "in/classic", convert_to_series(scan)).parent
    save_series(directory / "enhanced", build_enhanced_series(convert_to_series(scan.as_reoriented(ORIENTATIONS[44]))))
    for name in ("Müller 1.2.nrrd", "meta.mha", "pair.hdr"):
        SimpleITK.WriteImage(SimpleITK.ReadImage(scan.get_filename()), directory / name)
    files = target.predict(directory, tmp_path / "out").files
    assert sorted(files) == ["Müller 1.2", "classic", "enhanced", "meta", "pair"]
    for path in files.values():
        np.testing.assert_array_equal(read_voxels(path), read_voxels(expected_path))


def test_padding_nan_and_an_outlier_voxel_do_not_change_the_segmentation(target, scan, expected_path, tmp_path):
    original_voxels = scan.get_fdata(dtype=np.float32)
    for name, value in (("3024", -3024), ("2000", -2000), ("nan", np.nan)):
        corrupted = original_voxels.copy()
        corrupted[:2, :2] = value
        corrupted[-1, -1, -1] = 30000
        save_nifti(tmp_path / f"in/{name}.nii", corrupted, scan.affine)
    for path in target.predict(tmp_path / "in", tmp_path / "out").files.values():
        assert segbridge.evaluate(path, expected_path).mean.dice > 99


def test_sheared_affine_is_preserved_in_the_output(target, scan, expected_path, tmp_path):
    affine = scan.affine.copy()
    affine[1, 2] = 0.3
    save_nifti(tmp_path / "in/a.nii", np.asarray(scan.dataobj), affine)
    result = nibabel.load(target.predict(tmp_path / "in", tmp_path / "out").files["a"])
    np.testing.assert_allclose(result.affine, affine, atol=1e-5)
    np.testing.assert_array_equal(result.dataobj, nibabel.load(expected_path).dataobj)


def test_padded_or_cropped_field_of_view_adds_no_false_positives(target, scan, expected_path, tmp_path):
    voxels = np.asarray(scan.dataobj)
    expected_labels = np.asarray(nibabel.load(expected_path).dataobj)
    first_index_above_kidneys = np.nonzero(np.isin(expected_labels, (2, 3)))[2].max() + 1
    save_nifti(tmp_path / "in/smaller.nii", voxels[..., first_index_above_kidneys:], scan.affine)
    save_nifti(tmp_path / "in/larger.nii", np.pad(voxels, 6, constant_values=voxels.min()), scan.affine)
    files = target.predict(tmp_path / "in", tmp_path / "out").files
    smaller = np.asarray(nibabel.load(files["smaller"]).dataobj)
    larger = np.asarray(nibabel.load(files["larger"]).dataobj)
    assert np.unique(smaller).tolist() == [0, 1, 4]
    assert np.count_nonzero(larger != np.pad(expected_labels, 6)) < 0.3 * np.count_nonzero(expected_labels)
    assert np.count_nonzero(larger) == np.count_nonzero(larger[6:-6, 6:-6, 6:-6])


@pytest.mark.parametrize("convert_slices", [list, build_enhanced_series])
def test_seg_references_its_series_and_round_trips(target, scan, expected_path, tmp_path, convert_slices):
    slices = convert_to_series(scan, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Test")
    sources = convert_slices([*slices[::-1], *slices[:1] * (convert_slices is list)])
    save_series(tmp_path / "data/images/a", sources)
    path = target.predict(tmp_path / "data", tmp_path / "data/labels", format="dicom-seg").files["a"]

    seg = highdicom.seg.segread(path)
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == slices[0].SeriesInstanceUID
    assert seg.PatientName == sources[0].get("PatientName", "")
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == ["label_1", "label_2", "label_3", "label_4"]
    if convert_slices is list:
        frames = seg.get_pixels_by_source_instance(
            [dataset.SOPInstanceUID for dataset in slices], combine_segments=True
        )
    else:
        numbers = range(len(slices), 0, -1)
        frames = seg.get_pixels_by_source_frame(
            sources[0].SOPInstanceUID, list(numbers), combine_segments=True, assert_missing_frames_are_empty=True
        )
    np.testing.assert_array_equal(frames.T, nibabel.load(expected_path).dataobj)
    assert segbridge.check(tmp_path / "data").labels == ()
    for pair in ((path, expected_path), (expected_path, path), (path, path)):
        assert segbridge.evaluate(*pair).mean.dice == 100


def test_measurement_report_follows_its_rtstruct_and_is_purged(target, scan, expected_path, tmp_path):
    series_path = save_series(tmp_path / "images/a", convert_to_series(scan, PatientID="007"))
    output_directory = tmp_path / "out"
    report_path = output_directory / "a.rtstruct.sr.dcm"
    with pytest.raises(segbridge.InputError, match="--format is 'nifti'"):
        target.predict(series_path, output_directory, measurements=True)
    path = target.predict(series_path, output_directory, format="rtstruct").files["a"]
    assert not report_path.exists()
    target.predict(series_path, output_directory, format="rtstruct", measurements=True)
    assert pydicom.dcmread(path).SOPInstanceUID.encode() in report_path.read_bytes()
    assert [(case.name, case.identity.patient_id) for case in read_report(output_directory).cases] == [("a", "007")]
    assert segbridge.evaluate(path, expected_path).mean.dice == 100

    target.predict(series_path, output_directory, format="rtstruct", overwrite=True)
    assert not report_path.exists()
    target.predict(series_path, output_directory, format="rtstruct", measurements=True)
    target.purge(patient_id="007")
    assert list(output_directory.rglob("*.dcm")) == []


def test_seg_is_written_without_frame_of_reference_or_foreground(target, scan, tmp_path):
    slices = convert_to_series(scan.slicer[:3, 12:18, :2])
    for dataset in slices:
        del dataset.FrameOfReferenceUID, dataset.PatientID
    result = target.predict(save_series(tmp_path / "a", slices), tmp_path / "out", format="dicom-seg")
    assert pydicom.dcmread(result.files["a"]).Modality == "SEG"


def test_dicom_radiograph_and_png_give_identical_output(target, scan, tmp_path):
    pixels = np.asarray(scan.dataobj)[..., 9] + 1100
    save_series(tmp_path / "in/radiograph", [build_radiograph(pixels)])
    Image.fromarray(pixels.T.astype(np.uint16)).save(tmp_path / "chest.png")
    actual = target.predict(tmp_path / "in", tmp_path / "out").files["radiograph"]
    expected_path = target.predict(tmp_path / "chest.png", tmp_path / "out").files["chest"]
    assert actual.read_bytes() == expected_path.read_bytes()
    assert "radiograph lacks" in target.predict(tmp_path / "in", tmp_path / "seg", format="dicom-seg").problems[0]


def test_seg_output_is_rejected_for_non_dicom_input(target, scan, tmp_path):
    assert "--format nifti" in target.predict(scan.get_filename(), tmp_path / "out", format="dicom-seg").problems[0]


def write_seg(path, slices, masks, segmentation_type="BINARY"):
    """Write a SEG with highdicom. `masks` maps dataset segment name to a (columns, rows, slices) array."""
    code = pydicom.sr.coding.Code("85756007", "SCT", "Tissue")
    for dataset in slices:
        dataset.update(dict.fromkeys(("PatientName", "PatientBirthDate", "PatientSex")))
        dataset.update(dict.fromkeys(("AccessionNumber", "StudyID", "StudyDate", "StudyTime")))
    segments = [
        highdicom.seg.SegmentDescription(number, name, code, code, "MANUAL") for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack([mask.T for mask in masks.values()], -1).astype(
        np.float32 if segmentation_type == "FRACTIONAL" else np.uint8
    )
    seg = highdicom.seg.Segmentation(
        slices, pixels, segmentation_type, segments, highdicom.UID(), 3, highdicom.UID(), 1, *"abcd"
    )
    seg.save_as(path)


def test_seg_labels_are_matched_by_segment_name_not_number(scan, expected_path, sites, tmp_path):
    labels = np.asarray(nibabel.load(expected_path).dataobj)
    for case, segmentation_type, values in (
        ("a", "BINARY", {"Liver": 1, "Spleen": 4}),
        ("b", "FRACTIONAL", {"spleen": 4, "liver": 1}),
        ("c", "LABELMAP", {"Spleen": 4, "Liver": 1}),
    ):
        slices = convert_to_series(scan)
        write_seg(
            save_series(tmp_path / "export" / case, slices) / "any name",
            slices,
            {name: labels == value for name, value in values.items()},
            segmentation_type,
        )
    dataset = find_dataset(tmp_path / "export")
    assert dataset.labels.names == {1: "Liver", 2: "Spleen"}
    for case in dataset.cases:
        actual = read_labels(case.label, reference_geometry=read_scan(case).geometry).voxels
        np.testing.assert_array_equal(actual[..., ::-1], np.array([0, 1, 0, 0, 2])[labels])
    model = sites.source.train(tmp_path / "export", labels={"organ": ["liver", "spleen"]}, preset="plain", steps=1)
    assert [structure.name for structure in model.read_metadata().plan.structures] == ["organ"]


def test_raster_images_train_adapt_and_predict_in_their_input_format(sites, ct_data, tmp_path):
    for directory, source_directory in (("images", "imagesTr"), ("masks", "labelsTr")):
        (tmp_path / "xray" / directory).mkdir(parents=True)
        for index, path in enumerate(sorted((ct_data / source_directory).iterdir())):
            plane = np.asarray(nibabel.load(path).dataobj)[..., 9].T
            pixels = (plane + 200).astype(np.uint16) if directory == "images" else (plane == 1).astype(np.uint8) * 255
            Image.fromarray(pixels).save(tmp_path / "xray" / directory / f"{index}.{'tif' if index else 'png'}")
    sites.source.train(tmp_path / "xray", preset="plain", steps=80)
    sites.target.fetch(sites.source.release(to="south", approved_by="officer").path)
    sites.target.adapt(tmp_path / "xray", steps=6)
    files = sites.target.predict(tmp_path / "xray", tmp_path / "out").files
    with Image.open(files["0"]) as first, Image.open(files["1"]) as second:
        assert (first.format, second.format, first.size) == ("PNG", "TIFF", (40, 32))
    score = segbridge.evaluate(tmp_path / "out", tmp_path / "xray/masks").mean
    assert score.dice > 85
    assert score.asd_mm is None


def test_two_channels_train_and_predict(sites, ct_data, tmp_path):
    for path in (ct_data / "imagesTr").iterdir():
        image = nibabel.load(path)
        name = path.name.replace("_0000", "")
        noise = np.random.default_rng(0).random(image.shape)
        save_nifti(tmp_path / "data/images" / name, np.stack([noise, image.get_fdata()], -1), image.affine)
    (tmp_path / "data/labels").symlink_to(ct_data / "labelsTr")
    sites.source.train(tmp_path / "data", preset="plain", steps=120)
    sites.target.fetch(sites.source.release(to="south", approved_by="officer").path)
    sites.target.predict(tmp_path / "data", tmp_path / "out")
    assert segbridge.evaluate(tmp_path / "out", ct_data / "labelsTr").mean.dice > 70
    assert "the model takes 2" in sites.target.predict(ct_data, tmp_path / "one").problems[0]
