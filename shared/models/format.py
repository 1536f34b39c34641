"""The three files of a model, in a site or a bundle, and their validation. Built-in networks need no torch."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import Field, model_validator
from safetensors import SafetensorError

from shared.config.auxiliary import MAX_AUXILIARY_NETWORKS, validate_auxiliary_plan
from shared.config.calibration import DiceCalibration
from shared.config.cohort import CohortStatistics, HeldOutDice
from shared.config.network import REGISTRY_NAME_PATTERN
from shared.config.options import BankKind
from shared.config.plan import Plan
from shared.config.validation import check_condition
from shared.mixtures.bank import MixtureBank
from shared.networks.shapes import compute_feature_count, compute_weight_shapes
from shared.storage.keys import from_stored_dict, get_field_names_by_key
from shared.storage.schemas import StrictSchema, format_validation_error

METADATA_FILENAME = "model.json"
WEIGHTS_FILENAME = "weights.safetensors"
BANK_FILENAME = "bank.safetensors"
MODEL_FILENAMES = (METADATA_FILENAME, WEIGHTS_FILENAME, BANK_FILENAME)

TensorType = TypeVar("TensorType")


class ModelMetadata(StrictSchema):
    """The schema of model.json."""

    plan: Plan
    cohort: CohortStatistics
    preset: str = Field(pattern=REGISTRY_NAME_PATTERN)
    step_count: Annotated[int, Field(alias="steps", ge=1)]
    bank_kind: Annotated[BankKind, Field(alias="bank")]
    held_out_dice: Annotated[HeldOutDice | None, Field(alias="held_out")] = None
    """None unless enough patients were held out to pool their scores."""
    auxiliary_plans: tuple[Plan, ...] = Field(default=(), max_length=MAX_AUXILIARY_NETWORKS)
    calibration: DiceCalibration | None = None

    @model_validator(mode="after")
    def _validate_auxiliary_plans(self) -> "ModelMetadata":
        for plan in self.auxiliary_plans:
            validate_auxiliary_plan(plan, self.plan)
        check_condition(self.auxiliary_plans or not self.calibration, "calibration needs auxiliary_plans, got none")
        return self

    @model_validator(mode="after")
    def _validate_structure_counts(self) -> "ModelMetadata":
        expected_count = len(self.plan.structures)
        counts = {"cohort": len(self.cohort.structures)}
        if self.held_out_dice:
            counts["held_out"] = len(self.held_out_dice.structure_dice)
        for key, count in counts.items():
            check_condition(count == expected_count, f"{key} has {count} structures, expected {expected_count}")
        return self


@dataclass(frozen=True, eq=False)
class ValidatedModel:
    """A source model whose files are consistent, have finite values and contain no additional data."""

    metadata: ModelMetadata
    bank: MixtureBank
    parameter_count: int

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "ValidatedModel":
        """Validate the contents of `MODEL_FILENAMES`, by name. Raises ValueError for the first error."""
        try:
            metadata = ModelMetadata.from_json(files[METADATA_FILENAME])
        except ValueError as error:
            raise ValueError(format_validation_error(error)) from error
        weights = read_tensors(files[WEIGHTS_FILENAME])
        plans = (metadata.plan, *metadata.auxiliary_plans)
        for state_dict, plan in zip(split_weights(weights, len(metadata.auxiliary_plans)), plans, strict=True):
            _validate_weights(state_dict, plan)
        bank = read_bank(files[BANK_FILENAME], metadata.plan)
        return cls(metadata, bank, parameter_count=sum(tensor.size for tensor in weights.values()))

    @property
    def min_pool_size(self) -> int:
        """The smallest number of patients that any released statistic pools."""
        return min(self.min_cohort_pool_size, int(self.bank.patient_counts[self.bank.weights > 0].min()))

    @property
    def min_cohort_pool_size(self) -> int:
        """`min_pool_size` without the mixture bank."""
        cohort = self.metadata.cohort
        pooled_statistics = (cohort, *cohort.structures, self.metadata.held_out_dice, self.metadata.calibration)
        return min(statistics.patient_count for statistics in pooled_statistics if statistics)


def get_auxiliary_prefix(index: int) -> str:
    """Return the prefix of the tensor names of auxiliary network `index` in the weights file."""
    return f"auxiliary.{index}."


def split_weights(weights: Mapping[str, TensorType], auxiliary_count: int) -> list[dict[str, TensorType]]:
    """Return the state dicts of the primary network and then of each auxiliary network."""
    prefixes = tuple(map(get_auxiliary_prefix, range(auxiliary_count)))
    primary_state_dict = {name: tensor for name, tensor in weights.items() if not name.startswith(prefixes)}
    return [primary_state_dict] + [
        {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        for prefix in prefixes
    ]


def _validate_weights(weights: Mapping[str, np.ndarray], plan: Plan) -> None:
    expected_shapes = compute_weight_shapes(plan)
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    for name in sorted(shapes.keys() | expected_shapes.keys()):
        if shapes.get(name) != expected_shapes.get(name):
            raise ValueError(
                f"the weights do not fit network {plan.network.kind!r}: the shape of tensor {name[:200]!r} is "
                f"{shapes.get(name, 'absent')}, expected {expected_shapes.get(name, 'no such tensor')}"
            )
    for name, tensor in weights.items():
        validate_tensor(name, tensor)


def validate_tensor(name: str, tensor: np.ndarray) -> None:
    """Raise ValueError if an entry of a state dict has the wrong dtype, a non-finite value or a negative variance."""
    expected_dtype = np.dtype(np.float32 if tensor.ndim else np.int64)
    if tensor.dtype != expected_dtype:
        raise ValueError(f"tensor {name!r} has the wrong type {tensor.dtype}, expected {expected_dtype}")
    check_condition(np.isfinite(tensor).all(), f"tensor {name!r} is not finite: it contains NaN or infinity")
    if name.endswith("running_var") and (tensor < 0).any():
        raise ValueError(f"tensor {name!r} has the negative variance {tensor.min()}, expected 0 or more")


def read_bank(data: bytes, plan: Plan) -> MixtureBank:
    """Parse bank.safetensors and validate it against `plan`. Raises ValueError if it is invalid."""
    return build_bank(read_tensors(data), plan)


def build_bank(arrays: Mapping[str, np.ndarray], plan: Plan) -> MixtureBank:
    """Construct a bank from its arrays by stored key. Raises ValueError if it does not match `plan`."""
    expected_keys = get_field_names_by_key(MixtureBank).keys()
    check_condition(
        arrays.keys() == expected_keys,
        f"the bank has the wrong fields {reprlib.repr(sorted(arrays))}, expected {sorted(expected_keys)}",
    )
    bank = from_stored_dict(MixtureBank, arrays)
    bank.validate(class_count=plan.class_count, feature_count=compute_feature_count(plan))
    return bank


def read_tensors(data: bytes) -> dict[str, np.ndarray]:
    """Parse a safetensors file. Raises ValueError if it is malformed or has metadata, which could carry any text."""
    try:
        tensors = safetensors.numpy.load(data)
    except (SafetensorError, KeyError) as error:  # KeyError means a dtype that NumPy lacks.
        raise ValueError("a tensor file is malformed, expected safetensors with NumPy dtypes") from error
    header_size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + header_size])
    check_condition("__metadata__" not in header, "a tensor file has free text in __metadata__, expected only tensors")
    return tensors
