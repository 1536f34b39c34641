"""One option declaration defines the Python keyword, the command-line flag, the help text and the validation."""

import inspect
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import segbridge
from segbridge.api.arguments import build_options, document_keywords
from segbridge.cli.app import app
from segbridge.cli.option_flags import add_option_flags
from shared.config.option_schema import Constraint, declare_option
from shared.config.options import FederationOptions, PredictionOptions, ServiceOptions, TrainingOptions
from tests.compatibility import keyword_types


@dataclass(frozen=True, kw_only=True)
class ExtendedOptions(TrainingOptions):
    inherited_options = ("labels", "channels", "settings")

    fold_count: int = declare_option(
        5, "The number of folds.", name="folds", constraint=Constraint("2 or more", lambda value: value >= 2)
    )


@document_keywords(ExtendedOptions)
def validate_model(data, **keywords):
    """Validate a model."""
    return build_options(ExtendedOptions, keywords)


def test_declared_option_becomes_a_documented_and_validated_keyword():
    assert inspect.signature(validate_model).parameters["folds"].default == 5
    assert "folds: The number of folds. Must be 2 or more." in validate_model.__doc__
    assert validate_model("data", folds=3, channels="T1") == ExtendedOptions(fold_count=3, channels=("T1",))
    with pytest.raises(segbridge.InputError, match="folds must be 2 or more, got 1"):
        validate_model("data", folds=1)


def test_declared_option_becomes_a_documented_and_validated_flag():
    extended_app = typer.Typer(rich_markup_mode=None)
    received_options = []

    @extended_app.command()
    @add_option_flags(ExtendedOptions)
    def run_validation(**keywords):
        received_options.append(validate_model("data", **keywords))

    runner = CliRunner()
    runner.invoke(extended_app, [])
    runner.invoke(extended_app, ["--folds", "3", "--label", "kidney=2,left", "--set", "a-b=0,1", "--channel", "T1"])
    assert received_options == [
        ExtendedOptions(),
        ExtendedOptions(fold_count=3, labels={"kidney": [2, "left"]}, settings={"a_b": ["0", "1"]}, channels=("T1",)),
    ]
    assert "The number of folds." in runner.invoke(extended_app, ["--help"]).output
    result = runner.invoke(extended_app, ["--folds", "1"])
    assert result.exit_code == 2
    assert "folds must be 2 or more, got 1" in result.stderr


@pytest.mark.parametrize(
    ("options_class", "keywords", "name"),
    [
        (TrainingOptions, {"step_count": 3}, "step_count"),
        (PredictionOptions, {"backup_existing": True}, "backup_existing"),
        (FederationOptions, {"members": ["a", "b"], "device": "cpu"}, "device"),
        (FederationOptions, {}, "members"),
    ],
)
def test_unknown_or_missing_keyword_raises_type_error(options_class, keywords, name):
    with pytest.raises(TypeError, match=name):
        build_options(options_class, keywords)


@pytest.mark.parametrize(
    ("options_class", "keywords", "message"),
    [
        (TrainingOptions, {"bank": None}, "bank must be one of pooled, per-crop, got None"),
        (PredictionOptions, {"overlap": float("nan")}, "overlap must be at least 0 and below 1, got nan"),
        (FederationOptions, {"members": ["a", "a"]}, "members must be two or more distinct names"),
        (FederationOptions, {"members": ["a", "b"], "min_members": 3}, "number of members, 2, got 3"),
    ],
)
def test_invalid_value_error_names_keyword_expected_and_received_values(options_class, keywords, message):
    with pytest.raises(segbridge.InputError, match=message):
        build_options(options_class, keywords)


def test_service_flags_reach_the_options(tmp_path, monkeypatch):
    received_keywords = {}
    segbridge.Target.init(tmp_path / "site", name="south")
    monkeypatch.setattr("segbridge.cli.target.install_signal_handlers", lambda: None)
    monkeypatch.setattr(segbridge.Target, "serve", lambda _, source, **keywords: received_keywords.update(keywords))
    arguments = ["target", "serve", str(tmp_path / "site"), "--from", "address", "--inbox", "in", "--outbox", "out"]
    CliRunner().invoke(app, [*arguments, "--poll", "5", "--always-newest", "--images", "scans"], catch_exceptions=False)
    for name in ("inbox", "outbox", "stop"):
        del received_keywords[name]
    options = build_options(ServiceOptions, received_keywords)
    assert options == ServiceOptions(poll_seconds=5, settle_seconds=30, always_newest=True, images=Path("scans"))


def test_generated_keyword_types_are_current():
    expected_source = keyword_types.generate_module()
    assert keyword_types.MODULE_PATH.read_text() == expected_source, "run `python -m tests.compatibility.keyword_types`"
