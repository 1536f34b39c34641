"""Settings that must precede every import in the tests."""

import compileall
import os
from pathlib import Path

# Each of the two pytest-xdist workers gets one thread. torch reads this variable when it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Under PYTHONDONTWRITEBYTECODE, each of the tests' hundreds of child processes would compile the packages again.
if "PYTEST_XDIST_WORKER" not in os.environ:
    for package_name in ("protocol", "segbridge", "shared", "source_site", "target_site"):
        compileall.compile_dir(Path(__file__).parent / package_name, quiet=2)
