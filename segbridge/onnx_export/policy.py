"""The release policy, applied to a model that is about to be exported. This module does not import torch."""

from dataclasses import replace

from protocol.bundle.policy import apply_release_policy
from protocol.bundle.verdict import PrivacyVerdict
from protocol.site.directory import Site
from shared.errors import PolicyError
from shared.models.format import WEIGHTS_FILENAME
from shared.models.patient_count import read_patient_count
from shared.models.store import StoredModel
from shared.storage.digests import compute_file_sha256
from source_site.privacy.policy import enforce_release_policy
from target_site.fetching import read_release_metadata


def enforce_source_policy(site: Site, model: StoredModel) -> PrivacyVerdict:
    """Return the verdict that a bundle of `model` would get. Raises PolicyError if the policy forbids that bundle."""
    if model.provenance.method == "federated":
        raise PolicyError(
            f"Model {model.number} was trained by a federation, so this site alone cannot approve its export. "
            "Its members' approvals cover only a release to one named site."
        )
    audit = enforce_release_policy(site, model, model.read_files())
    return PrivacyVerdict.from_audit(audit, site.read_settings().policy.max_audit_auc)


def enforce_target_policy(site: Site, lineage: list[StoredModel]) -> PrivacyVerdict:
    """Apply this site's policy to the source's cohort and audit, and to each step that learned from local patients.

    Args:
        site: The target site.
        lineage: The model to export, followed by its ancestors. The last one was fetched.

    Raises:
        PolicyError: The policy forbids the export.
    """
    model, fetched_model = lineage[0], lineage[-1]
    verdict = apply_release_policy(
        site,
        model.number,
        min_pool_size=fetched_model.read_metadata().cohort.patient_count,
        audit=read_release_metadata(fetched_model).audit,
    )
    digests = [compute_file_sha256(ancestor.folder / WEIGHTS_FILENAME) for ancestor in lineage]
    trained_models = [lineage[index] for index in range(len(lineage) - 1) if digests[index] != digests[index + 1]]
    for trained_model in trained_models:
        patient_count = trained_model.provenance.corrected_patient_count or read_patient_count(trained_model)
        if patient_count is None and (min_count := site.read_settings().policy.min_patient_count) > 1:
            raise PolicyError(
                f"Model {trained_model.number} has no record of how many patients it learned from, and `min_patients` "
                f"in {site.settings_path} is {min_count}. Adapt again with another --seed, which records it."
            )
        apply_release_policy(site, trained_model.number, min_pool_size=patient_count or 1, audit=())
    if not trained_models:
        return verdict
    return replace(
        verdict,
        outcome="not audited" if verdict.outcome == "passed" else verdict.outcome,
        reason=f"The weights learned from this site's patients, without an audit. For the source's: {verdict.reason}",
    )


def list_lineage(site: Site, model: StoredModel) -> list[StoredModel]:
    """Return `model`, followed by the model that it started from, and so on."""
    lineage = [model]
    while parent_number := lineage[-1].provenance.base_model_number or lineage[-1].provenance.parent_model_number:
        lineage.append(site.models.get_model(parent_number))
    return lineage
