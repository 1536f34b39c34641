"""List the public Python signatures and the command line's commands, arguments and flags.

To pin a new release: python -m tests.compatibility.interface > tests/stored/interface-VERSION.txt
"""

import inspect

import typer.main

import segbridge
from segbridge.cli.app import app


def _iterate_public_callables():
    for name in segbridge.__all__:
        value = getattr(segbridge, name)
        if inspect.isfunction(value) or name == "HospitalCertificates":
            yield name, value
    for class_name in ("Source", "Target", "Coordinator", "Member"):
        site_class = getattr(segbridge, class_name)
        yield class_name, site_class
        for name, value in inspect.getmembers(site_class, inspect.isroutine):
            if not name.startswith("_"):
                yield f"{class_name}.{name}", value


def _iterate_python_lines():
    yield from (f"python {name}" for name in segbridge.__all__)
    for class_name in ("Source", "Target"):
        properties = inspect.getmembers(getattr(segbridge, class_name), lambda value: isinstance(value, property))
        yield from (f"python {class_name}.{name}" for name, _ in properties)
    for name, function in _iterate_public_callables():
        parameters = inspect.signature(function).parameters.values()
        required_names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        yield f"python {name}({', '.join(required_names)})"
        for index, parameter in enumerate(parameters):
            position = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else index
            yield f"python {name} {position} {parameter.name}"


def _iterate_command_lines(command, path):
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield f"{path} takes {sum(argument.required for argument in arguments)} argument(s)"
    for parameter in command.params:
        if parameter.param_type_name == "option":
            suffix = " (required)" if parameter.required else ""
            yield from (f"{path} {flag}{suffix}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _iterate_command_lines(subcommand, f"{path} {name}")


def list_interface():
    """Return one line for each element of the public interface."""
    return {*_iterate_python_lines(), *_iterate_command_lines(typer.main.get_command(app), "segbridge")}


if __name__ == "__main__":
    print("\n".join(sorted(list_interface())))
