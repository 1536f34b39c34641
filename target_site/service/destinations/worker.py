"""Drain a delivery queue. Each DICOM destination has a thread, so that a slow one stalls nothing else."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from shared.runtime.events import emit_event
from target_site.jobs.deliveries import Delivery, DeliveryQueue, compute_backoff_seconds
from target_site.service.destinations.base import ResultDestination
from target_site.service.failures import describe_error_for_event

_IDLE_INTERVAL_SECONDS = 0.5
_STOP_TIMEOUT_SECONDS = 5.0


def attempt_next_delivery(queue: DeliveryQueue, deliver: Callable[[Delivery], None]) -> bool | None:
    """Return whether the next delivery succeeded, or None if none is due."""
    if (delivery := queue.start_attempt()) is None:
        return None
    fields = {"job": delivery.job_id, "destination": queue.destination}
    try:
        deliver(delivery)
    except Exception as error:
        reason = describe_error_for_event(error)
        emit_event("delivery-failed", logging.WARNING, attempt=delivery.attempt_count, reason=reason, **fields)
        queue.record_failure(delivery, reason)
        return False
    queue.record_success(delivery)
    emit_event("delivered", logging.INFO, **fields)
    return True


@contextmanager
def start_delivery_thread(queue: DeliveryQueue, destination: ResultDestination) -> Iterator[None]:
    """Send the queue's files in the background. An attempt that outlasts the block is repeated at the next start."""
    stop_event = Event()

    def drain_queue() -> None:
        failure_count = 0
        while not stop_event.is_set():
            try:
                has_succeeded = attempt_next_delivery(queue, lambda delivery: destination.deliver(delivery.path))
            except Exception as error:  # The job store cannot be written.
                reason = describe_error_for_event(error)
                emit_event("delivery-failed", logging.ERROR, destination=queue.destination, reason=reason)
                has_succeeded = False
            if has_succeeded is None:
                stop_event.wait(_IDLE_INTERVAL_SECONDS)
            elif has_succeeded:
                failure_count = 0
            else:  # An archive that is down gets one attempt for each backoff, whatever the length of the queue.
                failure_count += 1
                stop_event.wait(compute_backoff_seconds(failure_count, queue.max_backoff_seconds))

    thread = Thread(target=drain_queue, name="delivery", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(_STOP_TIMEOUT_SECONDS)
