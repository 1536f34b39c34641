"""Train, release, adapt and evaluate through the CLI. Each result is cached, so an interrupted run resumes."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shared.models.store import ModelStore, StoredModel

JsonObject = dict[str, Any]

CLI_COMMAND = (sys.executable, "-P", "-m", "segbridge")
TRIAL_CLI_COMMAND = (sys.executable, "-m", "benchmarks.trial")
TRIAL_TRAINING_STEP_COUNT = 800
TRIAL_ADAPTATION_STEP_COUNT = 300
TEST_SPLIT = "Ts"
TRAINING_SPLIT = "Tr"
ALL_SPLITS = (TEST_SPLIT, TRAINING_SPLIT)
"""The suffixes of nnU-Net's image and label directories."""


def run_cli(*arguments: object, command: Sequence[str] = CLI_COMMAND) -> JsonObject:
    """Run a segbridge command and return its JSON result, with the wall time added under `seconds`."""
    start_time = time.monotonic()
    process = subprocess.run([*command, *map(str, arguments), "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout) | {"seconds": round(time.monotonic() - start_time)}


def build_option(flag: str, value: object) -> tuple[object, ...]:
    """Return the command-line arguments for an optional flag, or none if `value` is unset."""
    return (flag, value) if value else ()


def repeat_option(flag: str, values: Sequence[object]) -> list[str]:
    """Return the command-line arguments that pass `flag` once for each value."""
    return [argument for value in values for argument in (flag, str(value))]


def read_peak_memory_mib(process_id: int) -> float:
    """Return the peak resident set size of a running process. Linux only."""
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024


def load_or_compute(path: Path, compute_result: Callable[[], JsonObject]) -> JsonObject:
    """Return the result cached at `path`, computing and storing it first if necessary."""
    if not path.exists():
        partial_path = path.with_suffix(".partial")
        partial_path.write_text(json.dumps(compute_result()))
        partial_path.replace(path)
    return json.loads(path.read_text())


def merge_splits(result: JsonObject, key: str) -> JsonObject:
    """Merge the per-case mapping under `key` across the evaluated splits."""
    splits = [result[split] for split in ALL_SPLITS if split in result]
    return {case_name: value for split in splits for case_name, value in split[key].items()}


def collect_dice_by_case(result: JsonObject) -> dict[str, list[float]]:
    """Return the per-structure Dice of every evaluated case, keyed by case name."""
    return {
        case_name: [metrics["dice"] for metrics in structures.values()]
        for case_name, structures in merge_splits(result, "cases").items()
    }


@dataclass(frozen=True)
class Experiment:
    """One source model, and the target site that adapts it."""

    directory: Path
    source_dataset: Path
    train_arguments: tuple[object, ...] = ()
    """Additional arguments of `source train`."""
    is_trial: bool = False
    """Train with the patch sizes of the trial configuration."""

    @property
    def target_site(self) -> Path:
        """The site directory that receives the releases."""
        return self.directory / "target"

    def train_and_fetch(self, bank_arguments: Sequence[object] = ()) -> JsonObject:
        """Train and release a model, and return the target's record of it with the training time."""
        source_site = self.directory / "source"
        run_cli("source", "init", source_site, "--name", "source")
        run_cli("target", "init", self.target_site, "--name", "target")
        run_cli("trust", source_site, self.target_site / "card.json")
        run_cli("trust", self.target_site, source_site / "card.json")
        if "per-crop" in bank_arguments:
            settings_path = source_site / "site.toml"
            settings_path.write_text(settings_path.read_text().replace("per_crop_bank = false", "per_crop_bank = true"))
        train_arguments = (source_site, self.source_dataset, *self.train_arguments, *bank_arguments)
        command = TRIAL_CLI_COMMAND if self.is_trial else CLI_COMMAND
        training = run_cli("source", "train", *train_arguments, command=command)
        release = run_cli("source", "release", source_site, "--to", "target", "--approved-by", "benchmark")
        fetched = run_cli("target", "fetch", self.target_site, release["path"])
        return fetched["model"] | {"seconds": training["seconds"]}

    def get_source_model(self) -> JsonObject:
        """Return the target's record of the model with the default bank, training it on first use."""
        self.directory.mkdir(parents=True, exist_ok=True)
        return load_or_compute(self.directory / "trained.json", self.train_and_fetch)

    def get_stored_model(self, record: JsonObject | None = None) -> StoredModel:
        """Return the target's model that `record` describes. The default is that of `get_source_model`."""
        return ModelStore(self.target_site / "models").get_model((record or self.get_source_model())["number"])

    def evaluate_supervised(self) -> JsonObject:
        """Evaluate the source model on the source dataset's test split."""
        return load_or_compute(
            self.directory / "supervised.json",
            lambda: self._evaluate_model(self.get_source_model(), self.source_dataset, "supervised", [TEST_SPLIT]),
        )

    def evaluate_adapted(
        self,
        result_name: str,
        target_dataset: Path,
        adapt_arguments: Sequence[object],
        *,
        bank_arguments: Sequence[object] = (),
        predict_arguments: Sequence[object] = (),
        splits: Sequence[str] = ALL_SPLITS,
    ) -> JsonObject:
        """Adapt on the target's training images and evaluate `splits`. `result_name` is the cache key."""

        def adapt_and_evaluate() -> JsonObject:
            self.get_source_model()
            self._select_bank(bank_arguments)
            model = run_cli("target", "adapt", self.target_site, target_dataset / "imagesTr", *adapt_arguments)
            return self._evaluate_model(model, target_dataset, result_name, splits, predict_arguments)

        return load_or_compute(self.directory / f"{result_name}.json", adapt_and_evaluate)

    def _select_bank(self, bank_arguments: Sequence[object]) -> None:
        """Make the target's latest release the one with the requested mixture bank."""
        marker_path = self.directory / "other-bank"  # Exists while the latest release may have a non-default bank.
        if bank_arguments or marker_path.exists():
            marker_path.touch()
            self.train_and_fetch(bank_arguments)
        if not bank_arguments:
            marker_path.unlink(missing_ok=True)

    def _evaluate_model(
        self,
        model: JsonObject,
        dataset: Path,
        result_name: str,
        splits: Sequence[str],
        predict_arguments: Sequence[object] = (),
    ) -> JsonObject:
        result = {"model": model}
        arguments = ("--model", model["number"], *predict_arguments)
        for split in splits:
            images = dataset / f"images{split}"
            output_directory = self.directory / f"{result_name}-{split}"
            prediction = run_cli("target", "predict", self.target_site, images, output_directory, *arguments)
            evaluation = run_cli("evaluate", output_directory, dataset / f"labels{split}")
            result[split] = evaluation | {"quality": prediction["quality"]}
        return result
