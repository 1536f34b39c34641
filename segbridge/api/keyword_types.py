"""The types of the API's option keywords. Only static type checkers import this module.

Generated from shared/config/options.py by `python -m tests.compatibility.keyword_types`. Do not edit.
"""

from collections.abc import Callable, Mapping
from typing import Required, TypedDict

from segbridge.api.arguments import Names, PathLike
from shared.config.options import BankKind, LabelSelection, OutputFormat, Strategy
from shared.config.plan import Size
from shared.networks.segmenter import Segmenter


class TrainingKeywords(TypedDict, total=False):
    """The public options of `TrainingOptions`."""

    labels: LabelSelection | None
    preset: str
    size: Size | None
    dimensions: int | None
    encoder: str | None
    bank: BankKind
    hold_out: Names
    channels: Names
    steps: int | None
    settings: Mapping[str, object] | None
    seed: int
    device: str


class ValidationKeywords(TypedDict, total=False):
    """The public options of `ValidationOptions`."""

    folds: int | None
    nsd_tolerance: float
    labels: LabelSelection | None
    preset: str
    size: Size | None
    dimensions: int | None
    encoder: str | None
    bank: BankKind
    hold_out: Names
    channels: Names
    steps: int | None
    settings: Mapping[str, object] | None
    seed: int
    device: str


class FederationKeywords(TypedDict, total=False):
    """The public options of `FederationOptions`."""

    members: Required[Names]
    strategy: Strategy
    mu: float
    round_steps: int
    patience: float
    min_members: int | None
    preset: str
    steps: int | None
    size: Size | None
    dimensions: int | None
    seed: int


class MemberKeywords(TypedDict, total=False):
    """The public options of `MemberOptions`."""

    patience: float
    labels: LabelSelection | None
    channels: Names
    hold_out: Names
    device: str


class AdaptationKeywords(TypedDict, total=False):
    """The public options of `AdaptationOptions`."""

    method: str | Callable[..., Segmenter]
    standby: bool
    settings: Mapping[str, object] | None
    channels: Names
    steps: int | None
    seed: int
    device: str


class SuggestionKeywords(TypedDict, total=False):
    """The public options of `SuggestionOptions`."""

    count: int
    random: bool
    channels: Names
    seed: int
    device: str


class LabelImportKeywords(TypedDict, total=False):
    """The public options of `LabelImportOptions`."""

    reader: str | None
    labels: LabelSelection | None
    sparse_slices: bool
    channels: Names
    device: str


class FinetuningKeywords(TypedDict, total=False):
    """The public options of `FinetuningOptions`."""

    steps: int | None
    model: int | None
    reader: str | None
    labels: LabelSelection | None
    sparse_slices: bool
    channels: Names
    seed: int
    device: str


class PredictionKeywords(TypedDict, total=False):
    """The public options of `PredictionOptions`."""

    model: int | None
    overwrite: bool
    measurements: bool
    overlap: float
    channels: Names
    format: OutputFormat
    device: str


class ServiceKeywords(TypedDict, total=False):
    """The public options of `ServiceOptions`."""

    images: PathLike | None
    poll_seconds: float
    settle_seconds: float
    always_newest: bool
    dicom_listen: str | None
    dicom_send: str | None
    dicomweb: str | None
    metrics_listen: str | None
    method: str | Callable[..., Segmenter]
    channels: Names
    format: OutputFormat
    steps: int | None
    device: str
