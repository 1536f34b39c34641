"""The options of the long-running commands, validated before any work starts and without importing torch.

To add an option, add one `declare_option` field to the command's class. That defines the Python keyword, the
command-line flag, the help text and the validation. Then run `python -m tests.compatibility.keyword_types`, which
regenerates the keywords' types for static type checkers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from shared.config.option_schema import REQUIRED, CommandOptions, Constraint, declare_option
from shared.config.plan import Size
from shared.errors import InputError
from shared.storage.digests import digest_schema

LabelSelection = Mapping[str, int | str | Sequence[int | str]]
"""The label values or segment names that are merged into each structure, by structure name."""

MethodSelection = str | Callable[..., Any]
"""The name of a registered adaptation method, or a function from a `Task` to a `Segmenter`."""

BankKind = Literal["pooled", "per-crop"]
Strategy = Literal["fedavg", "fedprox"]
OutputFormat = str
"""A name in `shared.io.writers.registry.WRITERS`, which validates it."""

DEFAULT_NSD_TOLERANCE_MM = 2.0
"""The distance within which two surfaces agree, for the surface Dice."""

NSD_TOLERANCE_CONSTRAINT = Constraint("a finite distance of 0 mm or more", lambda value: 0 <= value < math.inf)
_AT_LEAST_ONE = Constraint("1 or more", lambda value: value >= 1)


@dataclass(frozen=True, kw_only=True)
class _InputOptions(CommandOptions):
    """The options of every command that runs a network on scans."""

    channels: tuple[str, ...] = declare_option(
        (),
        "The input channels in order, each by name or by index from 0. By default, all.",
        flag="--channel",
        metavar="CHANNEL",
    )
    device: str = declare_option("auto", "auto, cpu, cuda or cuda:N. auto uses the CPU if no GPU is usable.")


@dataclass(frozen=True, kw_only=True)
class _OptimizationOptions(_InputOptions):
    """The options of every command that optimizes weights."""

    step_count: int | None = declare_option(
        None,
        "The number of optimizer steps. By default, derived from the dataset.",
        name="steps",
        constraint=_AT_LEAST_ONE,
    )
    seed: int = declare_option(
        0,
        "The random seed. The same seed and thread count give the same result.",
        constraint=Constraint("from 0 to 2^63 - 1", lambda value: 0 <= value < 1 << 63),
    )
    settings: Mapping[str, object] = declare_option(
        {},
        "Overrides of the mixture bank's or the adaptation method's hyperparameters, as listed in docs/papers.md.",
        flag="--set",
        metavar="NAME=VALUE",
    )


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(_OptimizationOptions):
    """The options of `source train`."""

    inherited_options: ClassVar[tuple[str, ...]] = ("channels", "steps", "settings", "seed", "device")

    labels: LabelSelection | None = declare_option(
        None,
        "The structures to segment, each with the label values or segment names to merge into it. By default, all.",
        flag="--label",
        metavar="NAME=VALUE[,VALUE]",
    )
    preset: str = declare_option(
        "default",
        "The network and training configuration: default, plain, or a paper's (ddfp-unet, ddfp-deeplab, sfuda-3d).",
    )
    size: Size | None = declare_option(
        None,
        "The network size. By default, small, and large for a paper's preset on a GPU.",
        constraint=Constraint.from_literal(Size),
    )
    dimension_count: int | None = declare_option(
        None,
        "The network's spatial dimensions. By default, derived from the dataset.",
        name="dimensions",
        constraint=Constraint("2 or 3", lambda value: value in (2, 3)),
    )
    encoder: str | None = declare_option(
        None,
        "A pretrained encoder: dinov2-small, which is downloaded from Hugging Face, or a directory with its weights.",
    )
    bank_kind: BankKind = declare_option(
        "pooled",
        "The kind of Gaussian mixture bank. per-crop is the paper's, and can identify patients.",
        name="bank",
        constraint=Constraint.from_literal(BankKind),
    )
    held_out_cases: tuple[str, ...] = declare_option(
        (),
        "The cases whose patients are held out of training, for validation and the membership inference audit.",
        name="hold_out",
        metavar="CASE",
    )


@dataclass(frozen=True, kw_only=True)
class ValidationOptions(TrainingOptions):
    """The options of `source validate`: its own, and all those of `source train`."""

    inherited_options: ClassVar[tuple[str, ...]] = tuple(TrainingOptions.get_public_options())

    fold_count: int | None = declare_option(
        None,
        "The number of folds, each of which trains a model. By default 5, or the number of patients if that is lower.",
        name="folds",
        constraint=Constraint("2 or more", lambda value: value >= 2),
    )
    nsd_tolerance_mm: float = declare_option(
        DEFAULT_NSD_TOLERANCE_MM,
        "The distance in mm within which two surfaces agree, for the surface Dice (NSD).",
        name="nsd_tolerance",
        constraint=NSD_TOLERANCE_CONSTRAINT,
    )


@digest_schema(
    "FederationOptions",
    "channels steps seed device settings labels preset size dimensions bank hold_out members strategy mu "
    "round_steps patience min_members",
)
@dataclass(frozen=True, kw_only=True)
class FederationOptions(TrainingOptions):
    """The options of `federation coordinate`. `step_count` applies to each member."""

    inherited_options: ClassVar[tuple[str, ...]] = ("preset", "steps", "size", "dimensions", "seed")

    members: tuple[str, ...] = declare_option(
        REQUIRED,
        "The trusted source sites that train the model.",
        constraint=Constraint("two or more distinct names", lambda names: 2 <= len(names) == len(set(names))),
        flag="--member",
        metavar="NAME",
    )
    strategy: Strategy = declare_option(
        "fedavg",
        "The federated learning algorithm. fedprox penalizes a member's distance from the global weights.",
        constraint=Constraint.from_literal(Strategy),
    )
    proximal_mu: float = declare_option(
        0.01,
        "The weight of FedProx's proximal term.",
        name="mu",
        constraint=Constraint("above 0 and at most 100", lambda value: 0 < value <= 100),
    )
    steps_per_round: int = declare_option(
        50, "The number of local optimizer steps in each round.", name="round_steps", constraint=_AT_LEAST_ONE
    )
    timeout_seconds: float = declare_option(
        600.0,
        "The timeout in seconds for the remaining members, after a quorum has replied.",
        name="patience",
        constraint=Constraint("from 0 to 1,000,000", lambda value: 0 <= value <= 1e6),
    )
    min_member_count: int | None = declare_option(
        None,
        "The quorum: the number of members whose replies complete a round. By default, more than half.",
        name="min_members",
        constraint=_AT_LEAST_ONE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quorum > len(self.members):
            raise InputError(
                f"min_members must be at most the number of members, {len(self.members)}, got {self.min_member_count}."
            )

    @property
    def quorum(self) -> int:
        """The minimum number of replies that complete a round."""
        return self.min_member_count or len(self.members) // 2 + 1

    @property
    def training_options(self) -> FederationOptions:
        """A copy with fixed values for the options that may change when a run is resumed."""
        return replace(self, timeout_seconds=0.0, min_member_count=None)


@dataclass(frozen=True, kw_only=True)
class MemberOptions(TrainingOptions):
    """The options of `federation join`. The coordinator chooses the other training options."""

    inherited_options: ClassVar[tuple[str, ...]] = ("labels", "channels", "hold_out", "device")

    timeout_seconds: float = declare_option(
        3600.0, "The timeout in seconds for connecting or reconnecting to the coordinator.", name="patience"
    )


@dataclass(frozen=True, kw_only=True)
class AdaptationOptions(_OptimizationOptions):
    """The options of `target adapt`."""

    inherited_options: ClassVar[tuple[str, ...]] = ("settings", "channels", "steps", "seed", "device")

    method: MethodSelection = declare_option(
        "auto",
        "The adaptation method: auto, ddfp, gmm-swd, self-training, bn or none. "
        "auto selects among them by quality score.",
    )
    standby: bool = declare_option(
        False, "Store the result without activating it. Try it with `predict --model`, and activate it with `use`."
    )


@dataclass(frozen=True, kw_only=True)
class SuggestionOptions(_OptimizationOptions):
    """The options of `target suggest`."""

    inherited_options: ClassVar[tuple[str, ...]] = ("channels", "seed", "device")

    count: int = declare_option(3, "The number of cases to suggest.", constraint=_AT_LEAST_ONE)
    random: bool = declare_option(False, "Choose at random, which gives an unbiased verified accuracy.")


@dataclass(frozen=True, kw_only=True)
class LabelImportOptions(_OptimizationOptions):
    """The options of `target corrections import`."""

    inherited_options: ClassVar[tuple[str, ...]] = ("channels", "device")

    reader: str | None = declare_option(
        None,
        "The person who made or accepted the label files. By default, the login name.",
        constraint=Constraint(
            "1 to 200 printable characters", lambda name: name.isprintable() and 0 < len(name.strip()) <= 200
        ),
        metavar="NAME",
    )
    labels: LabelSelection | None = declare_option(
        None,
        "The model's structures that the label files cover, each with the label values or segment names to read as it. "
        "By default, those that each file names or contains.",
        flag="--label",
        metavar="NAME=VALUE[,VALUE]",
    )
    sparse_slices: bool = declare_option(
        False, "Treat the slices without any label as not annotated, instead of as background."
    )


@dataclass(frozen=True, kw_only=True)
class FinetuningOptions(LabelImportOptions):
    """The options of `target finetune`."""

    inherited_options: ClassVar[tuple[str, ...]] = ("reader", "labels", "sparse_slices", "channels", "seed", "device")

    step_count: int | None = declare_option(
        None, "The number of optimizer steps in each fold. By default, 240.", name="steps", constraint=_AT_LEAST_ONE
    )
    model: int | None = declare_option(None, "The number of the model to fine-tune. By default, the active model.")


@dataclass(frozen=True, kw_only=True)
class _OutputOptions(_InputOptions):
    """The options of every command that writes segmentations."""

    format: OutputFormat = declare_option(
        "nifti", "The file format of the segmentations. dicom-seg and rtstruct require DICOM input."
    )


@dataclass(frozen=True, kw_only=True)
class PredictionOptions(_OutputOptions):
    """The options of `target predict`."""

    inherited_options: ClassVar[tuple[str, ...]] = ("channels", "format", "device")

    model: int | None = declare_option(None, "A model number from `segbridge models`. By default, the active model.")
    overwrite: bool = declare_option(False, "Replace output files that another program wrote or edited.")
    measurements: bool = declare_option(
        False, "Also write a DICOM SR of volumes and quality for each case. It requires a DICOM --format."
    )
    overlap: float = declare_option(
        0.5,
        "The overlap of sliding windows: 1 - stride / patch size.",
        constraint=Constraint("at least 0 and below 1", lambda value: 0 <= value < 1),
    )


@dataclass(frozen=True, kw_only=True)
class ServiceOptions(AdaptationOptions, _OutputOptions):
    """The options of `target serve`."""

    inherited_options: ClassVar[tuple[str, ...]] = ("method", "channels", "format", "steps", "device")

    images: Path | None = declare_option(
        None, "The scans to adapt on. By default, the latest that the service received."
    )
    poll_seconds: float = declare_option(
        600.0,
        "The interval in seconds between checks for a newer release.",
        constraint=Constraint("above 0", lambda value: value > 0),
        flag="--poll",
    )
    settle_seconds: float = declare_option(
        30.0,
        "The time in seconds for which nothing must arrive for a scan before it is read.",
        constraint=Constraint("0 or more", lambda value: value >= 0),
        flag="--settle",
    )
    always_newest: bool = declare_option(False, "Activate a new release even if its quality score is lower.")
    dicom_listen: str | None = declare_option(
        None, "Receive scans by DICOM C-STORE at this address.", metavar="HOST:PORT"
    )
    dicom_send: str | None = declare_option(
        None, "Send results by DICOM C-STORE to this receiver.", metavar="AE_TITLE@HOST:PORT"
    )
    dicomweb: str | None = declare_option(
        None, "The DICOMweb archive to retrieve scans from, and to send results to.", metavar="URL"
    )
    metrics_listen: str | None = declare_option(None, "Serve Prometheus metrics at this address.", metavar="HOST:PORT")
