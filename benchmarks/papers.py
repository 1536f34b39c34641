"""Reproduce a result table of one paper, with its network and settings, from downloads or prepared datasets.

A full run needs a GPU. Repeat the command to resume.
"""

import argparse
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from benchmarks.accuracy import AdaptationTask, add_common_options, create_experiment, evaluate_task
from benchmarks.public_data import PUBLIC_DATASETS, SPLIT_DIRECTORY_NAMES, convert_dataset, copy_first_cases
from segbridge import Source


@dataclass(frozen=True)
class PaperTable:
    """Two datasets, adapted in both directions with each preset."""

    datasets: tuple[str, str]
    presets: tuple[str, ...]
    method: str


_DDFP_PRESETS = ("ddfp-unet", "ddfp-deeplab")
TABLES = {
    "ddfp-abdomen": PaperTable(("abdomen/ct", "abdomen/mr"), _DDFP_PRESETS, "ddfp"),
    "ddfp-cardiac": PaperTable(("mmwhs/ct", "mmwhs/mr"), _DDFP_PRESETS, "ddfp"),
    "ddfp-brain": PaperTable(("brain/flair", "brain/t2"), _DDFP_PRESETS, "ddfp"),
    "sfuda-cardiac": PaperTable(("mmwhs/mr", "mmwhs/ct"), ("sfuda-3d",), "gmm-swd"),
}


def _get_data_directory(options: argparse.Namespace, table: PaperTable, parser: argparse.ArgumentParser) -> Path:
    """Return the directory of the table's datasets in nnU-Net's layout, after converting any downloads."""
    download_directories = {name: getattr(options, PUBLIC_DATASETS[name].option_name) for name in table.datasets}
    flags = " and ".join(sorted({f"--{PUBLIC_DATASETS[name].option_name}" for name in table.datasets}))
    if options.data and not any(download_directories.values()):
        if options.crop_to_labels:
            parser.error(f"--crop-to-labels requires {flags}, because prepared datasets are not modified")
        for name in table.datasets:
            if missing := [path for path in SPLIT_DIRECTORY_NAMES if not (options.data / name / path).is_dir()]:
                parser.error(f"{options.data / name} has no {missing[0]}. Pass prepared datasets, or {flags}")
        options.work /= "prepared"
        return options.data
    if not all(download_directories.values()):
        parser.error(f"table {options.table} requires {flags}, or --data alone")
    options.work /= "cropped" if options.crop_to_labels else "whole"
    for name, directory in download_directories.items():
        convert_dataset(PUBLIC_DATASETS[name], directory, options.work / "data" / name, crop=options.crop_to_labels)
    return options.work / "data"


def _limit_case_count(options: argparse.Namespace, table: PaperTable) -> None:
    """Point `options` at copies of the first `options.cases` cases, and let the source sites release so few."""
    options.work /= f"cases{options.cases}"
    for name in table.datasets:
        copy_first_cases(options.data / name, options.work / "data" / name, options.cases)
    options.data = options.work / "data"
    for name, preset in product(table.datasets, options.presets):
        site_directory = create_experiment(options, name, preset).directory / "source"
        Source.init(site_directory, name="source")
        (site_directory / "site.toml").write_text("[policy]\nmin_patients = 1\n")


def main() -> None:
    """Find or convert the datasets, then print one table for each preset and direction."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES, help="The table to reproduce.")
    parser.add_argument("--data", type=Path, help="Directory of prepared datasets. Downloads take precedence.")
    for option_name in sorted({dataset.option_name for dataset in PUBLIC_DATASETS.values()}):
        parser.add_argument(f"--{option_name}", type=Path, help="Directory of the extracted download.")
    parser.add_argument(
        "--crop-to-labels", action="store_true", help="Crop as the papers do. This uses the target's labels."
    )
    parser.add_argument("--presets", nargs="+", help="Run only these of the table's presets.")
    parser.add_argument("--cases", type=int, help="Use only this many cases of each split, to test the command.")
    add_common_options(parser)
    parser.set_defaults(work=Path("build/papers"))
    options = parser.parse_args()
    table = TABLES[options.table]
    options.presets = options.presets or table.presets
    if not set(options.presets) <= set(table.presets):
        parser.error(f"--presets is {' '.join(options.presets)}, expected some of {' '.join(table.presets)}")
    if options.cases is not None and options.cases < 1:
        parser.error(f"--cases is {options.cases}, expected 1 or more")
    options.data = _get_data_directory(options, table, parser)
    if options.crop_to_labels:
        print("Every scan, including the target's, was cropped to its reference labels.\n")
    if options.cases:
        _limit_case_count(options, table)
        print(f"Only the first {options.cases} case(s) of each split were used.\n")
    first, second = table.datasets
    methods = ("none", "bn", table.method, "supervised")
    for preset in options.presets:
        for task in (AdaptationTask(first, second), AdaptationTask(second, first)):
            print(evaluate_task(options, task, preset, methods), flush=True)


if __name__ == "__main__":
    main()
