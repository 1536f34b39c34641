"""Structured log events. The library emits them, and the command line configures their handlers."""

import logging

GPU_UNAVAILABLE = "gpu-unavailable"

logger = logging.getLogger("segbridge")
logger.addHandler(logging.NullHandler())


def emit_event(event: str, level: int = logging.INFO, **fields: object) -> None:
    """Log `event` on the "segbridge" logger, with `fields` as the record's `fields` attribute."""
    logger.log(level, event, extra={"fields": fields})
