"""Generate segbridge/api/keyword_types.py, through which static type checkers see the API's option keywords.

After changing shared/config/options.py: python -m tests.compatibility.keyword_types
"""

from pathlib import Path

from segbridge.api.arguments import list_keyword_parameters
from shared.config import options
from shared.config.option_schema import CommandOptions

MODULE_PATH = Path(__file__).parents[2] / "segbridge/api/keyword_types.py"

HEADER = '''"""The types of the API's option keywords. Only static type checkers import this module.

Generated from shared/config/options.py by `python -m tests.compatibility.keyword_types`. Do not edit.
"""

from collections.abc import Callable, Mapping
from typing import Required, TypedDict

from segbridge.api.arguments import Names, PathLike
from shared.config.options import BankKind, LabelSelection, OutputFormat, Strategy
from shared.config.plan import Size
from shared.networks.segmenter import Segmenter
'''


def list_options_classes():
    """Return the options class of each command, in declaration order."""
    classes = [value for name, value in vars(options).items() if isinstance(value, type) and not name.startswith("_")]
    return [value for value in classes if CommandOptions in value.__mro__[1:]]


def generate_module():
    """Return the module's source: one TypedDict for each options class."""
    lines = []
    for options_class in list_options_classes():
        name = options_class.__name__
        lines += ["", "", f"class {name.removesuffix('Options')}Keywords(TypedDict, total=False):"]
        lines += [f'    """The public options of `{name}`."""', ""]
        for parameter in list_keyword_parameters(options_class):
            is_required = parameter.default is parameter.empty
            annotation = f"Required[{parameter.annotation}]" if is_required else parameter.annotation
            lines.append(f"    {parameter.name}: {annotation}")
    return HEADER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    MODULE_PATH.write_text(generate_module())
