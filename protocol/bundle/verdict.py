"""The privacy verdict: a membership inference audit compared with the limit of a release policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from protocol.bundle.manifest import AuditResult, ReleaseMetadata
from protocol.site.settings import ReleasePolicy

Outcome = Literal["passed", "not audited", "inconclusive", "failed"]

OUTCOMES_BY_SEVERITY: tuple[Outcome, ...] = ("passed", "not audited", "inconclusive", "failed")
_CHANCE_AUC = 0.5
_AUDIT_ADVICE = (
    "For a firmer answer, the source runs `segbridge source validate`, which audits every patient, or trains with "
    "more patients held out (--hold-out), and then releases again."
)
_COHORT_ADVICE = "Every patient was audited by cross-validation, so a firmer answer needs more patients."
_FOLD_ADVICE = " A validation with few --folds trains on few patients, and so overstates the leakage."
_LEAKAGE_ADVICE = "Train on more patients, or for fewer --steps."


@dataclass(frozen=True)
class PrivacyVerdict:
    """The outcome of an audit. The attribute names are the `--json` keys.

    Attributes:
        outcome: "failed" if an attack's AUC is above the limit and its interval excludes 0.5, "passed" if every
            interval is below the limit, "not audited" if there is no result, and otherwise "inconclusive".
        max_audit_auc: The limit.
        reason: One sentence that gives the results that determined `outcome`.
        advice: How to get a firmer answer or less leakage. Empty if the audit passed.
    """

    outcome: Outcome
    max_audit_auc: float
    reason: str
    advice: str

    @classmethod
    def from_audit(cls, audit: Sequence[AuditResult], max_audit_auc: float) -> "PrivacyVerdict":
        """Compare each attack's AUC and 95% interval with `max_audit_auc`."""
        limit = f"the limit of {max_audit_auc:g}"
        if not audit:
            reason = f"No membership audit was possible against {limit}, because no patient was held out of training."
            return cls("not audited", max_audit_auc, reason, _AUDIT_ADVICE)
        if failed := [
            result for result in audit if result.auc > max_audit_auc and result.auc_lower_bound > _CHANCE_AUC
        ]:
            reason = f"The AUC is above {limit}, and its 95% interval excludes chance, for {_format_results(failed)}."
            return cls("failed", max_audit_auc, reason, _LEAKAGE_ADVICE + (_FOLD_ADVICE if audit[0].fold_count else ""))
        if undecided := [result for result in audit if result.auc_upper_bound >= max_audit_auc]:
            reason = f"The 95% interval reaches {limit} for {_format_results(undecided)}."
            return cls("inconclusive", max_audit_auc, reason, _COHORT_ADVICE if audit[0].fold_count else _AUDIT_ADVICE)
        return cls("passed", max_audit_auc, f"The 95% interval of every attack's AUC is below {limit}.", "")

    @classmethod
    def from_release(cls, release_metadata: ReleaseMetadata) -> "PrivacyVerdict":
        """Return the verdict of a signed release. Formats 1 and 2 state no limit, so the default policy's applies."""
        return cls.from_audit(release_metadata.audit, release_metadata.max_audit_auc or ReleasePolicy().max_audit_auc)


def _format_results(results: Sequence[AuditResult]) -> str:
    return ", ".join(
        f"{result.attack} (AUC {result.auc:.2f}, {result.auc_lower_bound:.2f} to {result.auc_upper_bound:.2f})"
        for result in results
    )
