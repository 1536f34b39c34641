"""The exception hierarchy. Each message is written for the operator."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

ChoiceT = TypeVar("ChoiceT")


class SegbridgeError(Exception):
    """The base class of expected errors. The message gives the cause and the remedy."""


class InputError(SegbridgeError):
    """Scans, labels or options that cannot be used."""


class SiteError(SegbridgeError):
    """A site directory that is missing, damaged, busy or not ready for the request."""


class PolicyError(SegbridgeError):
    """A release that the site's policy forbids."""


class BundleError(SegbridgeError):
    """A bundle that failed verification."""


class TransportError(SegbridgeError):
    """A connection between sites that failed or was rejected."""


class TrainingError(SegbridgeError):
    """An optimization that produced no usable model."""


class DeviceWarning(RuntimeWarning):
    """A GPU is present but unusable, so another device was selected."""


def raise_input_errors(problems: Sequence[str]) -> None:
    """Raise one error that lists every problem, if there are any."""
    if problems:
        raise InputError("\n".join(problems))


def lookup_choice(kind: str, name: str, choices: Mapping[str, ChoiceT]) -> ChoiceT:
    """Return `choices[name]`, or raise an InputError that lists the valid names of this `kind`, such as "preset"."""
    if name not in choices:
        raise InputError(f"There is no {kind} {name!r}. Choose from: {', '.join(choices)}.")
    return choices[name]
