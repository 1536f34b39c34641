"""`target serve` as a child process that can be killed, restarted and denied disk space. Linux only."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Thread
from typing import IO, Any, Self


def wait_until(condition: Callable[[], object], timeout_seconds: float) -> bool:
    """Poll `condition`, and return whether it became true within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


class ServiceProcess:
    """A context manager that runs the service, and collects its standard error across restarts."""

    def __init__(self, site_directory: Path, arguments: Sequence[object]) -> None:
        self._command = [sys.executable, "-P", "-m", "segbridge", "target", "serve", str(site_directory)]
        self._command += map(str, arguments)
        self._max_file_size = resource.RLIM_INFINITY
        self.log_lines: list[str] = []

    def __enter__(self) -> Self:
        self.start_process()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_process()

    def start_process(self) -> None:
        """Start the service under the current file size limit."""
        # Under a file size limit, Python can leave a truncated bytecode file that breaks every later import.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        self._process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True, env=environment)
        self._reader = Thread(target=self._read_log, args=(self._process.stderr,))
        self._reader.start()
        self.limit_file_size(self._max_file_size)

    def kill_process(self) -> None:
        """Send SIGKILL, and wait for the exit."""
        self._process.kill()
        self._process.wait()
        self._reader.join()

    def get_exit_status(self) -> int | None:
        """Return None while the process runs."""
        return self._process.poll()

    def limit_file_size(self, byte_count: int) -> None:
        """Make each write beyond offset `byte_count` of any file fail, as on a full disk. RLIM_INFINITY ends that."""
        self._max_file_size = byte_count
        if self.get_exit_status() is None:
            resource.prlimit(self._process.pid, resource.RLIMIT_FSIZE, (byte_count, resource.RLIM_INFINITY))

    def read_cpu_seconds(self) -> float:
        """Return the user and system time of all threads of the current process."""
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def list_events(self, name: str) -> list[dict[str, Any]]:
        """Return the events called `name` that were logged so far."""
        return [json.loads(line) for line in self.log_lines if f'"event": "{name}"' in line]

    def _read_log(self, stream: IO[str]) -> None:
        with stream:
            for line in stream:
                self.log_lines.append(line)
