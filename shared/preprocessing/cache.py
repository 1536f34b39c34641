"""The on-disk cache of preprocessed cases, keyed by a digest of the input files and the plan."""

import json
from collections.abc import Sequence
from pathlib import Path

from shared.config.plan import Plan
from shared.datasets.case import Case, collect_case_errors
from shared.datasets.reading import read_labels, read_scan
from shared.errors import raise_input_errors
from shared.preprocessing.preprocessed_case import PreprocessedCase, save_array
from shared.preprocessing.resampling import preprocess_image, preprocess_labels
from shared.runtime.progress import Progress, track_progress
from shared.storage.atomic import write_atomically
from shared.storage.digests import compute_cache_key

_CACHE_VERSION = 1  # Increment it when the same files and plan would give different arrays.


def preprocess_cases(
    cases: Sequence[Case], plan: Plan, cache_directory: Path, progress: Progress
) -> list[PreprocessedCase]:
    """Preprocess each case that is not yet cached, and evict all other entries so that no stale patient data remains.

    Raises:
        InputError: Some cases cannot be preprocessed. The message lists all of them.
    """
    cache_directory.mkdir(mode=0o700, exist_ok=True)
    preprocessed_cases = []
    problems: list[str] = []
    for case in track_progress(cases, "Preparing scans", progress):
        with collect_case_errors(case.name, problems):
            preprocessed_cases.append(_load_or_preprocess_case(case, plan, cache_directory))
    raise_input_errors(problems)
    used_keys = {_parse_cache_key(case.image_file) for case in preprocessed_cases}
    for path in cache_directory.iterdir():
        if _parse_cache_key(path) not in used_keys:
            path.unlink()
    return preprocessed_cases


def _parse_cache_key(path: Path) -> str:
    return path.name.partition(".")[0]


def _load_or_preprocess_case(case: Case, plan: Plan, cache_directory: Path) -> PreprocessedCase:
    key = compute_cache_key(
        _CACHE_VERSION, plan.preprocessing, len(plan.channels), plan.label_values, case.compute_digest()
    )
    if revision := case.read_decoding_revision():
        key = compute_cache_key(key, revision)
    image_file = cache_directory / f"{key}.image.npy"
    label_file = cache_directory / f"{key}.classes.npy"
    spacing_file = cache_directory / f"{key}.json"
    if not spacing_file.exists():  # Written last, so it marks a complete entry.
        scan = read_scan(case)
        image, grid = preprocess_image(scan, plan)
        save_array(image_file, image)
        if case.label:
            labels = read_labels(case.label, reference_geometry=scan.geometry)
            save_array(label_file, preprocess_labels(labels, plan, labels.ignored_mask))
        write_atomically(spacing_file, json.dumps(grid.spacing).encode())
    preprocessed_case = PreprocessedCase(case.name, image_file, tuple(json.loads(spacing_file.read_bytes())))
    return preprocessed_case.attach_label_map(label_file) if case.label else preprocessed_case
