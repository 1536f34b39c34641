"""Load-test `segbridge source serve` with many concurrent downloads of one large bundle. Linux only."""

import argparse
import hashlib
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import segbridge
from benchmarks.experiment import CLI_COMMAND, read_peak_memory_mib
from protocol.site.directory import Site
from protocol.transport import client
from protocol.transport.address import Address
from shared.runtime.progress import Progress, ignore_progress
from shared.storage.digests import compute_file_sha256


class _SimulatedDisconnectError(Exception):
    """Raised by a progress callback to abort a download."""


def create_padded_release(root: Path, size_megabytes: int) -> tuple[segbridge.Source, str]:
    """Release a model and pad its bundle, which the server does not parse. Return the site and the file's SHA-256."""
    source = segbridge.Source.init(root / "source", name="source")
    target = segbridge.Target.init(root / "target", name="target")
    source.trust(target.card_path)
    source.train(segbridge.phantoms(root / "data", train=10, test=0), steps=1)
    bundle_path = source.release(to="target", approved_by="benchmark").path
    padding = random.Random(0).randbytes(size_megabytes * 10**6 - bundle_path.stat().st_size)
    content = bundle_path.read_bytes() + padding
    bundle_path.write_bytes(content)
    return source, hashlib.sha256(content).hexdigest()


def download_bundle(root: Path, source: segbridge.Source, address: Address, client_index: int) -> str:
    """Download the release and return its SHA-256. Clients with an even index disconnect once, then resume."""
    path = root / f"download-{client_index}"
    disconnect_fraction = random.Random(client_index).random()

    def simulate_disconnect(stage: str, completed: int, total: int) -> None:
        if completed > disconnect_fraction * total:
            raise _SimulatedDisconnectError

    def download_release(progress: Progress) -> None:
        with client.open_channel(Site.open(root / "target"), address, [source.card]) as channel:
            client.download_release(channel, client.get_latest_release(channel), path, progress)

    if client_index % 2 == 0:
        with suppress(_SimulatedDisconnectError):
            download_release(simulate_disconnect)
    download_release(ignore_progress)
    digest = compute_file_sha256(path)
    path.unlink()
    return digest


def main() -> None:
    """Print the elapsed time and the server's peak memory. Exit with status 1 if a download is corrupt."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=50, help="Number of concurrent clients.")
    parser.add_argument("--megabytes", type=int, default=100, help="Size of the bundle.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        source, expected_digest = create_padded_release(root, options.megabytes)
        command = [*CLI_COMMAND, "source", "serve", str(root / "source"), "--listen", "127.0.0.1:0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                assert server.stdout is not None
                address = Address.parse(json.loads(server.stdout.readline())["listening"])
                start_time = time.monotonic()
                with ThreadPoolExecutor(options.clients) as pool:
                    digests = list(pool.map(partial(download_bundle, root, source, address), range(options.clients)))
                seconds = time.monotonic() - start_time
                peak_memory_mib = read_peak_memory_mib(server.pid)
            finally:
                server.terminate()
        resumed_count = sum(
            entry.event == "download" and entry.details["offset"] != 0 for entry in source.log().entries
        )
    intact_count = digests.count(expected_digest)
    print(f"{intact_count} of {options.clients} intact in {seconds:.0f} s; {resumed_count} resumed from an offset")
    print(f"The server's peak memory was {peak_memory_mib * 2**20 / 10**6:.0f} MB")
    sys.exit(intact_count != options.clients)


if __name__ == "__main__":
    main()
