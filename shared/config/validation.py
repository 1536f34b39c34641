"""Validation shared by the configuration classes."""

import math
import reprlib

MAX_NAME_LENGTH = 100


def check_condition(condition: object, message: str) -> None:
    """Raise ValueError with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def check_range(parameter: str, value: float, minimum: float, maximum: float, unit: str = "") -> None:
    """Raise ValueError unless `minimum` <= `value` <= `maximum`. NaN is rejected."""
    if not minimum <= value <= maximum:
        raise ValueError(f"{parameter} is {value}, expected {minimum} to {maximum} {unit}".rstrip())


def check_non_negative(parameter: str, value: float) -> None:
    """Raise ValueError unless `value` is finite and >= 0."""
    if not 0 <= value < math.inf:
        raise ValueError(f"{parameter} is {value}, expected a finite number >= 0")


def check_positive(parameter: str, value: float) -> None:
    """Raise ValueError unless `value` is finite and > 0."""
    if not 0 < value < math.inf:
        raise ValueError(f"{parameter} is {value}, expected a finite number > 0")


def check_name(parameter: str, name: str) -> None:
    """Raise ValueError unless `is_valid_name(name)`."""
    if not is_valid_name(name):
        raise ValueError(f"{parameter} is {reprlib.repr(name)}, expected 1 to {MAX_NAME_LENGTH} printable characters")


def is_valid_name(text: str) -> bool:
    """Return whether `text` is non-empty, printable and at most `MAX_NAME_LENGTH` characters long."""
    return 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()
