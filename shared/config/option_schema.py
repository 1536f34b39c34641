"""The declaration of an option, from which its Python keyword, command-line flag and validation are derived."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from inspect import Parameter, get_annotations
from typing import Any, ClassVar, get_args, get_type_hints

from shared.errors import InputError
from shared.storage.keys import get_field_names_by_key, stored_as

REQUIRED = Parameter.empty
"""The default of an option that the user must give."""

_METADATA_KEY = "option"


@dataclass(frozen=True)
class Constraint:
    """A condition on an option's value. `description` completes the sentence "NAME must be ..."."""

    description: str
    is_satisfied: Callable[[Any], bool]

    @classmethod
    def from_literal(cls, literal_type: object) -> "Constraint":
        """Return the constraint that accepts the values of a `Literal` type."""
        choices = get_args(literal_type)
        return cls(f"one of {', '.join(choices)}", lambda value: value in choices)


def declare_option(
    default: object,
    help_text: str,
    *,
    name: str | None = None,
    constraint: Constraint | None = None,
    flag: str | None = None,
    metavar: str | None = None,
) -> Any:
    """Return a dataclass field that is also a keyword of the Python API and a command-line flag.

    Args:
        default: The default value, or `REQUIRED`. Each instance gets a copy of a dict.
        help_text: The description in `--help` and in `help()`.
        name: The Python keyword and stored key, if it differs from the field's name.
        constraint: The condition that every value must satisfy, except a default of None.
        flag: The command-line flag, if it is not `name` with hyphens.
        metavar: The placeholder for the value in `--help`.
    """
    declaration = {"default": default, "help_text": help_text, "constraint": constraint, "metavar": metavar}
    metadata: dict[str, object] = {_METADATA_KEY: (flag, declaration)}
    if name:
        metadata |= stored_as(name)
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=MISSING if default is REQUIRED else default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Option:
    """The arguments of one `declare_option` call, with the name and type of its field."""

    name: str
    flag: str
    field_name: str
    field_type: Any
    annotation: str
    """The source text of `field_type`."""
    default: object
    help_text: str
    constraint: Constraint | None
    metavar: str | None

    @property
    def description(self) -> str:
        """The help text, followed by the constraint."""
        return f"{self.help_text} Must be {self.constraint.description}." if self.constraint else self.help_text

    def validate_value(self, value: object) -> None:
        """Raise `InputError` if `value` violates the constraint."""
        if self.constraint is None or (value is None and self.default is None):
            return
        if not self.constraint.is_satisfied(value):
            raise InputError(f"{self.name} must be {self.constraint.description}, got {value!r}.")


@dataclass(frozen=True, kw_only=True)
class CommandOptions:
    """The base class of a command's options. Construction validates every option."""

    inherited_options: ClassVar[tuple[str, ...]] = ()
    """The names of the base classes' options that the command accepts. The others keep their defaults."""

    def __post_init__(self) -> None:
        for option in self._collect_options().values():
            option.validate_value(getattr(self, option.field_name))

    @classmethod
    def get_public_options(cls) -> dict[str, Option]:
        """Return the options that the command accepts, by name: those declared in `cls`, then `inherited_options`."""
        options = cls._collect_options()
        declared_names = [name for name, option in options.items() if option.field_name in get_annotations(cls)]
        return {name: options[name] for name in (*declared_names, *cls.inherited_options)}

    @classmethod
    @cache
    def _collect_options(cls) -> dict[str, Option]:
        """Return every option of `cls` and its base classes, by name."""
        field_types = get_type_hints(cls)
        fields_by_name = {item.name: item for item in fields(cls)}
        options = {}
        for name, field_name in get_field_names_by_key(cls).items():
            option_field = fields_by_name[field_name]
            if _METADATA_KEY not in option_field.metadata:
                continue
            flag, declaration = option_field.metadata[_METADATA_KEY]
            options[name] = Option(
                name=name,
                flag=flag or f"--{name.replace('_', '-')}",
                field_name=field_name,
                field_type=field_types[field_name],
                annotation=str(option_field.type),
                **declaration,
            )
        return options
