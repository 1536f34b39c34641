"""Poll a DICOMweb archive for new series, on a background thread.

A poll lists the recent studies with their instance counts, and queries only those whose count has changed. A series
is retrieved once its count has been constant for the settle time, and reaches the sink only when all of it has arrived.
"""

import logging
import time
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event, Thread
from typing import Self

from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian

from protocol.site.settings import SiteSettings
from shared.errors import InputError, SegbridgeError, TransportError
from shared.runtime.events import emit_event
from target_site.service.dicomweb_client import ArchiveUnavailableError, Attributes, DicomwebClient, get_json_values
from target_site.service.series_rules import find_attribute_rejection
from target_site.service.sources.base import InputSource, InstanceSink
from target_site.service.sources.instance_header import read_instance_header

MAX_STUDY_COUNT_WITHOUT_LOOKBACK = 1000
"""Prevents a default configuration from segmenting every study that a hospital has ever archived."""

_MAX_RETRY_SECONDS = 900
_SHUTDOWN_TIMEOUT_SECONDS = 5
_LABEL_MODALITIES = {"SEG", "RTSTRUCT"}
_NON_IMAGE_MODALITIES = {"SR", "RTPLAN", "RTDOSE", "RTRECORD", "PR", "KO", "DOC", "REG", "ECG"}
_SOP_INSTANCE_UID = "00080018"
_MODALITY = "00080060"
_STUDY_INSTANCE_UID = "0020000D"
_SERIES_INSTANCE_UID = "0020000E"
_STUDY_INSTANCE_COUNT = "00201208"
_SERIES_INSTANCE_COUNT = "00201209"
_RULE_TAGS = {"Modality": _MODALITY, "SeriesDescription": "0008103E", "BodyPartExamined": "00180015"}


@dataclass
class _SeriesState:
    """What is known of a series since its instance count last changed."""

    instance_count: int
    due_time: float
    """The monotonic time before which it is not retrieved."""
    failure_count: int = 0
    is_finished: bool = False
    is_selected_scan: bool = False


@dataclass
class _StudyState:
    series: dict[str, _SeriesState]
    finished_instance_count: int | None = None
    """The study's instance count when all its series were last finished."""


class DicomwebSource(InputSource):
    """An input source that polls while it is entered."""

    def __init__(
        self,
        client: DicomwebClient,
        settings: SiteSettings,
        sink: InstanceSink,
        *,
        settle_seconds: float,
        spool_directory: Path,
    ) -> None:
        self._client = client
        self._settings = settings
        self._sink = sink
        self._settle_seconds = settle_seconds
        self._poll_seconds = settings.dicomweb.poll_seconds or max(settle_seconds, 1)
        self._spool_directory = spool_directory
        self._studies: dict[str, _StudyState] = {}
        self._stop_event = Event()
        self._thread = Thread(target=self._poll_until_stopped, name="dicomweb", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_event.set()
        self._thread.join(_SHUTDOWN_TIMEOUT_SECONDS)  # It may be waiting for an archive that does not answer.

    def poll_archive(self) -> None:
        """Retrieve each series that is due. Raises SegbridgeError or OSError if the archive cannot be listed."""
        instance_counts = self._list_studies()
        self._studies = {uid: self._studies.get(uid) or _StudyState({}) for uid in instance_counts}
        for study_uid, instance_count in instance_counts.items():
            study = self._studies[study_uid]
            if self._stop_event.is_set():
                return
            if instance_count is not None and instance_count == study.finished_instance_count:
                continue
            try:
                if self._poll_study(study_uid, study):
                    study.finished_instance_count = instance_count
            except ArchiveUnavailableError:
                raise
            except Exception as error:  # One study must not block those after it.
                _emit_failure(error)

    def _poll_until_stopped(self) -> None:
        while not self._stop_event.is_set():
            try:
                self.poll_archive()
            except Exception as error:
                _emit_failure(error)
            self._client.close()  # A server may drop a connection that is idle until the next poll.
            self._stop_event.wait(self._poll_seconds)

    def _list_studies(self) -> dict[str, int | None]:
        """Return the instance count of each study in the lookback period, or None where the archive gives none."""
        parameters = {"includefield": _STUDY_INSTANCE_COUNT}
        lookback_days = self._settings.dicomweb.lookback_days
        if lookback_days is not None:
            parameters["StudyDate"] = f"{date.today() - timedelta(days=lookback_days):%Y%m%d}-"
        matches = self._client.search("studies", _STUDY_INSTANCE_UID, parameters)
        if lookback_days is None:
            matches = islice(matches, MAX_STUDY_COUNT_WITHOUT_LOOKBACK + 1)
        instance_counts = {uid: _get_count(attributes, _STUDY_INSTANCE_COUNT) for uid, attributes in matches}
        if lookback_days is None and len(instance_counts) > MAX_STUDY_COUNT_WITHOUT_LOOKBACK:
            raise InputError(
                f"The archive has more than {MAX_STUDY_COUNT_WITHOUT_LOOKBACK} studies, so none is retrieved. "
                "Set dicomweb.lookback_days in site.toml."
            )
        return instance_counts

    def _poll_study(self, study_uid: str, study: _StudyState) -> bool:
        """Retrieve the study's series that are due, and return whether all of them are finished."""
        parameters = {"includefield": ",".join([_SERIES_INSTANCE_COUNT, *_RULE_TAGS.values()])}
        matches = dict(self._client.search(f"studies/{study_uid}/series", _SERIES_INSTANCE_UID, parameters))
        for series_uid, attributes in sorted(matches.items(), key=lambda match: _is_label_series(match[1])):
            instance_count = _get_count(attributes, _SERIES_INSTANCE_COUNT)
            if instance_count is None:
                instance_count = len(self._list_instances(study_uid, series_uid))
            series = study.series.get(series_uid)
            if series is None or series.instance_count != instance_count:
                stored_count = self._sink.get_instance_count(study_uid, series_uid)
                # A series that a killed process stored in part must be completed before the runner's settle time ends.
                delay_seconds = 0 if series is None and stored_count else self._settle_seconds
                series = _SeriesState(instance_count, time.monotonic() + delay_seconds)
                if _is_label_series(attributes):  # It may correct a result. These come last, after the study's scans.
                    is_selected = any(state.is_selected_scan for state in study.series.values())
                else:
                    is_selected = series.is_selected_scan = stored_count >= instance_count or not self._is_excluded(
                        attributes
                    )
                series.is_finished = stored_count >= instance_count or not is_selected
                study.series[series_uid] = series
            if not series.is_finished and time.monotonic() >= series.due_time:
                self._try_retrieval(study_uid, series_uid, series)
        return bool(matches) and all(study.series[series_uid].is_finished for series_uid in matches)

    def _is_excluded(self, attributes: Attributes) -> bool:
        """Apply the rules that the query's result can decide. An archive need not return every requested attribute."""
        if not _NON_IMAGE_MODALITIES.isdisjoint(get_json_values(attributes, _MODALITY)):
            return True
        header = Dataset()
        for keyword, tag in _RULE_TAGS.items():
            setattr(header, keyword, get_json_values(attributes, tag))
        undecidable_rules: dict[str, object] = {}
        if not header.Modality:
            undecidable_rules["modalities"] = ()
        if not header.BodyPartExamined:
            undecidable_rules["body_parts"] = ()
        if not header.SeriesDescription:
            undecidable_rules |= {"description": None, "exclude_description": None}
        if reason := find_attribute_rejection(header, self._settings.series.model_copy(update=undecidable_rules)):
            emit_event("series-not-retrieved", reason=reason)
        return reason is not None

    def _list_instances(self, study_uid: str, series_uid: str) -> list[str]:
        resource = f"studies/{study_uid}/series/{series_uid}/instances"
        return [f"{resource}/{uid}" for uid, _ in self._client.search(resource, _SOP_INSTANCE_UID, {})]

    def _try_retrieval(self, study_uid: str, series_uid: str, series: _SeriesState) -> None:
        try:
            if self._sink.get_instance_count(study_uid, series_uid) < series.instance_count:
                self._retrieve_series(study_uid, series_uid, series.instance_count)
            series.is_finished = True
        except Exception as error:
            _emit_failure(error)
            series.failure_count += 1
            backoff_seconds = self._poll_seconds * (2 ** min(series.failure_count - 1, 20) - 1)
            series.due_time = time.monotonic() + min(backoff_seconds, _MAX_RETRY_SECONDS)

    def _retrieve_series(self, study_uid: str, series_uid: str, expected_count: int) -> None:
        """Spool the series to an unlinked file first, so that an outage cannot leave part of it to be segmented."""
        resources = self._list_instances(study_uid, series_uid)
        if len(resources) < expected_count:
            raise TransportError(f"The archive lists {len(resources)} of a series' {expected_count} instances.")
        with TemporaryFile(dir=self._spool_directory) as spool:
            instances = []
            for resource in resources:
                if self._stop_event.is_set():
                    return
                encoded = self._retrieve_instance(resource)
                header = read_instance_header(encoded, self._settings.dicom.max_instance_bytes)
                if (header.get("StudyInstanceUID"), header.get("SeriesInstanceUID")) != (study_uid, series_uid):
                    raise TransportError("The archive returned an instance of another series than the one requested.")
                instances.append((header, spool.write(encoded)))
            spool.seek(0)
            for header, byte_count in instances:
                self._sink.store_instance(spool.read(byte_count), header)
        emit_event("series-retrieved", instances=len(instances))

    def _retrieve_instance(self, resource: str) -> bytes:
        """Request the stored transfer syntax, and then the one that every server must support."""
        try:
            return self._client.retrieve_instance(resource, "*")
        except ArchiveUnavailableError:
            raise
        except TransportError:
            return self._client.retrieve_instance(resource, ExplicitVRLittleEndian)


def _is_label_series(attributes: Attributes) -> bool:
    return not _LABEL_MODALITIES.isdisjoint(get_json_values(attributes, _MODALITY))


def _get_count(attributes: Attributes, tag: str) -> int | None:
    values = get_json_values(attributes, tag)
    return (int(values[0]) or None) if values else None


def _emit_failure(error: Exception) -> None:
    """Report `error` without a path or the text of an unexpected exception, either of which can quote a header."""
    reason = str(error) if isinstance(error, SegbridgeError) else getattr(error, "strerror", None)
    emit_event("dicomweb-failed", logging.ERROR, reason=reason or type(error).__name__)
