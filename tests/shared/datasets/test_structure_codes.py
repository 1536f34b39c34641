"""The source's codes come from dataset.json or its label files, and are stored only where there are some."""

import json

import pytest
from pydantic import TypeAdapter

from shared.config.plan import Plan
from shared.config.structure import StructureCode
from shared.datasets.dataset_json import read_dataset_json
from shared.datasets.label_mapping import LabelTable
from shared.errors import InputError
from shared.io.dicom.label_objects import DicomSeg
from shared.io.labels.segments import Code, Segment
from tests.helpers import create_tiny_plan

KIDNEY = Code("SRT", "T-71000", "Kidney")
SEGMENTS = (
    Segment(1, "Niere links", KIDNEY, Code("SCT", "7771000", "Left")),
    Segment(2, "Niere rechts", KIDNEY, Code("SCT", "24028007", "Right")),
    Segment(3, "Leber", Code("SCT", "85756007", "Tissue")),
    Segment(4, "first", Code("SCT", "4147007", "Mass")),
    Segment(5, "second", Code("SCT", "4147007", "Mass")),
)
LIVER = {"scheme": "SCT", "value": "10200004", "meaning": "Liver"}


def build_label_table(directory, declared_codes, selection=None):
    (directory / "dataset.json").write_text(json.dumps({"structure_codes": declared_codes}))
    return LabelTable.build(read_dataset_json(directory), [DicomSeg(name="a", files=(), segments=SEGMENTS)], selection)


def test_specific_codes_are_kept_and_generic_or_shared_codes_are_not(tmp_path):
    table = build_label_table(tmp_path, {})
    kidneys = [StructureCode("SCT", "64033007", "Kidney", side) for side in ("left", "right")]
    assert [table.get_code(value) for value in range(1, 6)] == [*kidneys, None, None, None]


def test_merged_structure_keeps_only_what_its_parts_have_in_common(tmp_path):
    table = build_label_table(tmp_path, {}, {"Nieren": ["Niere links", "Niere rechts"], "rest": ["Leber", "first"]})
    assert table.get_code(1) == StructureCode("SCT", "64033007", "Kidney")
    assert table.get_code(3) is None


def test_dataset_json_overrides_label_files_and_warns_of_an_unknown_name(tmp_path):
    table = build_label_table(tmp_path, {"links_niere": LIVER, "Milz": LIVER})
    assert table.get_code(1) == StructureCode(**LIVER)
    (warning,) = table.warnings
    assert "'Milz'" in warning


@pytest.mark.parametrize("invalid", [{"laterality": "up"}, {"meaning": "a\\b"}, {"value": ""}, {"scheme": "x" * 17}])
def test_invalid_code_is_rejected(tmp_path, invalid):
    with pytest.raises(InputError, match=f"structure_codes.Leber.*{next(iter(invalid))}"):
        build_label_table(tmp_path, {"Leber": LIVER | invalid})


def test_plan_stores_a_code_only_for_a_structure_that_has_one():
    adapter = TypeAdapter(Plan)
    plan = create_tiny_plan().attach_codes({"second": StructureCode(**LIVER)})
    document = adapter.dump_json(plan, by_alias=True)
    assert [list(entry) for entry in json.loads(document)["structures"]] == [
        ["name", "value"],
        ["name", "value", "code"],
    ]
    assert adapter.validate_json(document) == plan
