"""A site's release policy, applied to a model that is about to leave the site, as a bundle or as an export."""

from collections.abc import Sequence

from protocol.bundle.manifest import AuditResult
from protocol.bundle.verdict import PrivacyVerdict
from protocol.site.directory import Site
from shared.errors import PolicyError


def apply_release_policy(
    site: Site, model_number: int, *, min_pool_size: int, audit: Sequence[AuditResult], has_per_crop_bank: bool = False
) -> PrivacyVerdict:
    """Return the privacy verdict of a model that the `[policy]` of a source or target site permits to leave.

    Args:
        site: The site that holds the model.
        model_number: Names the model in error messages.
        min_pool_size: The smallest number of patients that the weights learned from or that a statistic pools.
        audit: The results of the membership inference attacks. Empty if there was no audit.
        has_per_crop_bank: Whether a per-crop mixture bank leaves with the model.

    Raises:
        PolicyError: If the policy forbids the bank or `min_pool_size`, or the verdict is "failed".
    """
    policy = site.read_settings().policy
    if has_per_crop_bank and not policy.allow_per_crop_bank:
        raise PolicyError(
            f"Model {model_number} has a per-crop bank, which identifies patients, and `allow_per_crop_bank` in "
            f"{site.settings_path} is false. Train with the default bank."
        )
    if min_pool_size < policy.min_patient_count:
        raise PolicyError(
            f"Model {model_number} has weights or statistics pooled over only {min_pool_size} patient(s), and "
            f"`min_patients` in {site.settings_path} is {policy.min_patient_count}. "
            "Train on more patients, or have the policy changed."
        )
    verdict = PrivacyVerdict.from_audit(audit, policy.max_audit_auc)
    if verdict.outcome == "failed":
        raise PolicyError(
            f"Privacy verdict: failed. Model {model_number} reveals its training patients, so it may not leave the "
            f"site. {verdict.reason} The limit is `max_audit_auc` in {site.settings_path}. {verdict.advice}"
        )
    return verdict
