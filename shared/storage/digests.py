"""Digests that identify cached data and finished work.

Sites store these digests, so the encoding is a storage format: it must not change, and it contains no Python name.
"""

import hashlib
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from numbers import Number
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np

from shared.storage.keys import get_field_names_by_key, to_stored_dict

DataclassType = TypeVar("DataclassType", bound=type[Any])


@dataclass(frozen=True)
class _DigestSchema:
    name: str
    keys: tuple[str, ...]
    optional_defaults: dict[str, object]


_SCHEMAS: dict[type[Any], _DigestSchema] = {}


def digest_schema(name: str, keys: str) -> Callable[[DataclassType], DataclassType]:
    """Return a class decorator that declares a dataclass's encoding in digests.

    A field that `keys` omits is encoded only when it differs from its default. To add a field without changing
    existing digests, give it a default that means the previous behavior, and leave `keys` as it is.

    Args:
        name: The class's name in the encoding.
        keys: The space-separated stored keys that are always encoded, in order.
    """

    def register_schema(dataclass_type: DataclassType) -> DataclassType:
        field_names = get_field_names_by_key(dataclass_type)
        required_keys = tuple(keys.split())
        if unknown_keys := [key for key in required_keys if key not in field_names]:
            raise TypeError(
                f"digest schema {name!r} has keys {unknown_keys}, expected keys among {list(field_names)}. "
                "Give a renamed field its previous key with stored_as()."
            )
        defaults = {
            field.name: field.default if field.default_factory is MISSING else field.default_factory()
            for field in fields(dataclass_type)
        }
        optional_defaults = {key: defaults[field_names[key]] for key in sorted(field_names.keys() - required_keys)}
        _SCHEMAS[dataclass_type] = _DigestSchema(name, required_keys, optional_defaults)
        return dataclass_type

    return register_schema


def compute_cache_key(*parts: object) -> str:
    """Return 32 hexadecimal digits that identify `parts`.

    Raises:
        TypeError: A value is not a scalar, path, tuple, list, dict or dataclass with a `digest_schema`.
    """
    return hashlib.sha256(_encode_value(parts).encode()).hexdigest()[:32]


def compute_file_sha256(path: Path) -> str:
    """Return the SHA-256 of a file's contents, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _encode_value(value: object) -> str:
    if value is None or isinstance(value, str | bytes | Number | np.generic | PurePath):
        return repr(value)
    if type(value) is tuple:
        return f"({', '.join(map(_encode_value, value))}{',' if len(value) == 1 else ''})"
    if type(value) is list:
        return f"[{', '.join(map(_encode_value, value))}]"
    if type(value) is dict:
        return "{" + ", ".join(f"{_encode_value(key)}: {_encode_value(item)}" for key, item in value.items()) + "}"
    if schema := _SCHEMAS.get(type(value)):
        values = to_stored_dict(value)
        optional_keys = [key for key, default in schema.optional_defaults.items() if values[key] != default]
        entries = (f"{key}={_encode_value(values[key])}" for key in (*schema.keys, *optional_keys))
        return f"{schema.name}({', '.join(entries)})"
    raise TypeError(
        f"cannot digest a value of type {type(value).__qualname__}, "
        "expected a scalar, path, tuple, list, dict or dataclass with a digest_schema"
    )
