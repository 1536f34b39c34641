"""The functions that need no site: checking data, inspecting bundles, evaluation, phantoms and diagnostics."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from segbridge.api.arguments import Names, PathLike, to_name_tuple, to_optional_path
from shared.config.options import DEFAULT_NSD_TOLERANCE_MM, LabelSelection
from shared.runtime.progress import Progress, ignore_progress

if TYPE_CHECKING:
    from protocol.bundle.inspection import BundleInspection
    from segbridge.inspection.check import DataSummary
    from segbridge.inspection.comparison import Comparison
    from segbridge.inspection.diagnostics import DoctorReport
    from shared.metrics.evaluation import Evaluation


def check(
    data: PathLike,
    *,
    labels: LabelSelection | None = None,
    channels: Names = (),
    bundle: PathLike | None = None,
    sheet: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> DataSummary:
    """Summarize the scans in `data`, and list every problem with them.

    With `bundle`, also check their compatibility with its model. With `sheet`, write a contact sheet to that PNG.
    """
    from segbridge.inspection.check import summarize_dataset

    metadata = None if bundle is None else inspect(bundle).model
    return summarize_dataset(
        Path(data),
        channels=to_name_tuple(channels),
        labels=labels,
        model=metadata,
        sheet=to_optional_path(sheet),
        progress=progress,
    )


def inspect(bundle: PathLike, *, html: PathLike | None = None) -> BundleInspection:
    """Verify the integrity of a bundle file, and return a description of its contents. No key is required.

    With `html`, also write a printable one-page summary for a privacy officer to that file.
    """
    from protocol.bundle.inspection import inspect_bundle

    inspection = inspect_bundle(Path(bundle))
    if html is not None:
        from segbridge.inspection.release_summary import write_release_summary

        write_release_summary(inspection, Path(html))
    return inspection


def evaluate(
    predictions: PathLike,
    references: PathLike,
    *,
    labels: LabelSelection | None = None,
    report: bool = False,
    nsd_tolerance: float = DEFAULT_NSD_TOLERANCE_MM,
    progress: Progress = ignore_progress,
) -> Evaluation:
    """Compute Dice, surface Dice (NSD) at `nsd_tolerance` mm, ASD and HD95 against reference labels.

    `report` adds them to report.html in `predictions`.
    """
    from shared.metrics.evaluation import evaluate_predictions

    evaluation = evaluate_predictions(Path(predictions), Path(references), labels, progress, nsd_tolerance)
    if report:
        from target_site.report.writer import add_scores

        add_scores(Path(predictions), evaluation, Path(references), labels)
    return evaluation


def compare(
    first: PathLike,
    second: PathLike | Sequence[PathLike],
    references: PathLike,
    *,
    labels: LabelSelection | None = None,
    plot: PathLike | None = None,
    against_first: bool = False,
    progress: Progress = ignore_progress,
) -> Comparison:
    """Compare the Dice of directories of predictions, with paired Wilcoxon tests and Holm's correction.

    `second` is one directory or a sequence of them. Every pair is tested, or with `against_first` only the pairs
    that include `first`. `plot` is a PNG for box plots.
    """
    from segbridge.inspection.comparison import check_directory_count, compare_evaluations, draw_box_plots

    directories = [first, *([second] if isinstance(second, str | os.PathLike) else second)]
    check_directory_count(len(directories))
    evaluations = [evaluate(directory, references, labels=labels, progress=progress) for directory in directories]
    comparison = compare_evaluations(evaluations, list(map(str, directories)), against_first=against_first)
    if plot is not None:
        draw_box_plots(comparison, Path(plot))
    return comparison


def phantoms(
    out: PathLike,
    *,
    contrast: str = "ct",
    train: int = 12,
    test: int = 6,
    seed: int = 0,
    dicom: bool = False,
    progress: Progress = ignore_progress,
) -> Path:
    """Write a synthetic labeled dataset with `train` + `test` cases to `out`. `contrast` is "ct" or "mr".

    With `dicom`, each image is a DICOM study instead of a NIfTI file.
    """
    from segbridge.demo.phantoms import write_phantoms

    return write_phantoms(
        Path(out), contrast, train_count=train, test_count=test, seed=seed, progress=progress, as_dicom=dicom
    )


def doctor(*, device: str = "auto") -> DoctorReport:
    """Report versions, device and precision, and test training and prediction against float32 on the CPU.

    A failed self-test raises nothing: see the result's `passed` and `checks`.
    """
    from segbridge import __version__
    from segbridge.inspection.diagnostics import diagnose_installation

    return diagnose_installation(device, __version__)
