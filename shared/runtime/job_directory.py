"""The directory in which a long-running job keeps its checkpoints."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shared.runtime.distributed import DistributedContext


@contextmanager
def open_job_directory(site_root: Path, job_id: str, distributed_context: DistributedContext) -> Iterator[Path]:
    """Yield the directory of `job_id`. It is removed on success, and kept on failure so that the job can resume."""
    directory = site_root / "work" / job_id
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    yield directory
    distributed_context.all_gather(None)  # A barrier: other processes can still be using the directory.
    distributed_context.run_on_main_process(lambda: shutil.rmtree(directory))
