"""The message kinds and schemas that a coordinator and its members exchange. Unknown fields are rejected."""

import math
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field, model_validator

from protocol.site.identity import Name
from shared.config.cohort import CohortStatistics
from shared.config.plan import MAX_CHANNELS, Plan
from shared.config.preprocessing import PreprocessingConfig, Triple
from shared.config.structure import Structure
from shared.storage.schemas import StrictSchema
from shared.training.supervised import TrainingConfig
from source_site.training.presets import PRESETS

FINGERPRINT = "query.survey"
PREPARE = "query.prepare"
TRAIN = "train"
CALIBRATE = "query.calibrate"
BANK = "query.bank"
DELIVER = "query.deliver"

_MAX_LEARNING_RATE_FACTOR = 2.0  # Local training must remain stable between two aggregations.

Length = Annotated[float, Field(ge=1e-3, le=1e6)]
Count = Annotated[int, Field(ge=1, le=10**7)]


class DatasetSummary(StrictSchema):
    """A member's input to the plan. Lengths are medians over its patients, in mm, to two significant digits."""

    patient_count: Annotated[Count, Field(alias="patients")]
    min_patient_count: Annotated[Count, Field(alias="min_patients")]
    channels: tuple[Name, ...] = Field(min_length=1, max_length=MAX_CHANNELS)
    structures: tuple[Structure, ...] = Field(min_length=1)
    axis_directions: Annotated[tuple[Triple, Triple, Triple], Field(alias="frame")]
    spacing: tuple[Length, Length, Length]
    extent_mm: Annotated[tuple[Length, Length, Length], Field(alias="extent")]
    body_size_mm: Annotated[float, Field(alias="body", ge=0, le=1e6)]
    has_gpu: bool

    @model_validator(mode="after")
    def _validate_geometry(self) -> "DatasetSummary":
        PreprocessingConfig(self.axis_directions, self.spacing, keep_thick_slices=False)
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in voxels of a scan with the median extent and spacing."""
        return tuple(np.maximum(np.rint(np.divide(self.extent_mm, self.spacing)), 1).astype(int).tolist())


class PreparationReply(StrictSchema):
    """A member's reply after it has preprocessed its dataset for the plan."""

    cohort: CohortStatistics
    step_count: Annotated[Count, Field(alias="steps")]
    """The step count for training on this member's dataset alone, to two significant digits."""


class FederatedRunConfig(StrictSchema):
    """The configuration of a run. Each request after the survey repeats it, so a restarted member needs no state."""

    plan: Plan
    preset: str
    seed: int = Field(ge=0, lt=1 << 63)
    step_count: Annotated[Count, Field(alias="steps")] = 1
    variable_location_classes: Annotated[tuple[Annotated[int, Field(ge=1, le=255)], ...], Field(alias="roaming")] = ()
    member_count: Annotated[Count, Field(alias="members")] = 1

    @property
    def training_config(self) -> TrainingConfig:
        """The preset's configuration, with the learning rate scaled by the square root of the member count.

        Averaging cancels part of each member's update, as a larger batch does.
        """
        preset_config = PRESETS[self.preset].training_config
        factor = min(math.sqrt(self.member_count), _MAX_LEARNING_RATE_FACTOR)
        return replace(preset_config, learning_rate=preset_config.learning_rate * factor)
