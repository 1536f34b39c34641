"""Explicit keys for dataclass fields, so that renaming a field changes nothing that is stored, sent or printed.

A field without an explicit key is stored under its Python name. A pydantic model declares its keys with
`Annotated[..., Field(alias=...)]` instead.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

Instance = TypeVar("Instance")

_METADATA_KEY = "alias"  # pydantic reads this entry of a dataclass field's metadata as the field's alias.


def stored_as(key: str) -> dict[str, str]:
    """Return the `dataclasses.field` metadata that sets a field's key in documents, digests, `--json` and `--set`."""
    return {_METADATA_KEY: key}


def get_field_names_by_key(dataclass_type: type[Any]) -> dict[str, str]:
    """Return the Python name of each field by its stored key, in declaration order."""
    return {field.metadata.get(_METADATA_KEY, field.name): field.name for field in fields(dataclass_type)}


def to_stored_dict(instance: object) -> dict[str, Any]:
    """Return a dataclass instance's field values by stored key. Nested dataclasses are not converted."""
    return {key: getattr(instance, name) for key, name in get_field_names_by_key(type(instance)).items()}


def from_stored_dict(dataclass_type: type[Instance], values: Mapping[str, Any]) -> Instance:
    """Construct a dataclass instance from its field values by stored key."""
    field_names = get_field_names_by_key(dataclass_type)
    return dataclass_type(**{field_names[key]: value for key, value in values.items()})
