"""The accepted corrections of a site, as training cases on a model's working grid."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from shared.config.plan import Plan
from shared.datasets.reading import read_scan
from shared.errors import InputError
from shared.io.labels.segments import normalize_name
from shared.io.scan import LabelMap
from shared.preprocessing.preprocessed_case import PreprocessedCase, save_array
from shared.preprocessing.resampling import preprocess_image, preprocess_labels
from shared.storage.digests import compute_cache_key
from target_site.corrections.schema import Revision
from target_site.corrections.store import CorrectionStore
from target_site.finetuning.validation import CorrectedCase


def compute_corrections_key(revisions: Sequence[Revision]) -> str:
    """Return a digest of the labels in `revisions`. Accepting the same mask again does not change it."""
    labels = (
        (revision.scan_digest, revision.mask_digest, revision.ignored_mask_digest, revision.coverage.model_dump_json())
        for revision in revisions
    )
    return compute_cache_key(sorted(labels))


def preprocess_correction(
    store: CorrectionStore, revision: Revision, plan: Plan, release_model_numbers: Collection[int], directory: Path
) -> CorrectedCase:
    """Resample an accepted revision and its scan into `directory`.

    Structures are matched by name, since a later release can number them differently.

    Args:
        store: The site's corrections.
        revision: An accepted revision.
        plan: The plan of the model to fine-tune.
        release_model_numbers: The models that derive from the same release as that model.
        directory: Where the arrays are written.

    Raises:
        InputError: The scan does not fit `plan`, or the revision covers none of its structures.
    """
    covered_values = {
        normalize_name(name): revision.label_values[name]
        for name in revision.coverage.structures or revision.label_values
    }
    plan_values = np.zeros(max(revision.label_values.values()) + 1, np.min_scalar_type(max(plan.label_values)))
    covered_classes = []
    for class_index, structure in enumerate(plan.structures, start=1):
        if value := covered_values.get(normalize_name(structure.name)):
            plan_values[value] = structure.value
            covered_classes.append(class_index)
    if not covered_classes:
        raise InputError("its correction covers none of the model's structures.")

    scan = read_scan(store.load_case(revision.scan_digest))
    image, grid = preprocess_image(scan, plan)
    ignored_mask = store.load_ignored_mask(revision)
    if revision.coverage.slice_indices is not None:
        is_other_slice = ~revision.coverage.build_slice_mask(scan.geometry.shape)
        ignored_mask = is_other_slice if ignored_mask is None else ignored_mask | is_other_slice
    labels = LabelMap(plan_values[store.load_mask(revision)], scan.geometry)
    image_file = save_array(directory / f"{revision.scan_digest}.image.npy", image)
    label_file = save_array(
        directory / f"{revision.scan_digest}.classes.npy", preprocess_labels(labels, plan, ignored_mask)
    )
    identity = store.read_identity(revision.scan_digest)
    is_own_output = revision.prediction is not None and revision.prediction.model_number in release_model_numbers
    return CorrectedCase(
        PreprocessedCase(revision.case_name, image_file, grid.spacing).attach_label_map(label_file),
        tuple(covered_classes),
        patient_key=(identity and identity.patient_id) or revision.scan_digest,
        is_independent=revision.is_modified or not is_own_output,
    )
