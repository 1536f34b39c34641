"""The coded concepts of a structure: the source's code, or a SNOMED CT default for a common name."""

import re
from dataclasses import dataclass

from shared.config.structure import Laterality, Structure
from shared.io.labels.segments import Code

TISSUE = Code("SCT", "85756007", "Tissue")
ANATOMICAL_STRUCTURE = Code("SCT", "91723000", "Anatomical Structure")
ABNORMAL_STRUCTURE = Code("SCT", "49755003", "Morphologically Abnormal Structure")
LATERALITY_CODES: dict[Laterality, Code] = {
    "left": Code("SCT", "7771000", "Left"),
    "right": Code("SCT", "24028007", "Right"),
    "bilateral": Code("SCT", "51440002", "Bilateral"),
}

# Each row is a SNOMED CT identifier, its meaning, and any other names for it.
_UNPAIRED_ANATOMY = (
    ("15825003", "Aorta"),
    ("54247002", "Ascending aorta"),
    ("89837001", "Bladder", "urinary bladder"),
    ("59820001", "Blood Vessel", "vessel"),
    ("12738006", "Brain"),
    ("119238007", "Brain Stem", "brainstem"),
    ("113305005", "Cerebellum"),
    ("71854001", "Colon"),
    ("38848004", "Duodenum"),
    ("32849002", "Esophagus"),
    ("28231008", "Gallbladder", "gall bladder"),
    ("80891009", "Heart"),
    ("8993003", "Hepatic vein"),
    ("64131007", "Inferior vena cava", "ivc", "postcava"),
    ("4596009", "Larynx"),
    ("82471001", "Left atrium"),
    ("87878005", "Left ventricle"),
    ("49848007", "Left Ventricle Myocardium", "lv myocardium"),
    ("10200004", "Liver"),
    ("59441001", "Lymph Node"),
    ("91609006", "Mandible"),
    ("244453006", "Optic chiasm"),
    ("15776009", "Pancreas"),
    ("279706003", "Peripheral zone of the prostate"),
    ("32764006", "Portal vein"),
    ("41216001", "Prostate"),
    ("81040000", "Pulmonary artery"),
    ("34402009", "Rectum"),
    ("73829009", "Right atrium"),
    ("53085002", "Right ventricle"),
    ("54735007", "Sacrum"),
    ("30315005", "Small intestine", "small bowel"),
    ("2748008", "Spinal cord", "spinalcord"),
    ("78961009", "Spleen"),
    ("35819009", "Splenic vein"),
    ("69695003", "Stomach"),
    ("48345005", "Superior vena cava", "svc"),
    ("69748006", "Thyroid", "thyroid gland"),
    ("44567001", "Trachea"),
    ("399384005", "Transition zone of the prostate"),
    ("35039007", "Uterus"),
    ("51282000", "Vertebra", "vertebrae"),
)
_PAIRED_ANATOMY = (
    ("23451007", "Adrenal gland", "adrenal"),
    ("76752008", "Breast"),
    ("81745001", "Eye"),
    ("71341001", "Femur"),
    ("2812003", "Head of Femur", "femoral head"),
    ("5366008", "Hippocampus"),
    ("85050009", "Humerus"),
    ("64033007", "Kidney", "kidneys"),
    ("39607008", "Lung", "lungs"),
    ("18234004", "Optic nerve"),
    ("15497006", "Ovary"),
    ("45289007", "Parotid gland", "parotid"),
    ("113197003", "Rib", "ribs"),
    ("64739004", "Seminal Vesicle"),
    ("54019009", "Submandibular gland"),
)
_ABNORMALITIES = (
    ("367643001", "Cyst"),
    ("79654002", "Edema"),
    ("52988006", "Lesion"),
    ("4147007", "Mass"),
    ("6574001", "Necrosis"),
    ("108369006", "Neoplasm", "tumor", "cancer"),
    ("27925004", "Nodule"),
)
_SPELLINGS = {
    "l": "left",
    "lt": "left",
    "r": "right",
    "rt": "right",
    "lesions": "lesion",
    "oedema": "edema",
    "oesophagus": "esophagus",
    "tumors": "tumor",
    "tumour": "tumor",
    "tumours": "tumor",
}
_Words = frozenset[str]


@dataclass(frozen=True)
class SegmentConcepts:
    """The codes that describe a segment.

    Attributes:
        category: The segmented property category.
        property_type: What the segment is.
        laterality: The modifier of `region` if there is one, and otherwise of `property_type`.
        region: The organ in which an abnormality lies.
    """

    category: Code
    property_type: Code
    laterality: Code | None = None
    region: Code | None = None


def _split_words(name: str) -> _Words:
    """Return the words of `name` in one spelling, without articles. CamelCase is split too."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return frozenset(_SPELLINGS.get(word, word) for word in words) - {"of", "the"}


def _index_codes(rows: tuple[tuple[str, ...], ...]) -> dict[_Words, Code]:
    return {_split_words(name): Code("SCT", value, names[0]) for value, *names in rows for name in names}


_PAIRED_CODES = _index_codes(_PAIRED_ANATOMY)
ANATOMY_CODES = _index_codes(_UNPAIRED_ANATOMY) | _PAIRED_CODES
ABNORMALITY_CODES = _index_codes(_ABNORMALITIES)


def resolve_concepts(structure: Structure) -> SegmentConcepts:
    """Return the structure's own code, else the default for its whole name, else the generic code Tissue."""
    words = _split_words(structure.name)
    if code := structure.code:
        property_type = Code(code.scheme, code.value, code.meaning)
        # A meaning such as "Left ventricle" already includes the side.
        side = code.laterality or _find_side(words - _split_words(code.meaning))
        return SegmentConcepts(_classify_code(property_type), property_type, LATERALITY_CODES[side] if side else None)
    if anatomy := _find_anatomy(words):
        return SegmentConcepts(ANATOMICAL_STRUCTURE, *anatomy)
    for abnormality_words, abnormality in ABNORMALITY_CODES.items():
        if words == abnormality_words:
            return SegmentConcepts(ABNORMAL_STRUCTURE, abnormality)
        if words > abnormality_words and (anatomy := _find_anatomy(words - abnormality_words)):
            region, laterality = anatomy
            return SegmentConcepts(ABNORMAL_STRUCTURE, abnormality, laterality, region)
    return SegmentConcepts(TISSUE, TISSUE)


def _find_side(words: _Words) -> Laterality | None:
    sides = [side for side in LATERALITY_CODES if side in words]
    return sides[0] if len(sides) == 1 else None


def _find_anatomy(words: _Words) -> tuple[Code, Code | None] | None:
    """Return the code and laterality that account for all of `words`. Only a paired organ has a laterality."""
    if words in ANATOMY_CODES:
        return ANATOMY_CODES[words], None
    if (side := _find_side(words)) and (code := _PAIRED_CODES.get(words - {side})):
        return code, LATERALITY_CODES[side]
    return None


def _classify_code(code: Code) -> Code:
    """Return the category whose context group in PS3.16 lists `code`, or Tissue if none does."""
    from pydicom.sr.codedict import codes  # Slow to import.

    for category, group in ((ABNORMAL_STRUCTURE, codes.cid7194), (ANATOMICAL_STRUCTURE, codes.cid7192)):
        members = {(member.scheme_designator, member.value) for member in group.concepts.values()}
        if (code.scheme, code.value) in members:
            return category
    return TISSUE
