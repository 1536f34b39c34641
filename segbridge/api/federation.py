"""The API of federated training, in which several source sites train one model."""

from __future__ import annotations

from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Unpack

from protocol.site.identity import SiteIdentity
from protocol.transport.address import Address
from segbridge.api.arguments import PathLike, build_options, document_keywords
from segbridge.api.source import Source
from shared.config.options import FederationOptions, MemberOptions
from shared.errors import InputError
from shared.models.store import StoredModel
from shared.runtime.progress import Progress, ignore_progress
from shared.storage.schemas import read_json

if TYPE_CHECKING:
    from segbridge.api.keyword_types import FederationKeywords, MemberKeywords
    from source_site.federation.coordinator import FederationResult
    from source_site.release.approvals import ApprovalResult

_IMPORT_LOCK = Lock()
"""A coordinator and its members may start in threads of one process, and concurrent imports of SciPy can fail."""


class Coordinator(Source):
    """A source site that has no scans, and aggregates its members' weights and statistics."""

    @document_keywords(FederationOptions)
    def coordinate(
        self, listen: str, *, progress: Progress = ignore_progress, **keywords: Unpack[FederationKeywords]
    ) -> FederationResult:
        """Train a model with `members`, which connect to `listen` (HOST:PORT) and each run `steps` steps.

        After an interruption, the same call resumes.
        """
        options = build_options(FederationOptions, keywords)
        with _IMPORT_LOCK:
            from source_site.federation.coordinator import coordinate_federation

        return coordinate_federation(self._site, Address.parse(listen), options, progress)


class Member(Source):
    """A source site that trains on its local scans for a coordinator."""

    @document_keywords(MemberOptions)
    def join(
        self,
        data: PathLike,
        *,
        coordinator: str,
        at: str,
        progress: Progress = ignore_progress,
        **keywords: Unpack[MemberKeywords],
    ) -> StoredModel:
        """Train on `data` for the trusted site `coordinator` at `at` (HOST:PORT), until it delivers the model."""
        options = build_options(MemberOptions, keywords)
        with _IMPORT_LOCK:
            from protocol.transport.federation_client import FederationClient
            from source_site.federation.member import join_federation

        client = FederationClient(self._site, coordinator, Address.parse(at), options.timeout_seconds)
        return join_federation(self._site, Path(data), client, options, progress)

    def approve(self, *, to: PathLike, approved_by: str, out: PathLike, model: int | None = None) -> ApprovalResult:
        """Write to `out` a signed approval to release the federated model to the target whose card.json is `to`."""
        from source_site.release.approvals import approve_release

        recipient = read_json(Path(to), SiteIdentity, InputError)
        if recipient.role != "target":
            raise InputError(
                f"{to} is not the card of a target: its role is {recipient.role!r}. Give the target site's card.json."
            )
        return approve_release(
            self._site, recipient, approved_by=approved_by, model_number=model, output_path=Path(out)
        )
