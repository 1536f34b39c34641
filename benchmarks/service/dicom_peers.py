"""The service's DICOM peers on loopback: senders that retry, and an archive that can go down."""

import time
from collections import deque
from contextlib import suppress
from threading import Event

from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.association import Association

from benchmarks.service.result_checks import get_source_series_uid
from protocol.transport.address import Address

_SUCCESS = 0x0000
_RETRY_INTERVAL_SECONDS = 0.2


class Archive:
    """A C-STORE SCP that accepts every object, and keeps each SEG, repeated deliveries included."""

    def __init__(self) -> None:
        self.address = Address.allocate_loopback()
        self.segmentations: list[Dataset] = []
        self.source_series_uids: set[str] = set()
        self._application_entity = AE("ARCHIVE")
        self._application_entity.supported_contexts = AllStoragePresentationContexts

    def start_server(self) -> None:
        """Listen on `address`."""
        self._application_entity.start_server(
            (self.address.host, self.address.port), block=False, evt_handlers=[(evt.EVT_C_STORE, self._store_object)]
        )

    def stop_server(self) -> None:
        """Abort the open associations, and close the port."""
        self._application_entity.shutdown()

    def _store_object(self, event: evt.Event) -> int:
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        if dataset.SOPClassUID == uid.SegmentationStorage:
            self.segmentations.append(dataset)
            self.source_series_uids.add(get_source_series_uid(dataset))
        return _SUCCESS


def send_instances(address: Address, queue: deque[Dataset], acknowledged_uids: list[str], stop_event: Event) -> None:
    """Send from a shared queue over one connection. An instance is repeated until acknowledged, and never after."""
    application_entity = AE("SCANNER")
    application_entity.add_requested_context(uid.CTImageStorage, uid.ExplicitVRLittleEndian)
    association: Association | None = None
    instance = None
    while not stop_event.is_set():
        if instance is None:
            try:
                instance = queue.popleft()
            except IndexError:
                break
        if association is None or not association.is_established:
            association = application_entity.associate(address.host, address.port, ae_title="SEGBRIDGE")
        with suppress(RuntimeError):  # The association is not established.
            if association.send_c_store(instance).get("Status") == _SUCCESS:
                acknowledged_uids.append(instance.SOPInstanceUID)
                instance = None
                continue
        time.sleep(_RETRY_INTERVAL_SECONDS)
    if association is not None:
        association.release()
