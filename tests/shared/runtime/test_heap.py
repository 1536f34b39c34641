import platform
import subprocess
import sys

import pytest

from shared.runtime import heap

# Each block is below glibc's mmap threshold, and the blocks that stay allocated keep the heap from shrinking.
FRAGMENTATION_SCRIPT = """
import runpy, sys
heap = runpy.run_path(sys.argv[1])
trimmer = heap["HeapTrimmer"]()
blocks = [b"x" * 100_000 for _ in range(3000)]
blocks = blocks[::-100]
before = heap["read_resident_bytes"]()
trimmer.trim_if_grown()
print(before - heap["read_resident_bytes"]())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_holes_in_the_heap_are_returned_to_the_kernel():
    released_bytes = subprocess.check_output([sys.executable, "-c", FRAGMENTATION_SCRIPT, heap.__file__])
    assert int(released_bytes) > 250_000_000
