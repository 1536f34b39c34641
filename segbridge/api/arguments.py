"""Conversion of the API's arguments, and the keywords that `shared.config.options` declares."""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from shared.config.option_schema import CommandOptions, Option
from shared.config.options import MethodSelection

PathLike = str | os.PathLike[str]
Names = str | int | Sequence[str | int]
"""One name or a sequence of names. A channel's name may be its index from 0."""

Function = TypeVar("Function", bound=Callable[..., Any])
Options = TypeVar("Options", bound=CommandOptions)


def to_name_tuple(names: Names) -> tuple[str, ...]:
    """Return `names` as a tuple of strings. A single string is one name, not a sequence of characters."""
    if isinstance(names, str | int):
        return (str(names),)
    return tuple(map(str, names))


def to_optional_path(path: PathLike | None) -> Path | None:
    """Return `path` as a `Path`, or None for None."""
    return None if path is None else Path(path)


class _KeywordType(NamedTuple):
    annotation: str
    convert: Callable[[Any], object] = lambda value: value


# The field types whose keyword has a different type. Any other keyword has the type of its field.
_KEYWORD_TYPES: dict[object, _KeywordType] = {
    tuple[str, ...]: _KeywordType("Names", to_name_tuple),
    Path | None: _KeywordType("PathLike | None", to_optional_path),
    Mapping[str, object]: _KeywordType("Mapping[str, object] | None", lambda mapping: mapping or {}),
    MethodSelection: _KeywordType("str | Callable[..., Segmenter]"),
}


def _get_keyword_type(option: Option) -> _KeywordType:
    return _KEYWORD_TYPES.get(option.field_type, _KeywordType(option.annotation))


def list_keyword_parameters(options_class: type[CommandOptions]) -> list[inspect.Parameter]:
    """Return a keyword-only parameter for each public option of `options_class`."""
    return [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=_get_keyword_type(option).annotation,
        )
        for name, option in options_class.get_public_options().items()
    ]


def document_keywords(options_class: type[CommandOptions]) -> Callable[[Function], Function]:
    """Return a decorator that shows the options in place of `**keywords`, in `inspect.signature` and `help()`."""

    def update_function(function: Function) -> Function:
        signature = inspect.signature(function)
        *explicit_parameters, _ = signature.parameters.values()
        parameters = [*explicit_parameters, *list_keyword_parameters(options_class)]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        entries = [
            textwrap.fill(f"{name}: {option.description}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name, option in options_class.get_public_options().items()
        ]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *entries])
        return function

    return update_function


def build_options(options_class: type[Options], keywords: Mapping[str, object]) -> Options:
    """Return validated options from the `**keywords` of an API call.

    Raises:
        TypeError: A keyword is unknown, or a required one is missing.
        InputError: A value is invalid.
    """
    inspect.Signature(list_keyword_parameters(options_class)).bind(**keywords)
    options = options_class.get_public_options()
    field_values = {
        options[name].field_name: _get_keyword_type(options[name]).convert(value) for name, value in keywords.items()
    }
    return options_class(**field_values)
