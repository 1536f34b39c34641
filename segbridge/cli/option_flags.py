"""Command-line flags derived from the declarations in `shared.config.options`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import typer

from shared.config.option_schema import REQUIRED, CommandOptions, Option
from shared.config.options import LabelSelection, MethodSelection
from shared.errors import InputError
from shared.io.writers.registry import WRITERS

Command = Callable[..., None]


def parse_setting_overrides(assignments: list[str]) -> dict[str, object]:
    """Parse values such as `--set layers=0,1`. `apply_overrides` later converts each to its setting's type."""
    overrides: dict[str, object] = {}
    for assignment in assignments:
        name, value = _split_assignment(assignment, flag="--set", expected_form="NAME=VALUE")
        overrides[name.replace("-", "_")] = value.rstrip(",").split(",") if "," in value else value
    return overrides


def parse_label_selection(assignments: list[str] | None) -> dict[str, list[int | str]]:
    """Parse values such as `--label kidney=2,3`. A value that is not a number is a label or segment name."""
    selection: dict[str, list[int | str]] = {}
    for assignment in assignments or ():
        name, value_list = _split_assignment(assignment, flag="--label", expected_form="NAME=VALUE[,VALUE]")
        values = [value.strip() for value in value_list.split(",")]
        selection.setdefault(name, []).extend(int(value) if value.isdecimal() else value for value in values)
    return selection


def _split_assignment(assignment: str, *, flag: str, expected_form: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in assignment.partition("="))
    if not (name and value):
        raise typer.BadParameter(f"expected {expected_form}, got {assignment!r}.", param_hint=flag)
    return name, value


class _FlagType(NamedTuple):
    annotation: Any
    parse: Callable[[Any], object] = lambda value: value


_REPEATABLE = list[str] | None

# The field types that Typer cannot parse. Any other flag has the type of its field.
_FLAG_TYPES: dict[object, _FlagType] = {
    tuple[str, ...]: _FlagType(_REPEATABLE, tuple),
    LabelSelection | None: _FlagType(_REPEATABLE, parse_label_selection),
    Mapping[str, object]: _FlagType(_REPEATABLE, parse_setting_overrides),
    MethodSelection: _FlagType(str),
}


# The options whose choices are the names in a registry, which `shared.config` is too low a layer to import.
_REGISTRIES = {"format": WRITERS}


def _get_flag_type(option: Option) -> _FlagType:
    if option.name in _REGISTRIES:
        return _FlagType(Literal[*_REGISTRIES[option.name]])
    return _FLAG_TYPES.get(option.field_type, _FlagType(option.field_type))


def create_flag(options_class: type[CommandOptions], name: str, *, flag: str | None = None) -> Any:
    """Return the `typer.Option` for the option `name`, which rejects an invalid value as a usage error."""
    option = options_class.get_public_options()[name]
    flag_type = _get_flag_type(option)

    def validate_flag(value: object) -> object:
        if value is not None:
            try:
                option.validate_value(flag_type.parse(value))
            except InputError as error:
                raise typer.BadParameter(str(error)) from error
        return value

    help_text = option.description
    if flag_type.annotation is _REPEATABLE:
        help_text += " Repeat the flag for each."
    return typer.Option(flag or option.flag, help=help_text, metavar=option.metavar, callback=validate_flag)


def _create_parameter(options_class: type[CommandOptions], option: Option) -> inspect.Parameter:
    annotation = _get_flag_type(option).annotation
    has_empty_default = annotation is _REPEATABLE and option.default is not REQUIRED
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if has_empty_default else option.default,
        annotation=Annotated[annotation, create_flag(options_class, option.name)],
    )


def add_option_flags(options_class: type[CommandOptions]) -> Callable[[Command], Command]:
    """Return a decorator that gives a command one flag for each public option of `options_class`.

    The command's last parameter, `**keywords`, receives the values in the form that the Python API takes.
    """
    options = options_class.get_public_options()

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            for name, option in options.items():
                value = arguments.pop(name)
                if value is not None:
                    arguments[name] = _get_flag_type(option).parse(value)
            command(**arguments)

        *explicit_parameters, _ = inspect.signature(command).parameters.values()
        option_parameters = [_create_parameter(options_class, option) for option in options.values()]
        # Typer builds a command from its function's signature.
        vars(run_command)["__signature__"] = inspect.Signature([*explicit_parameters, *option_parameters])
        return run_command

    return decorate_command
