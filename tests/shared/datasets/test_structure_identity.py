"""A structure is identified by its name or code, never by its position or number."""

import json

import numpy as np
import pytest
from numpy.testing import assert_equal
from PIL import Image

import segbridge
from segbridge import InputError
from shared.datasets.discovery import find_dataset
from shared.io.labels.segments import normalize_name
from shared.storage.digests import compute_cache_key, compute_file_sha256
from tests.dicom_files import build_classic_series, save_series
from tests.helpers import save_nifti
from tests.label_files import (
    IMAGE,
    KIDNEY,
    LIVER,
    LPS_AFFINE,
    SPLEEN,
    TUMOR,
    create_code,
    create_seg,
    get_dice,
    read_structures,
    save_dataset,
    write_nrrd,
    write_slicer,
)

THREE_SEGMENTS = [("liver", LIVER), ("spleen", SPLEEN), ("kidney", KIDNEY)]


def save_labels(path, voxels):
    return save_nifti(path, voxels.astype(np.uint8), LPS_AFFINE)


def add_seg_case(root, name, segments, codes=()):
    slices = build_classic_series(IMAGE, LPS_AFFINE)
    save_series(root / "images" / name, slices)
    seg = create_seg(slices, segments)
    for item, code in zip(seg.SegmentSequence, codes, strict=False):
        item.SegmentedPropertyTypeCodeSequence = [code]
    return save_dataset(root / f"labels/{name}.dcm", seg)


def write_dataset_json(root, labels):
    (root / "dataset.json").write_text(json.dumps({"labels": labels}))


def test_slicer_segments_are_matched_by_name(tmp_path):
    first_path = write_slicer(tmp_path / "labels/a.seg.nrrd", {"liver": LIVER, "left kidney": KIDNEY})
    second_path = write_slicer(tmp_path / "labels/b.seg.nrrd", {"Kidney_Left": KIDNEY, "liver": LIVER})
    assert get_dice(segbridge.evaluate(first_path, second_path)) == {"Kidney_Left": 100, "liver": 100}
    for name in "ab":
        write_nrrd(tmp_path / f"images/{name}.nrrd", IMAGE)
    assert_equal(read_structures(tmp_path), {name: {"liver": LIVER, "Kidney_Left": KIDNEY} for name in "ab"})
    with pytest.raises(InputError, match="Select by name"):
        find_dataset(tmp_path, labels={"organ": 1})
    save_labels(tmp_path / "out/a.nii", LIVER)
    save_labels(tmp_path / "out/b.nii", LIVER)
    with pytest.raises(InputError, match=r"label value of the segment .* is unknown"):
        segbridge.evaluate(tmp_path / "out", tmp_path / "labels")


@pytest.mark.parametrize(("labels", "values"), [(None, None), ({"organ": [2, 1]}, ((2, 2), (1, 2)))])
def test_consistent_slicer_file_has_digest_of_plain_label_map(tmp_path, labels, values):
    image = write_nrrd(tmp_path / "images/a.nrrd", IMAGE)
    label = write_slicer(tmp_path / "labels/a.seg.nrrd", {"liver": LIVER, "spleen": SPLEEN})
    expected = compute_cache_key([[compute_file_sha256(image)], [compute_file_sha256(label)]], None, values)
    assert find_dataset(tmp_path, labels=labels).cases[0].compute_digest() == expected


def test_label_numbers_select_seg_segments(tmp_path):
    seg = add_seg_case(tmp_path, "a", THREE_SEGMENTS)
    labels = {"organ": [1, 3]}
    assert_equal(read_structures(tmp_path, labels=labels), {"a": {"organ": LIVER | KIDNEY}})
    predictions = (
        save_labels(tmp_path / "unnamed.nii", LIVER | KIDNEY),
        save_dataset(
            tmp_path / "named.dcm", create_seg(build_classic_series(IMAGE, LPS_AFFINE), [("organ", LIVER | KIDNEY)])
        ),
    )
    for prediction in predictions:
        assert get_dice(segbridge.evaluate(prediction, seg, labels=labels)) == {"organ": 100}


def test_selected_name_takes_precedence_over_segment_number(tmp_path):
    seg = add_seg_case(tmp_path, "a", THREE_SEGMENTS)
    prediction = save_labels(tmp_path / "a.nii", 6 * LIVER + SPLEEN)
    scores = get_dice(segbridge.evaluate(prediction, seg, labels={"liver": 6, "spleen": 1}))
    assert scores == {"liver": 100, "spleen": 100}


def test_segments_with_same_label_are_merged_only_on_request(tmp_path):
    add_seg_case(tmp_path, "a", [("lesion", SPLEEN), ("lesion", KIDNEY)])
    assert_equal(read_structures(tmp_path), {"a": {"lesion #1": SPLEEN, "lesion #2": KIDNEY}})
    assert "separate structures" in segbridge.check(tmp_path).warnings[0]
    assert_equal(read_structures(tmp_path, labels={"lesion": 2}), {"a": {"lesion": KIDNEY}})
    assert_equal(read_structures(tmp_path, labels={"lesion": "lesion"}), {"a": {"lesion": SPLEEN | KIDNEY}})


def test_laterality_separates_segments_with_same_label(tmp_path):
    left, right = (
        create_code("64033007", "Kidney", SegmentedPropertyTypeModifierCodeSequence=[create_code(*side)])
        for side in (("7771000", "Left"), ("24028007", "Right"))
    )
    add_seg_case(tmp_path, "a", [("Kidney", KIDNEY), ("Kidney", SPLEEN)], [left, right])
    add_seg_case(tmp_path, "b", [("Kidney", SPLEEN)], [right])
    expected = {"a": {"Kidney Left": KIDNEY, "Kidney Right": SPLEEN}, "b": {"Kidney Right": SPLEEN}}
    assert_equal(read_structures(tmp_path), expected)


def test_only_specific_codes_identify_structures(tmp_path):
    tissue = create_code("85756007", "Tissue")
    add_seg_case(tmp_path, "a", [("Leber", LIVER), ("x", SPLEEN)], [create_code("T-62000", "Liver", "SRT"), tissue])
    add_seg_case(tmp_path, "b", [("y", KIDNEY), ("Segment_2", LIVER)], [tissue, create_code("10200004", "Liver")])
    write_nrrd(tmp_path / "images/c.nrrd", IMAGE)
    tags = "Segmentation.Status:inprogress|TerminologyEntry:list~SCT^123037004^Structure~SCT^10200004^Liver~^^~a~^^~^^|"
    write_nrrd(tmp_path / "labels/c.seg.nrrd", 7 * LIVER, segments=[{"Name": "foie", "LabelValue": 7, "Tags": tags}])
    write_dataset_json(tmp_path, {"liver": 5})
    expected = {"a": {"liver": LIVER, "x": SPLEEN}, "b": {"liver": LIVER, "y": KIDNEY}, "c": {"liver": LIVER}}
    assert_equal(read_structures(tmp_path), expected)


def test_code_repeated_within_one_file_does_not_merge_segments(tmp_path):
    mass = create_code("4147007", "Mass")
    add_seg_case(tmp_path, "a", [("primary", LIVER), ("node", SPLEEN)], [mass, mass])
    add_seg_case(tmp_path, "b", [("node", SPLEEN)], [mass])
    assert_equal(read_structures(tmp_path), {"a": {"primary": LIVER, "node": SPLEEN}, "b": {"node": SPLEEN}})


def test_regions_keep_names_and_are_scored_as_unions(tmp_path):
    reference = np.select([TUMOR, LIVER, SPLEEN], [3, 1, 2])
    save_nifti(tmp_path / "imagesTr/a_0000.nii", IMAGE, LPS_AFFINE)
    save_labels(tmp_path / "labelsTr/a.nii", reference)
    write_dataset_json(tmp_path, {"background": 0, "whole": [1, 2, 3], "core": [3]})
    assert_equal(read_structures(tmp_path), {"a": {"whole": (LIVER | SPLEEN) & ~TUMOR, "core": TUMOR}})
    assert_equal(read_structures(tmp_path, labels={"all": "whole"}), {"a": {"all": LIVER | SPLEEN}})
    save_labels(tmp_path / "out/a.nii", LIVER | SPLEEN)
    result = segbridge.evaluate(tmp_path / "out", tmp_path / "labelsTr")
    assert (get_dice(result), result.missed_or_invented) == ({"whole": 100, "core": 0}, 1)


def save_mask_case(root, mask):
    for directory, pixels in (("images", np.random.default_rng(0).integers(0, 255, mask.shape)), ("masks", mask)):
        (root / directory).mkdir()
        Image.fromarray(pixels.astype(np.uint8)).save(root / directory / "a.png")


def resize_disks(values, size, method):
    distances = np.hypot(*(np.mgrid[:50, :50] - 24.3))
    mask = np.select([distances < 9, distances < 19], values).astype(np.uint8)
    return np.asarray(Image.fromarray(mask).resize((size, size), method))


@pytest.mark.parametrize("method", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
@pytest.mark.parametrize("size", [25, 64, 100, 400])
def test_interpolated_binary_mask_is_thresholded(tmp_path, method, size):
    mask = resize_disks([255, 255], size, method)
    save_mask_case(tmp_path, mask)
    assert_equal(read_structures(tmp_path), {"a": {"label_255": (mask >= 128).T[..., None]}})
    assert "thresholded" in segbridge.check(tmp_path).warnings[0]


def test_interpolated_multi_class_mask_is_rejected(tmp_path):
    save_mask_case(tmp_path, resize_disks([255, 128], 64, Image.Resampling.BILINEAR))
    assert "regions of 128 and 255" in segbridge.check(tmp_path).problems[0]


def test_gray_level_regions_remain_separate_structures(tmp_path):
    save_mask_case(tmp_path, np.kron([[0, 64, 128, 191, 255]], np.ones((8, 4))))
    assert [label.value for label in segbridge.check(tmp_path).labels] == [64, 128, 191, 255]


@pytest.mark.parametrize(
    ("file_name", "table"),
    [
        ("labels.ctbl", "# Color table\n0 background 0 0 0 0\n1 left_kidney 1 2 3 255\n2 liver 1 2 3 255\n"),
        ("labels-itksnap.txt", '0 0 0 0 0 0 0 "Clear Label"\n1 1 2 3 1 1 1 "left kidney"\n2 1 2 3 1 1 1 "liver"\n'),
    ],
)
def test_evaluate_reads_label_table_of_output_directory(tmp_path, file_name, table):
    output_directory = save_labels(tmp_path / "out/a.nii.gz", KIDNEY + 2 * LIVER).parent
    (output_directory / file_name).write_text(table)
    save_labels(tmp_path / "unnamed/labels/a.nii", KIDNEY + 2 * LIVER)
    save_labels(tmp_path / "swapped/labels/a.nii", LIVER + 2 * KIDNEY)
    write_dataset_json(tmp_path / "swapped", {"liver": 1, "left kidney": 2})
    add_seg_case(tmp_path / "seg", "a", [("liver", LIVER), ("left kidney", KIDNEY)])
    for name in ("unnamed", "swapped", "seg"):
        pairs = [(output_directory, tmp_path / name / "labels")]
        if name == "seg":
            pairs.append(pairs[0][::-1])
        for pair in pairs:
            scores = get_dice(segbridge.evaluate(*pair))
            assert {key.replace("_", " "): dice for key, dice in scores.items()} == {"left kidney": 100, "liver": 100}
    assert get_dice(segbridge.evaluate(output_directory, output_directory, labels={"x": "liver"})) == {"x": 100}


def save_output_directory(directory, voxels, names):
    save_labels(directory / "a.nii.gz", voxels)
    rows = (f'{value} 0 0 0 1 1 1 "{name}"\n' for value, name in enumerate(names, 1))
    (directory / "labels-itksnap.txt").write_text("".join(rows))
    return directory


@pytest.mark.parametrize("names", [("label_1", "label_2"), ("Leber", "Milz"), ("liver", "Milz")])
@pytest.mark.parametrize(
    ("labels", "expected_names"),
    [(None, ["liver", "spleen"]), ({"x": "spleen"}, ["x"]), ({"x": 2}, ["x"]), ({"x": [1, 2]}, ["x"])],
)
def test_model_names_absent_from_dataset_json_are_matched_by_value(tmp_path, names, labels, expected_names):
    output_directory = save_output_directory(tmp_path / "out", LIVER + 2 * SPLEEN, names)
    save_labels(tmp_path / "labels/a.nii", LIVER + 2 * SPLEEN)
    write_dataset_json(tmp_path, {"liver": 1, "spleen": 2})
    result = segbridge.evaluate(output_directory, tmp_path / "labels", labels=labels)
    assert get_dice(result) == dict.fromkeys(expected_names, 100)


def test_values_are_not_matched_when_a_name_or_selection_contradicts_them(tmp_path):
    save_labels(tmp_path / "labels/a.nii", KIDNEY + 2 * SPLEEN + 3 * LIVER)
    write_dataset_json(tmp_path, {"kidney": 1, "spleen": 2, "liver": 3})
    output_directory = save_output_directory(tmp_path / "out", SPLEEN + 2 * LIVER, ["Milz", "liver"])
    with pytest.raises(InputError, match="'Milz' is unknown"):
        segbridge.evaluate(output_directory, tmp_path / "labels")
    save_output_directory(output_directory, SPLEEN, ["Milz"])
    for labels in ({"Milz": "spleen"}, {"Milz": 2}, {"x": ["Milz", "spleen"]}):
        result = segbridge.evaluate(output_directory, tmp_path / "labels", labels=labels)
        assert get_dice(result) == dict.fromkeys(labels, 100)


@pytest.mark.parametrize(("labels", "expected_names"), [(None, ["liver", "spleen"]), ({"x": 2}, ["x"])])
def test_slicer_default_names_are_matched_by_value(tmp_path, labels, expected_names):
    output_directory = save_output_directory(tmp_path / "out", LIVER + 2 * SPLEEN, ["liver", "spleen"])
    write_slicer(tmp_path / "labels/a.seg.nrrd", {"Segment_1": LIVER, "Segment_2": SPLEEN})
    result = segbridge.evaluate(output_directory, tmp_path / "labels", labels=labels)
    assert get_dice(result) == dict.fromkeys(expected_names, 100)


def test_exact_label_name_takes_precedence_over_normalized_name(tmp_path):
    save_nifti(tmp_path / "images/a.nii", IMAGE, LPS_AFFINE)
    save_labels(tmp_path / "labels/a.nii", LIVER + 2 * SPLEEN)
    write_dataset_json(tmp_path, {"segment_1_2": 1, "segment_2_1": 2})
    assert_equal(read_structures(tmp_path, labels={"x": "segment_2_1"}), {"a": {"x": SPLEEN}})


def test_name_matching_ignores_word_order_but_not_number_order():
    assert normalize_name("Left rib 1") == normalize_name("rib_1_left")
    assert normalize_name("rib_1_2") != normalize_name("rib_2_1")
