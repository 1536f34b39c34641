"""JSON and TOML documents, validated against their schema."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from shared.errors import SegbridgeError

Schema = TypeVar("Schema", bound=BaseModel)


class StrictSchema(BaseModel):
    """The base class of segbridge's document formats. An undeclared field is an error.

    A field's alias is its stored key. The constructor accepts Python names; parsing accepts only stored keys.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    @classmethod
    def from_json(cls, data: str | bytes) -> Self:
        """Parse a document by its stored keys. Raises ValueError if `data` is invalid."""
        return cls.model_validate_json(data, by_name=False)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with `update` applied by Python name. pydantic itself would accept a name with no field."""
        field_names = type(self).model_fields.keys()
        if unknown_names := (update or {}).keys() - field_names:
            raise TypeError(f"update has names {sorted(unknown_names)}, expected names among {list(field_names)}")
        return super().model_copy(update=update, deep=deep)

    def to_bytes(self) -> bytes:
        """Serialize the document as indented UTF-8 JSON, by stored keys."""
        return self.model_dump_json(indent=2).encode() + b"\n"


def parse_json(data: bytes, schema: type[Schema], error_type: type[SegbridgeError], source_name: object) -> Schema:
    """Validate JSON `data`, or raise `error_type` with a message that names `source_name`."""
    try:
        return schema.model_validate(json.loads(data), by_name=False)
    except (ValueError, RecursionError) as error:
        raise error_type(f"{source_name} is not valid: {format_validation_error(error)}.") from error


def read_json(path: Path, schema: type[Schema], error_type: type[SegbridgeError]) -> Schema:
    """Validate a JSON file, or raise `error_type`."""
    return parse_json(path.read_bytes(), schema, error_type, path)


def read_toml(path: Path, schema: type[Schema], error_type: type[SegbridgeError]) -> Schema:
    """Validate a TOML file, which may start with a byte order mark, or raise `error_type`."""
    try:
        return schema.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")), by_name=False)
    except ValueError as error:
        raise error_type(f"{path} is not valid: {format_validation_error(error)}.") from error


def format_validation_error(error: Exception) -> str:
    """Return a parser's error, or a schema's first three errors with their key paths, on one line."""
    if not isinstance(error, ValidationError):
        return str(error)
    messages = []
    for details in error.errors()[:3]:
        key_path = ".".join(map(str, details["loc"])) or "document"
        messages.append(f"{key_path}: {details['msg'].removeprefix('Value error, ')}")
    return "; ".join(messages)
