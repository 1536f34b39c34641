"""`federation join`: reply to the coordinator's requests until it delivers the model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from protocol.bundle.signature import compute_sha256
from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from protocol.site.trust import get_trusted_card
from protocol.transport.federation_client import FederationClient
from shared.config.options import TrainingOptions
from shared.errors import SegbridgeError, TransportError
from shared.models.store import StoredModel
from shared.runtime.device import DeviceContext, translate_out_of_memory_error
from shared.runtime.progress import Progress
from shared.storage.schemas import format_validation_error
from shared.training.loop import RunContext
from source_site.federation.member_app import MemberApp
from source_site.federation.serialization import decode_message, encode_message
from source_site.training.dataset_split import DatasetSplit


def join_federation(
    site: Site, data_directory: Path, client: FederationClient, options: TrainingOptions, progress: Progress
) -> StoredModel:
    """Train for the coordinator on the dataset in `data_directory`, and return the delivered model."""
    get_trusted_card(site, client.coordinator_name, "source")
    run_context = RunContext(DeviceContext.detect(options.device), site.root / "work", progress=progress)
    with site.acquire_lock("training"), translate_out_of_memory_error():
        app = MemberApp(site, DatasetSplit.from_directory(data_directory, options, progress), run_context)
        app.enforce_min_patient_count()
        while app.model is None:
            try:
                _handle_next_request(site, client, app)
            except BaseException:
                # An empty reply reports the failure without its cause, which could identify a patient.
                with suppress(SegbridgeError, OSError):
                    replace(client, timeout_seconds=0.0).send_reply(b"", b"")
                raise
        return app.model


def _handle_next_request(site: Site, client: FederationClient, app: MemberApp) -> None:
    try:
        request_id, request = client.receive_message()
        kind, content = decode_message(request)
        reply = encode_message(kind, app.handle_message(kind, content))
    except ValueError as error:
        raise TransportError(f"The coordinator's request was rejected: {format_validation_error(error)}.") from error
    append_audit_event(
        site, "sent", site_name=client.coordinator_name, what=kind, bytes=len(reply), sha256=compute_sha256(reply)
    )
    client.send_reply(request_id, reply)
