"""Signal handling and JSON Lines event logging for the long-running commands."""

import json
import logging
import signal
import warnings
from datetime import UTC, datetime
from threading import Event

from segbridge.cli.terminal import print_warnings
from shared.errors import DeviceWarning
from shared.runtime.events import GPU_UNAVAILABLE, logger


class _JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="seconds")
        fields = getattr(record, "fields", {})
        return json.dumps({"time": timestamp, "level": record.levelname.lower(), "event": record.msg, **fields})


class _DeviceWarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.msg == GPU_UNAVAILABLE:
            print_warnings([vars(record)["fields"]["reason"]])


_DEVICE_WARNING_HANDLER = _DeviceWarningHandler()


def show_device_warnings() -> None:
    """Print an unusable GPU's event as one line on standard error, instead of Python's warning."""
    warnings.simplefilter("ignore", DeviceWarning)
    logger.addHandler(_DEVICE_WARNING_HANDLER)


def enable_event_logging() -> None:
    """Write each event to standard error as one line of JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLinesFormatter())
    logger.removeHandler(_DEVICE_WARNING_HANDLER)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="pydicom")  # Its warnings quote header values, which identify patients.


def install_signal_handlers() -> Event:
    """Enable event logging, and return an `Event` that SIGINT and SIGTERM set."""
    enable_event_logging()
    stop_event = Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event
