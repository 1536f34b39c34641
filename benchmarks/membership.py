"""Measure the membership inference attacks and the non-members' Dice over repeated random draws.

`run` pools a dataset's training and test cases. Each draw trains the complete model on a random subset, which is as
large as the training split, and attacks it with the other cases as non-members. It appends one JSON line for each
draw to `--output`, and skips the draws that are already there. Several processes can share that file, each with its
own `--first-draw`. A draw's members depend only on its number, so configurations are paired.

`summarize` prints the means of such files.

Besides the numerical core, this needs only nibabel, Pillow and pydantic.
"""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy import stats

from benchmarks.experiment import TRIAL_TRAINING_STEP_COUNT
from benchmarks.tables import format_table
from benchmarks.trial import apply_trial_budgets
from shared.config.options import DEFAULT_NSD_TOLERANCE_MM, TrainingOptions
from shared.datasets.case import Case
from shared.datasets.discovery import find_dataset
from shared.inference.sliding_window import SlidingWindowPredictor
from shared.metrics.auc import compute_auc
from shared.models.model import Model
from shared.preprocessing.preprocessed_case import PreprocessedCase
from shared.runtime.device import DeviceContext
from shared.runtime.progress import ignore_progress
from shared.storage.overrides import apply_overrides
from shared.training.loop import RunContext
from source_site.mixtures.fitting import fit_per_crop_bank, fit_pooled_bank
from source_site.privacy.membership_attacks import compute_attack_scores
from source_site.training.building import build_model
from source_site.training.dataset_split import DatasetSplit
from source_site.training.job import TrainingJob, TrainingRecipe, create_training_job
from source_site.validation.scoring import score_case

JsonObject = dict[str, Any]

_MIN_PATIENT_COUNT = 10  # The default policy's. Its module imports `cryptography`.
_BANK_ATTACKS = ("bank-means", "bank-nearest")


def pool_splits(dataset: Path, output_directory: Path) -> Path:
    """Link the training and test cases into one dataset, and return `output_directory`."""
    for subdirectory in ("images", "labels"):
        (output_directory / subdirectory).mkdir(parents=True)
        for path in dataset.resolve().glob(f"{subdirectory}T[rs]/*"):
            (output_directory / subdirectory / path.name).symlink_to(path)
    return output_directory


def run_draw(arguments: argparse.Namespace, draw: int, work_directory: Path) -> JsonObject:
    """Train on the members of `draw`, and return each attack's AUC and both groups' mean Dice."""
    dataset_path = pool_splits(arguments.data, work_directory / "data")
    cases = find_dataset(dataset_path).cases
    member_count = arguments.members or len(find_dataset(arguments.data).cases)
    if not 0 < member_count < len(cases):
        raise SystemExit(f"--members must be from 1 to {len(cases) - 1}, got {member_count}.")
    non_member_names = random.Random(draw).sample([case.name for case in cases], len(cases) - member_count)
    options = TrainingOptions(
        preset=arguments.preset,
        size=arguments.size,
        step_count=arguments.steps or (TRIAL_TRAINING_STEP_COUNT if arguments.trial else None),
        seed=draw,
        held_out_cases=tuple(non_member_names),
    )
    recipe = TrainingRecipe.from_options(options, _MIN_PATIENT_COUNT)
    overrides = dict(setting.split("=", 1) for setting in arguments.set)
    training_config = apply_overrides(recipe.preset.training_config, overrides, "training")
    recipe = replace(recipe, preset=replace(recipe.preset, training_config=training_config))
    device_context = DeviceContext.detect(arguments.device)
    job = create_training_job(
        recipe,
        lambda: DatasetSplit.from_directory(dataset_path, options, ignore_progress),
        work_directory / "cache",
        device_context,
        ignore_progress,
    )
    run = RunContext(device_context, work_directory, draw)
    model = build_model(job, run)

    members, _ = job.dataset.get_subset(held_out=False)
    non_members, _ = job.dataset.get_subset(held_out=True)
    auc_by_attack = attack_model(model, members, non_members, device_context)
    dice_by_case = compute_dice_by_case(model, cases, device_context)
    member_dice = [dice_by_case[case.name] for case in members]
    non_member_dice = [dice_by_case[case.name] for case in non_members]
    auc_by_attack["Dice (not in the audit)"] = compute_auc(member_dice, non_member_dice)
    if arguments.other_banks:
        auc_by_attack |= attack_other_banks(model, job, run)
    losses = run.loss_histories[0].losses
    return {
        "members": len(members),
        "non_members": len(non_members),
        "steps": job.step_count,
        "final_loss": float(losses[-max(1, len(losses) // 10) :].mean()),
        "member_dice": fmean(member_dice),
        "non_member_dice": fmean(non_member_dice),
        "auc": auc_by_attack,
    }


def attack_model(
    model: Model,
    members: Sequence[PreprocessedCase],
    non_members: Sequence[PreprocessedCase],
    device_context: DeviceContext,
) -> dict[str, float]:
    """Return the AUC of each attack of the audit."""
    candidates = [*members, *non_members]
    scores = compute_attack_scores(
        model, candidates, [case.name for case in candidates], device_context, ignore_progress
    )
    return {
        attack: compute_auc(*([scores[case.name][attack] for case in group] for group in (members, non_members)))
        for attack in scores[members[0].name]
    }


def attack_other_banks(model: Model, job: TrainingJob, run: RunContext) -> dict[str, float]:
    """Return the bank attacks' AUCs on a per-crop bank, and on a default bank without the leakage of the weights.

    The bank attacks run scans through the network. "default bank alone" is therefore fitted to half of the
    non-members, and attacked with the other half.
    """
    members, _ = job.dataset.get_subset(held_out=False)
    non_members, _ = job.dataset.get_subset(held_out=True)
    bank_cases = non_members[::2]
    case_names = [case.name for case in bank_cases]
    pool_size = job.recipe.compute_min_pool_size(case_names)
    pooled_bank = fit_pooled_bank(model.network, bank_cases, case_names, run, min_patient_count=pool_size)
    experiments = {
        "per-crop bank": (fit_per_crop_bank(model.network, members, run), members, non_members),
        "default bank alone": (pooled_bank, bank_cases, non_members[1::2]),
    }
    auc_by_attack: dict[str, float] = {}
    for title, (bank, bank_members, bank_non_members) in experiments.items():
        aucs = attack_model(replace(model, bank=bank), bank_members, bank_non_members, run.device_context)
        auc_by_attack |= {f"{title}: {attack}": aucs[attack] for attack in _BANK_ATTACKS}
    return auc_by_attack


def compute_dice_by_case(model: Model, cases: Sequence[Case], device_context: DeviceContext) -> dict[str, float]:
    """Return each case's mean Dice over its structures, on its native grid."""
    predictor = SlidingWindowPredictor(model.network, device_context)
    return {
        case.name: fmean(
            score.dice for score in score_case(case, predictor, model.cohort, DEFAULT_NSD_TOLERANCE_MM).metrics.values()
        )
        for case in cases
    }


def run_draws(arguments: argparse.Namespace) -> None:
    """Append and print the result of each draw that `arguments.output` lacks."""
    if arguments.trial:
        apply_trial_budgets()
    option_values = {name: getattr(arguments, name) for name in ("trial", "steps", "members", "other_banks")}
    configuration = [arguments.preset, arguments.size, *sorted(arguments.set)]
    configuration += [name if value is True else f"{name}={value}" for name, value in option_values.items() if value]
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.touch()
    for draw in range(arguments.first_draw, arguments.first_draw + arguments.draws):
        key = {"dataset": str(arguments.data), "configuration": " ".join(configuration), "draw": draw}
        if any(key.items() <= result.items() for result in read_results([arguments.output])):
            continue
        with tempfile.TemporaryDirectory() as work_directory:
            line = json.dumps(key | run_draw(arguments, draw, Path(work_directory)))
        with arguments.output.open("a") as stream:
            stream.write(line + "\n")
        print(line, flush=True)


def read_results(paths: Sequence[Path]) -> list[JsonObject]:
    """Return the results in the JSON lines files `paths`."""
    return [json.loads(line) for path in paths for line in path.read_text().splitlines() if line.startswith("{")]


def format_mean(values: Sequence[float], decimal_count: int) -> tuple[str, str]:
    """Return the mean of `values` and its 95% t-interval as text."""
    mean = fmean(values)
    if len(values) < 2:
        return f"{mean:.{decimal_count}f}", "–"
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{mean:.{decimal_count}f}", f"{mean - margin:.{decimal_count}f} to {mean + margin:.{decimal_count}f}"


def summarize_results(results: Sequence[JsonObject]) -> str:
    """Return a table for each dataset and configuration. Dice is also paired with the one of fewest options."""
    datasets: dict[str, dict[str, dict[int, JsonObject]]] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        datasets[result["dataset"]][result["configuration"]][result["draw"]] = result
    sections = []
    for dataset, configurations in sorted(datasets.items()):
        baseline_name = min(configurations, key=lambda name: (len(name.split()), name))
        for name, draws in sorted(configurations.items()):
            rows = _build_rows(list(draws.values()))
            if name != baseline_name and (differences := _compute_differences(draws, configurations[baseline_name])):
                rows.append((f"non-member Dice minus that of `{baseline_name}`", *format_mean(differences, 2)))
            first_draw = next(iter(draws.values()))
            sections.append(
                f"{dataset}, `{name}`: {len(draws)} draw(s) of {first_draw['members']} members and "
                f"{first_draw['non_members']} non-members, {first_draw['steps']} steps\n\n"
                + format_table(("measure", "mean", "95% interval of the mean"), rows)
            )
    return "\n".join(sections)


def _build_rows(draws: Sequence[JsonObject]) -> list[tuple[str, str, str]]:
    rows = [(f"AUC: {name}", *format_mean([draw["auc"][name] for draw in draws], 3)) for name in draws[0]["auc"]]
    titles = {"final_loss": "final training loss", "member_dice": "member Dice", "non_member_dice": "non-member Dice"}
    return rows + [(title, *format_mean([draw[key] for draw in draws], 2)) for key, title in titles.items()]


def _compute_differences(draws: Mapping[int, JsonObject], baseline_draws: Mapping[int, JsonObject]) -> list[float]:
    common_draws = draws.keys() & baseline_draws.keys()
    return [draws[draw]["non_member_dice"] - baseline_draws[draw]["non_member_dice"] for draw in common_draws]


def main() -> None:
    """Run draws, or summarize their results."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    run_parser = commands.add_parser("run", help="Train and attack one model for each draw.")
    run_parser.add_argument("data", type=Path, help="A dataset in nnU-Net's layout, with labeled test cases.")
    run_parser.add_argument("--output", type=Path, default=Path("build/membership.jsonl"), help="The results file.")
    run_parser.add_argument("--draws", type=int, default=6, help="The number of draws.")
    run_parser.add_argument("--first-draw", type=int, default=0, help="The number of the first draw, which seeds it.")
    run_parser.add_argument("--members", type=int, help="The member count. By default, that of the training split.")
    run_parser.add_argument("--trial", action="store_true", help="Use 2D patches of 96² voxels, and 800 steps.")
    run_parser.add_argument("--steps", type=int, help="The number of training steps.")
    run_parser.add_argument("--preset", default="default")
    run_parser.add_argument("--size", choices=("small", "large"), default="small", help="small, even on a GPU.")
    run_parser.add_argument("--device", default="auto")
    run_parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="Override a field of the TrainingConfig."
    )
    run_parser.add_argument("--other-banks", action="store_true", help="Also attack a per-crop bank, and a bank alone.")
    commands.add_parser("summarize", help="Print the means.").add_argument("results", type=Path, nargs="+")
    arguments = parser.parse_args()
    if arguments.command == "run":
        run_draws(arguments)
    else:
        print(summarize_results(read_results(arguments.results)), end="")


if __name__ == "__main__":
    main()
