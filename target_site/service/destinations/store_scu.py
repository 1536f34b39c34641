"""Delivery of results by C-STORE."""

import socket
import ssl
from pathlib import Path

from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, evt
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from protocol.site.settings import DicomSettings
from protocol.transport.address import Address
from target_site.service.destinations.base import DeliveryError


class StoreScu:
    """A result destination that opens one association for each file."""

    name = "dicom"

    def __init__(
        self, called_ae_title: str, address: Address, settings: DicomSettings, tls_context: ssl.SSLContext | None
    ) -> None:
        self._called_ae_title = called_ae_title
        self._address = address
        self._settings = settings
        self._tls_context = tls_context

    def deliver(self, path: Path) -> None:
        """Send the Part 10 file at `path`. Raises DeliveryError unless the status is a success or a warning."""
        dataset = dcmread(path)
        peer = f"{self._called_ae_title}@{self._address}"
        entity = AE(self._settings.ae_title)
        entity.connection_timeout = self._settings.timeout_seconds
        entity.acse_timeout = self._settings.timeout_seconds
        entity.dimse_timeout = self._settings.timeout_seconds
        entity.network_timeout = None  # It counts only received data, so it would expire during a long upload.
        for syntax in {dataset.file_meta.TransferSyntaxUID, ExplicitVRLittleEndian, ImplicitVRLittleEndian}:
            entity.add_requested_context(dataset.SOPClassUID, syntax)
        association = entity.associate(
            self._address.host,
            self._address.port,
            ae_title=self._called_ae_title,
            tls_args=(self._tls_context, self._address.host) if self._tls_context else None,
            evt_handlers=[(evt.EVT_CONN_OPEN, self._configure_socket)],
        )
        if association.is_rejected:
            raise DeliveryError(
                f"{peer} rejected the association. Check that it knows the AE title {self._settings.ae_title!r}."
            )
        if association.rejected_contexts and not association.accepted_contexts:
            raise DeliveryError(f"{peer} does not accept {dataset.SOPClassUID.name}. Enable it, or change --format.")
        if not association.is_established:  # This includes a rejection by a peer that disconnects at once.
            raise DeliveryError(
                f"No association with {peer}. Check that it is running, its address, dicom.tls, "
                f"and that it knows the AE title {self._settings.ae_title!r}."
            )
        try:
            status = association.send_c_store(dataset).get("Status")
        except (RuntimeError, ValueError) as error:  # The peer aborted, or accepted no usable transfer syntax.
            raise DeliveryError(f"The C-STORE request to {peer} could not be sent.") from error
        finally:
            association.release()
        if status is None:
            raise DeliveryError(f"{peer} aborted, or did not answer within {self._settings.timeout_seconds} seconds.")
        if code_to_category(status) not in (STATUS_SUCCESS, STATUS_WARNING):
            raise DeliveryError(f"{peer} returned the C-STORE status {status:04X}, expected 0000.")

    def _configure_socket(self, event: evt.Event) -> None:
        """Restore the timeout that pynetdicom clears after connecting, without which a write can block forever."""
        if (transport := event.assoc.dul.socket) and transport.socket:
            transport.socket.settimeout(self._settings.timeout_seconds)
            transport.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
