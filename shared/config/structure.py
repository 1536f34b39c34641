"""A structure that a model segments."""

from dataclasses import dataclass, field
from typing import Literal

from shared.config.validation import check_condition, check_name, check_range
from shared.storage.digests import digest_schema

MAX_STRUCTURES = 254
MAX_LABEL_VALUE = 65535

Laterality = Literal["left", "right", "bilateral"]


@digest_schema("StructureCode", "scheme value meaning laterality")
@dataclass(frozen=True)
class StructureCode:
    """The coded concept of a structure in DICOM results, such as ("SCT", "64033007", "Kidney", "left")."""

    scheme: str
    value: str
    meaning: str
    laterality: Laterality | None = None

    def __post_init__(self) -> None:
        for key, max_bytes in (("scheme", 16), ("value", 64), ("meaning", 64)):
            text = getattr(self, key)
            check_name(f"the code's {key}", text.strip())
            check_condition(
                text.isprintable() and len(text.encode()) <= max_bytes and "\\" not in text,
                f"the code's {key} is {text!r}, expected at most {max_bytes} bytes of text without a backslash",
            )


@digest_schema("Structure", "name value")
@dataclass(frozen=True)
class Structure:
    """A foreground class. Its class index is its 1-based position in `Plan.structures`."""

    name: str
    value: int
    """The structure's voxel value in label files."""
    code: StructureCode | None = field(default=None, metadata={"exclude_if": lambda code: code is None})
    """The source's code. pydantic omits None, so that a document without codes keeps its bytes."""

    def __post_init__(self) -> None:
        check_name("the label name", self.name)
        check_range(f"the value of label {self.name!r}", self.value, 1, MAX_LABEL_VALUE)
