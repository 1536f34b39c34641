import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from segbridge import SiteError, TransportError
from tests.helpers import run_cli


@pytest.fixture
def log_path(sites):
    with sites.source.serve("127.0.0.1:0") as address:
        sites.target.fetch(address)
    sites.source.withdraw(1)
    sites.source.revoke("south")
    return sites.source_directory / "log.jsonl"


def test_each_entry_contains_hash_of_previous_line(sites, log_path):
    lines = log_path.read_bytes().splitlines()
    entries = [json.loads(line) for line in lines]
    assert [entry["event"] for entry in entries] == ["trusted", "released", "download", "withdrawn", "revoked"]
    assert [entry["previous"] for entry in entries[1:]] == [hashlib.sha256(line).hexdigest() for line in lines[:-1]]
    assert entries[1]["details"]["approved_by"] == "privacy officer"
    assert entries[1]["details"]["sha256"] == hashlib.sha256(sites.bundle.read_bytes()).hexdigest()
    assert hashlib.sha256(lines[-1]).hexdigest() in run_cli("log", sites.source_directory).stdout


def test_modified_or_removed_entry_is_detected(sites, log_path):
    lines = log_path.read_bytes().splitlines(keepends=True)
    for index, line in enumerate(lines):
        for replacement in (b"", line.replace(b'"time":"2', b'"time":"1')):
            log_path.write_bytes(b"".join([*lines[:index], replacement, *lines[index + 1 :]]))
            with pytest.raises(SiteError, match="tampered"):
                sites.source.log()


def test_external_head_detects_rewritten_log(sites, log_path):
    head = sites.source.log().head
    sites.source.trust(sites.target.card_path)
    assert len(sites.source.log(head=head).entries) == 6
    for path in sites.source_directory.glob("log.*"):
        path.unlink()
    with pytest.raises(SiteError, match="never had the head"):
        sites.source.log(head=head)


def test_partial_last_entry_does_not_break_hash_chain(sites, log_path):
    log_path.write_bytes(log_path.read_bytes() + b'{"time":"20')
    sites.source.trust(sites.target.card_path)
    assert len(sites.source.log().entries) == 6


def test_concurrent_writers_preserve_hash_chain(sites):
    site = Site.open(sites.source_directory)
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda index: append_audit_event(site, "test", index=index), range(24)))
    assert len(sites.source.log().entries) == 26


def test_invalid_log_blocks_release_and_download(sites):
    (sites.source_directory / "log.jsonl").write_bytes(b"")
    with pytest.raises(SiteError, match="tampered"):
        sites.source.release(to="south", approved_by="officer")
    with sites.source.serve("127.0.0.1:0") as address, pytest.raises(TransportError, match="INTERNAL"):
        sites.target.fetch(address)
    assert len(sites.source.releases()) == 1
