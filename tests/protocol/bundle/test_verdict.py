from datetime import UTC, datetime

import pytest

from protocol.bundle.manifest import Approval, AuditResult, SiteReference
from protocol.bundle.policy import apply_release_policy
from protocol.bundle.verdict import PrivacyVerdict
from protocol.site.creation import create_site
from segbridge import PolicyError
from source_site.release.approvals import ReleaseApproval, select_weakest_audit

PASSED = (0.52, 0.40, 0.64)
INCONCLUSIVE = (0.55, 0.30, 0.78)
FAILED = (0.97, 0.60, 1.00)


def create_audit(*estimates):
    return tuple(
        AuditResult(
            attack="weights", auc=auc, auc_lower_bound=lower, auc_upper_bound=upper, member_count=24, held_out_count=6
        )
        for auc, lower, upper in estimates
    )


def create_approval(site_name, estimates, max_audit_auc):
    site = SiteReference(name=site_name, fingerprint="0" * 64)
    now = datetime.now(UTC)
    return ReleaseApproval(
        approval=Approval(site=site, approver_name="officer", approved_at=now),
        file_digests={},
        recipient=site,
        expires_at=now,
        audit=create_audit(*estimates),
        max_audit_auc=max_audit_auc,
    )


@pytest.mark.parametrize(
    ("estimates", "expected_outcome"),
    [
        ([], "not audited"),
        ([PASSED, PASSED], "passed"),
        ([(0.64, 0.57, 0.699)], "passed"),
        ([(0.64, 0.57, 0.70)], "inconclusive"),
        ([PASSED, INCONCLUSIVE], "inconclusive"),
        ([(0.70, 0.55, 0.82)], "inconclusive"),
        ([(0.80, 0.50, 0.94)], "inconclusive"),
        ([(0.701, 0.501, 0.85)], "failed"),
        ([PASSED, INCONCLUSIVE, FAILED], "failed"),
    ],
)
def test_verdict_compares_estimates_and_intervals_with_the_limit(estimates, expected_outcome):
    verdict = PrivacyVerdict.from_audit(create_audit(*estimates), 0.7)
    assert verdict.outcome == expected_outcome
    assert ("source validate" in verdict.advice) == (expected_outcome in ("not audited", "inconclusive"))


@pytest.mark.parametrize("role", ["source", "target"])
def test_release_policy_applies_at_both_roles(tmp_path, role):
    site = create_site(tmp_path, "north", role, (), None)
    assert apply_release_policy(site, 3, min_pool_size=10, audit=create_audit(PASSED)).outcome == "passed"
    with pytest.raises(PolicyError, match=r"Model 3 .* only 9 patient"):
        apply_release_policy(site, 3, min_pool_size=9, audit=())
    with pytest.raises(PolicyError, match="allow_per_crop_bank"):
        apply_release_policy(site, 3, min_pool_size=10, audit=(), has_per_crop_bank=True)
    with pytest.raises(PolicyError, match=r"verdict: failed.*weights \(AUC 0\.97, 0\.60 to 1\.00\)"):
        apply_release_policy(site, 3, min_pool_size=10, audit=create_audit(FAILED))
    site.settings_path.write_text("[policy]\nmin_patients = 5\nmax_audit_auc = 0.6\n")
    assert apply_release_policy(site, 3, min_pool_size=5, audit=create_audit(PASSED)).outcome == "inconclusive"


def test_federated_release_states_the_most_severe_verdict_of_its_members():
    passed = create_approval("north", [(0.62, 0.55, 0.69)], 0.7)
    strict = create_approval("south", [PASSED], 0.6)
    audit, verdict = select_weakest_audit([passed, strict], 0.7)
    assert (audit, verdict.outcome, verdict.max_audit_auc) == (strict.audit, "inconclusive", 0.6)
    assert select_weakest_audit([passed, create_approval("east", [], 0.7)], 0.7)[1].outcome == "not audited"
    with pytest.raises(PolicyError, match=r"verdict: failed.*'west'"):
        select_weakest_audit([passed, create_approval("west", [FAILED], None)], 0.7)
