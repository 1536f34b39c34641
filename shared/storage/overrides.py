"""User overrides of the fields of a frozen settings dataclass."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from shared.errors import InputError, lookup_choice
from shared.storage.keys import to_stored_dict
from shared.storage.schemas import format_validation_error

SettingsT = TypeVar("SettingsT", bound=Any)


def apply_overrides(settings: SettingsT, overrides: Mapping[str, object], owner: str) -> SettingsT:
    """Return a validated copy of `settings` with `overrides` applied by stored key, the name that `--set` takes."""
    current_values = to_stored_dict(settings)
    for name in overrides:
        if not current_values:
            raise InputError(f"{owner} has no settings, so {name!r} cannot be set.")
        lookup_choice(f"{owner} setting", name, current_values)
    try:
        return TypeAdapter(type(settings)).validate_python(current_values | dict(overrides))
    except ValidationError as error:
        reason = format_validation_error(error).removeprefix("document: ")
        raise InputError(f"The {owner} settings are not valid: {reason}.") from error
