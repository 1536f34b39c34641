"""Validation and audit of a source's model, for the site's release policy."""

from collections.abc import Mapping, Sequence

from protocol.bundle.manifest import AuditResult
from protocol.bundle.policy import apply_release_policy
from protocol.bundle.verdict import PrivacyVerdict
from protocol.site.directory import Site
from shared.errors import SiteError
from shared.models.format import ValidatedModel
from shared.models.store import StoredModel
from shared.networks.registry import UnregisteredNetworkError
from source_site.privacy.audit import run_membership_audit
from source_site.validation.record import read_validations


def enforce_release_policy(
    site: Site, stored_model: StoredModel, files: Mapping[str, bytes]
) -> tuple[AuditResult, ...]:
    """Raise PolicyError unless the policy permits releasing `files`, and return the audit results for the manifest."""
    audits = [run_membership_audit(stored_model, files)]
    audits += [record.audit for record in read_validations(site, stored_model.provenance.job_id).values()]
    results = select_audit(audits, site.read_settings().policy.max_audit_auc)
    try:
        model = ValidatedModel.from_files(files)  # This also rejects fields outside the schema.
    except UnregisteredNetworkError as error:
        raise SiteError(f"Model {stored_model.number} cannot be validated: {error}.") from error
    except ValueError as error:
        raise SiteError(
            f"The files in {stored_model.folder} are damaged: {error}. Restore them, or train again."
        ) from error

    is_per_crop = model.metadata.bank_kind == "per-crop"
    min_pool_size = model.min_cohort_pool_size if is_per_crop else model.min_pool_size
    apply_release_policy(
        site, stored_model.number, min_pool_size=min_pool_size, audit=results, has_per_crop_bank=is_per_crop
    )
    return results


def select_audit(audits: Sequence[tuple[AuditResult, ...]], max_audit_auc: float) -> tuple[AuditResult, ...]:
    """Return the last of `audits`: the model's own, followed by the validations of its data and recipe.

    If the last is inconclusive, an earlier one that failed is returned instead, so that repeating a validation cannot
    hide a failure. A validation with fewer folds than the last is exempt: its models learned from fewer patients.
    """
    *earlier_audits, last_audit = audits
    if PrivacyVerdict.from_audit(last_audit, max_audit_auc).outcome == "inconclusive":
        for audit in earlier_audits:
            if PrivacyVerdict.from_audit(audit, max_audit_auc).outcome == "failed":
                fold_count = audit[0].fold_count
                if fold_count is None or fold_count >= (last_audit[0].fold_count or 0):
                    return audit
    return last_audit
