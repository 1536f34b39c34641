"""The marker files and the output ledger of version 0.1.0 move into the job store, despite a crash at any step."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from protocol.site.directory import Site
from segbridge import Target
from target_site.jobs.database import Database
from target_site.jobs.migration import open_job_store
from tests.compatibility import archive
from tests.helpers import hash_directory

ARCHIVE_PATH = Path(__file__).parents[2] / "stored/state/format-2.tar.xz"


@pytest.fixture
def released_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive.extract_archive(ARCHIVE_PATH, Path())


def migrate_until_exit(site_directory, step_count):
    """Migrate in a child process that exits without cleanup before its statement or deletion number `step_count`."""
    if (process_id := os.fork()) == 0:
        counter = itertools.count()

        def count_steps(function):
            return lambda *args, **kwargs: os._exit(9) if next(counter) == step_count else function(*args, **kwargs)

        exit_status = 1
        try:
            Database.execute = count_steps(Database.execute)
            os.unlink = count_steps(os.unlink)
            with open_job_store(Site.open(site_directory)):
                exit_status = 0
        finally:
            os._exit(exit_status)
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


@pytest.mark.usefixtures("released_state")
def test_migration_resumes_after_an_exit_at_every_step():
    records = sorted(path.read_text() for path in Path("west/outputs").iterdir() if not path.suffix)
    views = sorted(path.read_bytes() for path in Path("west/outputs").glob("*.views"))
    markers = sorted(path.name for path in Path("west/node").iterdir())
    for step_count in itertools.count():
        directory = Path(shutil.copytree("west", f"copy-{step_count}", ignore=shutil.ignore_patterns("models")))
        exit_status = migrate_until_exit(directory, step_count)
        with open_job_store(Site.open(directory)) as store:
            assert sorted(job.record for job in store.list_jobs()) == records
            assert sorted(row[0] for row in store.execute("SELECT contents FROM views")) == views
            assert sorted(row[0] for row in store.execute("SELECT name FROM properties")) == markers
        assert not (directory / "outputs").exists()
        assert not list((directory / "node").iterdir())
        if exit_status != 9:
            break
    assert exit_status == 0
    assert step_count > 20


@pytest.mark.usefixtures("released_state")
@pytest.mark.parametrize("change", ["none", "input-dates", "edited-and-removed-results"])
def test_finished_scans_are_neither_repeated_nor_renamed(change, events):
    if change == "input-dates":
        for path in Path("inbox").iterdir():
            path.touch()
    elif change == "edited-and-removed-results":
        Path("outbox/0.nii.gz").write_bytes(b"edited")
        Path("outbox/1.nii.gz").unlink()
    before = {name: digest for name, digest in hash_directory(Path("outbox")).items() if name.endswith(".nii.gz")}
    for _ in range(2):
        stop = archive._StopAfterOneIteration()
        Target("west").serve(inbox="inbox", outbox="outbox", stop=stop, settle_seconds=0, device="cpu")
    after = {name: digest for name, digest in hash_directory(Path("outbox")).items() if name.endswith(".nii.gz")}
    assert after == before
    assert not events("segmented") + events("adapting") + events("scan-refused") + events("queueing-failed")
    with open_job_store(Site.open(Path("west"))) as store:
        assert sorted(job.name for job in store.list_jobs("input_key IS NOT NULL AND state = 'done'")) == ["0", "1"]
