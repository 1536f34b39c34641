"""The unadapted model with which an adapted model's results are compared."""

from protocol.site.directory import Site
from shared.models.format import WEIGHTS_FILENAME
from shared.models.store import StoredModel
from shared.storage.digests import compute_file_sha256


def find_baseline_model(site: Site, model: StoredModel) -> StoredModel | None:
    """Return the fetched model that `model` was adapted from, or None if their weights are the same."""
    baseline_model = model
    while parent_number := baseline_model.provenance.parent_model_number:
        baseline_model = site.models.get_model(parent_number)
    is_same = baseline_model == model or compute_weights_digest(baseline_model) == compute_weights_digest(model)
    return None if is_same else baseline_model


def compute_weights_digest(model: StoredModel) -> str:
    """Return the SHA-256 of the model's weights file."""
    return compute_file_sha256(model.folder / WEIGHTS_FILENAME)
