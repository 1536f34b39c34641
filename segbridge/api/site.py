"""The operations that source and target sites share: identity, trust, the audit log and stored models."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from protocol.site import certificates, encryption_keys, trust
from protocol.site.audit_log import VerifiedAuditLog, verify_audit_log
from protocol.site.directory import Site
from protocol.site.identity import Role, SiteIdentity
from segbridge.api.arguments import PathLike, to_optional_path
from shared.models.store import StoredModel

if TYPE_CHECKING:
    from segbridge.onnx_export.command import ExportResult


class AnySite:
    """An existing site of either role, opened from its directory `folder`."""

    role: Role | None = None

    def __init__(self, folder: PathLike) -> None:
        self._site = Site.open(Path(folder), self.role)

    @property
    def card(self) -> SiteIdentity:
        """The site's public identity: its name, role, public keys and CA certificate."""
        return self._site.card

    @property
    def card_path(self) -> Path:
        """The path of card.json, the public file that the other site pins with `trust`."""
        return self._site.card_path

    def export_card(self, path: PathLike) -> Path:
        """Copy card.json to `path`, for transfer to the other site."""
        return self._site.export_card(Path(path))

    def trust(self, card: PathLike, *, fingerprint: str | None = None, replace: bool = False) -> SiteIdentity:
        """Pin another site's card.

        Args:
            card: The path of the other site's card.json.
            fingerprint: If given, a card with a different fingerprint is rejected.
            replace: Replace a trusted card that has the same site name.
        """
        return trust.pin_card(self._site, Path(card), fingerprint=fingerprint, replace=replace)

    def revoke(self, name: str) -> SiteIdentity:
        """Stop trusting the site `name`. A running server rejects that site's next request."""
        return trust.revoke_card(self._site, name)

    def renew(self, *, authority: PathLike | None = None, encryption_key: bool = False) -> SiteIdentity:
        """Renew the card's CA certificate. The other site then pins the card again, with the same fingerprint.

        Args:
            authority: The hospital's renewed CA chain, for a site that uses its hospital's certificates.
            encryption_key: Make a new encryption key for a target. Earlier keys are kept, so earlier bundles still
                open. The CA certificate is then renewed only if `authority` is given.
        """
        if authority is not None or not encryption_key:
            certificates.renew_ca_certificate(Site.open(self._site.root), to_optional_path(authority))
        if encryption_key:
            encryption_keys.renew_encryption_key(self._site)
        self._site = Site.open(self._site.root)
        return self.card

    def certificate_warnings(self) -> list[str]:
        """Return a warning for each certificate that a connection requires and that expires within 30 days."""
        site = Site.open(self._site.root)
        return certificates.collect_expiry_warnings(site, trust.list_trusted_cards(site))

    def log(self, *, head: str | None = None) -> VerifiedAuditLog:
        """Verify the audit log's hash chain and return the log. `head`, an earlier head, must be in the chain."""
        return verify_audit_log(self._site, earlier_head=head)

    def models(self) -> list[StoredModel]:
        """Return the stored models, oldest first."""
        return self._site.models.list_models()

    def model_in_use(self) -> StoredModel | None:
        """Return the active model, which commands use by default, or None if there is none."""
        return self._site.models.get_active_model()

    def use(self, model: int) -> StoredModel:
        """Activate the model with the number `model`, until a newer one is trained, adapted or fetched."""
        return self._site.models.set_active_model(model)

    def export(self, out: PathLike, *, approved_by: str, model: int | None = None) -> ExportResult:
        """Write a model with its preprocessing to `out`/model.onnx, if the release policy permits it, and log that.

        Args:
            out: A directory. It also receives the label table and an example script.
            approved_by: The person who approved the export.
            model: A model number. By default, the active model.
        """
        from segbridge.onnx_export.command import export_model

        return export_model(self._site, Path(out), approved_by=approved_by, model_number=model)
