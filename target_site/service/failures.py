"""Classify errors, and describe them for a job's record or for an event."""

import errno

from shared.errors import InputError, SegbridgeError, SiteError
from shared.io.file_names import escape_file_name

_STORAGE_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EACCES, errno.EMFILE)


def is_storage_error(error: Exception) -> bool:
    """Return whether the site is at fault instead of the scan, so that the same work can succeed later."""
    return isinstance(error, SiteError) or (isinstance(error, OSError) and error.errno in _STORAGE_ERROR_NUMBERS)


def describe_job_error(error: Exception) -> str:
    """Return the full message, which may name an input file."""
    return escape_file_name(str(error) if isinstance(error, SegbridgeError) else f"{type(error).__name__}: {error}")


def describe_error_for_event(error: Exception) -> str:
    """Return a message without file names or header values, either of which can identify a patient."""
    if isinstance(error, OSError):
        return error.strerror or type(error).__name__
    if isinstance(error, InputError):
        return "a scan, an option or the outbox cannot be used"
    return str(error) if isinstance(error, SegbridgeError) else type(error).__name__
