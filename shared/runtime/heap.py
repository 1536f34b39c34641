"""A bound on the resident memory that heap fragmentation can hold."""

import ctypes
import mmap
import platform
from contextlib import suppress
from pathlib import Path

_MAX_GROWTH_BYTES = 256 << 20
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


class HeapTrimmer:
    """Returns glibc's free pages to the kernel whenever resident memory has grown by 256 MiB.

    Batches of varying shapes leave holes in the heap that later activations do not fit, and those stay resident.
    Trimming after every batch would make each one fault its pages in again.
    """

    def __init__(self) -> None:
        self._min_resident_bytes = read_resident_bytes()

    def trim_if_grown(self) -> None:
        """Trim if resident memory exceeds its minimum since the last trim by the limit."""
        resident_bytes = read_resident_bytes()
        self._min_resident_bytes = min(self._min_resident_bytes, resident_bytes)
        if _IS_GLIBC and resident_bytes - self._min_resident_bytes > _MAX_GROWTH_BYTES:
            ctypes.CDLL(None).malloc_trim(0)
            self._min_resident_bytes = read_resident_bytes()


def read_resident_bytes() -> int:
    """Return this process's resident set size, or 0 without Linux's /proc."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0
