"""Human-readable output for releases, approvals and bundles, for an operator or a privacy officer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from segbridge.cli.terminal import Renderables, build_table
from segbridge.inspection.bundle_descriptions import (
    ATTACK_DESCRIPTIONS,
    MEMBER_DESCRIPTIONS,
    Finding,
    describe_audit,
    describe_encryption,
    describe_pooling,
    format_fingerprint,
)

if TYPE_CHECKING:
    from protocol.bundle.inspection import BundleInspection
    from protocol.bundle.manifest import AuditResult
    from protocol.bundle.verdict import PrivacyVerdict
    from shared.config.cohort import StructureStatistics
    from source_site.federation.coordinator import FederationResult
    from source_site.release.approvals import ApprovalResult
    from source_site.release.releases import Release
    from target_site.fetching import FetchResult

_OUTCOME_STYLES = {"passed": "green", "not audited": "yellow", "inconclusive": "yellow", "failed": "red"}
_STRUCTURE_HEADINGS = ("structure", "label", "patients", "typical volume", "SD", "connected", "position", "air-free")


def render_release(release: Release) -> Renderables:
    """Yield the output of `source release`."""
    terms = release.terms
    yield (
        f"Release {terms.sequence_number}: model {release.model} for {terms.recipient.name}, "
        f"until {terms.expires_at:%Y-%m-%d}."
    )
    yield f"Bundle: {release.path}"
    yield f"SHA-256: {release.sha256}"
    yield _render_finding(describe_encryption(terms))
    yield from render_membership_audit(terms.audit, release.verdict)


def render_federation(result: FederationResult) -> Renderables:
    """Yield the output of `federation coordinate`."""
    patient_count = result.model.read_metadata().cohort.patient_count
    yield f"Model {result.model.number}: trained by {', '.join(result.members)} on {patient_count} patients."
    if result.undelivered:
        yield f"Not yet delivered to {', '.join(result.undelivered)}. Repeat this command when they can join again."
    yield "To release it, give each member's file from `federation approve` to `source release` with --approval."


def render_approval(result: ApprovalResult) -> Renderables:
    """Yield the output of `federation approve`."""
    approval = result.consent
    yield f"Model {result.model} may be released to {approval.recipient.name} until {approval.expires_at:%Y-%m-%d}."
    yield f"That site's fingerprint: {format_fingerprint(approval.recipient.fingerprint)}"
    yield from render_membership_audit(approval.audit, result.verdict)
    yield f"Give {result.path} to the coordinator."


def render_releases(releases: list[Release]) -> Renderables:
    """Yield the output of `source releases`."""
    if not releases:
        yield "This site has no release."
        return
    rows = [
        (
            release.terms.sequence_number,
            release.model,
            release.terms.recipient.name,
            release.terms.approvals[0].approver_name,
            f"{release.terms.expires_at:%Y-%m-%d}",
            release.state,
        )
        for release in releases
    ]
    yield build_table(("release", "model", "recipient", "approved by", "expires", "state"), rows)


def render_fetch(result: FetchResult) -> Renderables:
    """Yield the output of `target fetch`."""
    terms = result.terms
    state = "verified and installed" if result.is_new else "already installed"
    yield f"Release {terms.sequence_number} from {terms.issuer.name}: {state} as model {result.model.number}."


def render_inspection(inspection: BundleInspection) -> Renderables:
    """Yield the output of `inspect`."""
    yield _create_heading("Issuer and approvals")
    yield from _render_release_metadata(inspection)
    yield _create_heading("Model card")
    yield from (f"{heading}: {text}" for heading, text in inspection.model_card.to_rows())
    yield _create_heading("Contents")
    yield from _render_contents(inspection)
    yield _create_heading("Patient privacy")
    yield from _render_privacy(inspection)


def _render_release_metadata(inspection: BundleInspection) -> Renderables:
    terms = inspection.terms
    yield (
        f"Release {terms.sequence_number}, unchanged since it was signed. Compare the issuer's fingerprint with yours."
    )
    for direction, site in (("From", terms.issuer), ("To", terms.recipient)):
        yield f"{direction}: {site.name}\n  {format_fingerprint(site.fingerprint)}"
    for approval in terms.approvals:
        approval_time = f"{approval.approved_at:%Y-%m-%d %H:%M %Z}"
        yield f"Approved by: {approval.approver_name} for {approval.site.name}, {approval_time}"
    expiry_time = f"{terms.expires_at:%Y-%m-%d %H:%M %Z}"
    yield Text(f"EXPIRED: {expiry_time}", "red") if inspection.expired else f"Expires: {expiry_time}"
    yield f"SHA-256: {inspection.sha256}"


def _render_contents(inspection: BundleInspection) -> Renderables:
    metadata = inspection.model
    plan = metadata.plan
    cohort = metadata.cohort
    member_rows = [(member.name, f"{member.size:,}", MEMBER_DESCRIPTIONS[member.name]) for member in inspection.members]
    yield build_table(("file", "bytes", "contents"), member_rows)
    yield (
        f"A {plan.size} {plan.dimension_count}D network with {inspection.parameters:,} parameters for "
        f"{', '.join(plan.channels)} scans, trained for {metadata.step_count} steps with the {metadata.preset} preset."
    )
    spacing = _format_sizes((cohort.slice_spacing, *plan.preprocessing.spacing[1:]))
    bounding_box_size = _format_sizes(cohort.bounding_box_size_mm)
    yield f"Its voxel spacing is about {spacing} mm. The structures' bounding box is about {bounding_box_size} mm."
    structure_rows = [
        (structure.name, structure.value, *_format_structure_statistics(statistics))
        for structure, statistics in zip(plan.structures, cohort.structures, strict=True)
    ]
    yield build_table(_STRUCTURE_HEADINGS, structure_rows)
    yield "The bundle contains no image, case name, path or scan date."


def _format_structure_statistics(statistics: StructureStatistics | None) -> tuple[object, ...]:
    """Return a structure's cells from "patients" on. The volume's mean and standard deviation are geometric."""
    if statistics is None:
        return "too few", "withheld", "", "", "", ""
    return (
        statistics.patient_count,
        f"{math.exp(statistics.log_volume_mean):,.1f} mL",
        f"×{math.exp(statistics.log_volume_std):.2f}",
        _describe_connectivity(statistics),
        _describe_position(statistics),
        "yes" if statistics.is_air_free else "no",
    )


def _describe_connectivity(statistics: StructureStatistics) -> str:
    if statistics.is_single_component:
        return "yes"
    return "usually" if statistics.is_usually_single_component else "no"


def _describe_position(statistics: StructureStatistics) -> str:
    if statistics.has_variable_location:
        return "variable"
    if statistics.relative_slice_position is None:
        return "fixed"
    return f"fixed at {statistics.relative_slice_position:g}"


def _render_privacy(inspection: BundleInspection) -> Renderables:
    yield f"The model was trained on {inspection.model.cohort.patient_count} patients, and is not anonymous."
    yield from map(_render_finding, (describe_pooling(inspection), describe_encryption(inspection.terms)))
    yield from render_membership_audit(inspection.terms.audit, inspection.verdict)


def render_verdict(verdict: PrivacyVerdict) -> Renderables:
    """Yield a privacy verdict, its reason, and its advice if it has any."""
    yield Text(f"Privacy verdict: {verdict.outcome}.", f"bold {_OUTCOME_STYLES[verdict.outcome]}")
    yield f"{verdict.reason} {verdict.advice}".strip()


def render_membership_audit(results: Sequence[AuditResult], verdict: PrivacyVerdict) -> Renderables:
    """Yield a privacy verdict, and the results that it is based on."""
    yield from render_verdict(verdict)
    if not results:
        return
    yield describe_audit(results[0])
    yield "An AUC of 0.5 is chance level, and 1 is a perfect attack."
    rows = [
        (
            ATTACK_DESCRIPTIONS.get(result.attack, result.attack),
            f"{result.auc:.2f}",
            f"{result.auc_lower_bound:.2f} to {result.auc_upper_bound:.2f}",
        )
        for result in results
    ]
    yield build_table(("attack on", "AUC", "95% interval"), rows)


def _render_finding(finding: Finding) -> Text:
    return Text(finding.text, "bold red" if finding.is_warning else "")


def _create_heading(text: str) -> Text:
    return Text(f"\n{text}", "bold underline")


def _format_sizes(sizes_mm: Iterable[float]) -> str:
    return " × ".join(f"{size_mm:g}" for size_mm in sizes_mm)
