"""Stored, sent and printed keys do not depend on Python names."""

import json
from dataclasses import dataclass, field, fields
from typing import Annotated

import pytest
from pydantic import Field

from segbridge import InputError
from segbridge.cli.terminal import print_result
from shared.storage.keys import from_stored_dict, get_field_names_by_key, stored_as, to_stored_dict
from shared.storage.overrides import apply_overrides
from shared.storage.schemas import StrictSchema, parse_json, read_toml
from tests.compatibility.keys import RESULT_TYPES, list_keys, read_pinned_keys


@dataclass(frozen=True)
class RenamedSettings:
    learning_rate: float = field(default=0.5, metadata=stored_as("rate"))


class RenamedDocument(StrictSchema):
    step_count: Annotated[int, Field(alias="steps")] = 1
    settings: RenamedSettings = RenamedSettings()


@pytest.mark.parametrize("mode", ["serialization", "validation"])
def test_keys_match_pinned_keys(mode):
    actual = list_keys(mode)
    expected = read_pinned_keys()
    assert not expected - actual, "keys were removed or renamed; give each renamed field its previous key"
    assert not actual - expected, "keys were added; pin them with `python -m tests.compatibility.keys`"


def test_api_result_attributes_keep_the_names_of_their_json_keys():
    pinned_keys = read_pinned_keys()
    for name, result_type in RESULT_TYPES.items():
        is_document = issubclass(result_type, StrictSchema)
        attributes = result_type.model_fields if is_document else [attribute.name for attribute in fields(result_type)]
        assert {f"{name} {attribute}" for attribute in attributes} <= pinned_keys


def test_document_is_constructed_by_python_name_and_serialized_by_stored_key():
    document = RenamedDocument(step_count=3, settings=RenamedSettings(learning_rate=0.25))
    assert json.loads(document.to_bytes()) == {"steps": 3, "settings": {"rate": 0.25}}
    assert RenamedDocument.from_json(document.to_bytes()) == document
    assert parse_json(document.to_bytes(), RenamedDocument, InputError, "file") == document


@pytest.mark.parametrize(
    ("json_text", "toml_text", "name"),
    [
        ('{"step_count": 3}', "step_count = 3", "step_count"),
        ('{"settings": {"learning_rate": 1}}', "settings.learning_rate = 1", "learning_rate"),
    ],
)
def test_parsing_rejects_python_names(json_text, toml_text, name, tmp_path):
    with pytest.raises(ValueError, match=name):
        RenamedDocument.from_json(json_text)
    with pytest.raises(InputError, match=name):
        parse_json(json_text.encode(), RenamedDocument, InputError, "file")
    (tmp_path / "file.toml").write_text(toml_text)
    with pytest.raises(InputError, match=name):
        read_toml(tmp_path / "file.toml", RenamedDocument, InputError)


def test_model_copy_rejects_a_name_that_is_not_a_field():
    assert RenamedDocument().model_copy(update={"step_count": 2}).step_count == 2
    with pytest.raises(TypeError, match="steps"):
        RenamedDocument().model_copy(update={"steps": 2})


def test_stored_dict_round_trip_uses_stored_keys():
    assert get_field_names_by_key(RenamedSettings) == {"rate": "learning_rate"}
    assert to_stored_dict(RenamedSettings(0.25)) == {"rate": 0.25}
    assert from_stored_dict(RenamedSettings, {"rate": 0.25}) == RenamedSettings(0.25)


def test_settings_are_overridden_by_stored_key_only():
    assert apply_overrides(RenamedSettings(), {"rate": "0.25"}, "method") == RenamedSettings(0.25)
    with pytest.raises(InputError, match="Choose from: rate"):
        apply_overrides(RenamedSettings(), {"learning_rate": 0.25}, "method")


def test_json_output_uses_stored_keys_at_every_depth(capsys):
    print_result({"items": [(RenamedSettings(),), RenamedDocument()]}, lambda _: [], True)
    expected = {"items": [[{"rate": 0.5}], {"steps": 1, "settings": {"rate": 0.5}}]}
    assert json.loads(capsys.readouterr().out) == expected
