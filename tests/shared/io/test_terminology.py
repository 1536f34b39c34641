"""Default codes agree with pydicom's dictionary, and are matched by a structure's whole name."""

import pytest
from pydicom.sr._concepts_dict import concepts

from shared.config.structure import Structure, StructureCode
from shared.io.dicom import sr_writing
from shared.io.labels import terminology
from shared.io.labels.segments import Code


def test_every_standard_code_is_in_the_dicom_dictionary():
    known_codes = {
        (scheme, value, meaning.casefold())
        for scheme, keywords in concepts.items()
        for entries in keywords.values()
        for value, (meaning, _) in entries.items()
    }
    tables = (terminology.ANATOMY_CODES, terminology.ABNORMALITY_CODES, terminology.LATERALITY_CODES)
    actual_codes = {
        (code.scheme, code.value, code.meaning.casefold())
        for table in (*tables, vars(terminology), vars(sr_writing))
        for code in table.values()
        if isinstance(code, Code) and code.scheme in ("SCT", "DCM")
    }
    assert len(actual_codes) > 80
    assert actual_codes - known_codes == set()


@pytest.mark.parametrize(
    ("name", "code", "expected"),
    [
        ("Left Kidney", None, ("Kidney", "Left", None)),
        ("kidney-right", None, ("Kidney", "Right", None)),
        ("AdrenalGland_L", None, ("Adrenal gland", "Left", None)),
        ("ventricle_left", None, ("Left ventricle", None, None)),
        ("OESOPHAGUS", None, ("Esophagus", None, None)),
        ("tumour", None, ("Neoplasm", None, None)),
        ("tumour of the right lung", None, ("Neoplasm", "Right", "Lung")),
        ("left liver", None, ("Tissue", None, None)),
        ("left right kidney", None, ("Tissue", None, None)),
        ("not tumor", None, ("Tissue", None, None)),
        ("label_1", None, ("Tissue", None, None)),
        ("liver", StructureCode("FMA", "7203", "Kidney", "right"), ("Kidney", "Right", None)),
        ("left ren", StructureCode("SCT", "64033007", "Kidney"), ("Kidney", "Left", None)),
        ("left chamber", StructureCode("SCT", "87878005", "Left ventricle"), ("Left ventricle", None, None)),
    ],
)
def test_name_or_code_gives_type_laterality_and_region(name, code, expected):
    actual = terminology.resolve_concepts(Structure(name, 1, code))
    assert tuple(code and code.meaning for code in (actual.property_type, actual.laterality, actual.region)) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("10200004", terminology.ANATOMICAL_STRUCTURE),
        ("27925004", terminology.ABNORMAL_STRUCTURE),
        ("1", terminology.TISSUE),
    ],
)
def test_category_of_a_supplied_code(value, expected):
    assert terminology.resolve_concepts(Structure("a", 1, StructureCode("SCT", value, "A"))).category == expected
