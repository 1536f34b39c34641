"""Digests keep the values that released versions stored."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pytest
from pydicom.uid import UID

from shared.config.cohort import CohortStatistics, StructureStatistics
from shared.config.options import FederationOptions
from shared.storage.digests import compute_cache_key, digest_schema
from shared.storage.keys import stored_as
from source_site.mixtures.fitting import BankSettings
from source_site.training.presets import PRESETS
from target_site.adaptation.methods import ddfp, gmm_swd
from target_site.adaptation.registry import METHODS
from tests.helpers import create_tiny_plan

DIGEST_INPUTS = {
    "no values": (),
    "scalars": (None, True, -3, 1e-05, 0.1 + 0.2, "it's é\n", b"\x00", PurePosixPath("a/b")),
    "numpy scalars": (np.int64(3), np.float64(0.5), np.float32(0.1), np.True_),
    "containers": ((), (1,), (1, 2), [], [["a"], ("b", 2)], {}, {"a": (1,), 2: None}),
    "dicom uid": (UID("1.2.840.10008.1"),),
    "plan": (create_tiny_plan(), create_tiny_plan(3)),
    "cohort": (
        CohortStatistics(12, (StructureStatistics(10, 1.5, 0.25, True, True, False, True, 0.5), None), 2.0, (1, 2, 3)),
    ),
    "training presets": tuple(PRESETS[name].training_config for name in ("default", "plain", "ddfp-unet", "sfuda-3d")),
    "bank settings": (BankSettings(),),
    "ddfp settings": (ddfp.DEFAULT_SETTINGS, ddfp.PAPER_SETTINGS),
    "gmm-swd settings": (gmm_swd.DEFAULT_SETTINGS, gmm_swd.PAPER_SETTINGS),
    "empty settings": (METHODS["bn"].default_settings,),
    "federation options": (FederationOptions(members=("north", "south")).training_options,),
}
RELEASED_DIGESTS = {
    "no values": "2e38e77b22c314a449e91fafed92a438",
    "scalars": "d0e597fd766768734a303a55f87f0b5d",
    "numpy scalars": "a31bf2d7d58a0d4288976680418eb27b",
    "containers": "981889961f660e893a0ddf0c620cb5d1",
    "dicom uid": "f2c36df6f4ac0a88d78a7af7fa9f7430",
    "plan": "00e70ef242c76a6e92724f88506f7a5e",
    "cohort": "e547e779d280babbba65bf49ec60be78",
    "training presets": "8a84646a302ba41a650e849078ceb6b9",
    "bank settings": "c0e634cf7b06610629f264b3f304360b",
    "ddfp settings": "d464c4aa8b770083e1955d0cfaf53198",
    "gmm-swd settings": "da6f8470064cc31d3c71f8b2a8b4f58c",
    "empty settings": "4f93964494251e54813a7daa3c75601d",
    "federation options": "d2e13f10ada3d4401ba3b301f9e31310",
}


@pytest.mark.parametrize("name", DIGEST_INPUTS)
def test_digest_equals_released_value(name):
    assert compute_cache_key(*DIGEST_INPUTS[name]) == RELEASED_DIGESTS[name]


@digest_schema("Config", "rate steps")
@dataclass
class OriginalConfig:
    """Its field names are its stored keys."""

    rate: float
    steps: int


@digest_schema("Config", "rate steps")
@dataclass
class RevisedConfig:
    step_count: int = field(metadata=stored_as("steps"))
    learning_rate: float = field(metadata=stored_as("rate"))
    momentum: float = 0.0


def test_renaming_reordering_and_adding_fields_preserves_the_digest():
    assert compute_cache_key(RevisedConfig(3, 0.5)) == compute_cache_key(OriginalConfig(0.5, 3))


def test_added_field_changes_the_digest_when_it_differs_from_its_default():
    assert len({compute_cache_key(RevisedConfig(3, 0.5, momentum)) for momentum in (0.0, 0.8, 0.9)}) == 3


def test_schema_rejects_a_field_renamed_without_a_stored_key():
    with pytest.raises(TypeError, match="old_name"):
        digest_schema("Config", "old_name steps")(OriginalConfig)


class UndeclaredSubclass(OriginalConfig):
    pass


class UndeclaredTuple(NamedTuple):
    value: int


@pytest.mark.parametrize("value", [object(), {1}, np.zeros(2), UndeclaredSubclass(0.5, 3), UndeclaredTuple(1)])
def test_digest_rejects_a_value_without_an_explicit_encoding(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        compute_cache_key([{"nested": value}])
