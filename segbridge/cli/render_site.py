"""Human-readable output for site identities and the audit log."""

from protocol.bundle.manifest import SiteReference
from protocol.site.audit_log import VerifiedAuditLog
from segbridge.cli.terminal import Renderables, build_table
from segbridge.inspection.bundle_descriptions import format_fingerprint


def render_site_card(identity: dict[str, str]) -> Renderables:
    """Yield the output of `init` and `renew`. `identity` has the keys of their JSON output."""
    yield f"{identity['name']} is a {identity['role']} site. Give {identity['card']} to the other site."
    yield f"Fingerprint: {format_fingerprint(identity['fingerprint'])}"


def render_trusted_site(site: SiteReference) -> Renderables:
    """Yield the output of `trust`."""
    yield f"Now trusting {site.name}. Confirm this fingerprint with its operator, by phone or in person."
    yield f"Fingerprint: {format_fingerprint(site.fingerprint)}"


def render_audit_log(audit_log: VerifiedAuditLog) -> Renderables:
    """Yield the output of `log`."""
    rows = []
    for entry in audit_log.entries:
        details = ", ".join(f"{name}: {value}" for name, value in entry.details.items())
        rows.append((f"{entry.time:%Y-%m-%d %H:%M:%S}", entry.event, details))
    yield build_table(("time (UTC)", "event", "details"), rows)
    yield f"The hash chain of {len(audit_log.entries)} entries is intact. Store its head elsewhere, for --head:"
    yield audit_log.head
