"""Running segbridge commands as child processes, with the arguments that an operator would type."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from shared.errors import SegbridgeError
from shared.runtime.threads import get_thread_count

# -P prevents a directory named `shared` or `protocol` in the working directory from shadowing those packages.
_SEGBRIDGE_COMMAND = (sys.executable, "-P", "-m", "segbridge")


@dataclass(frozen=True)
class CommandRunner:
    """Logs and runs commands. Their progress and errors go to this process's standard error."""

    log_message: Callable[[str], None]

    def run_command(self, *arguments: object) -> Any:
        """Run one command to completion, and return its JSON result. Raises `SegbridgeError` if it fails."""
        with self._start_process(arguments) as process:
            output, _ = process.communicate()
        if process.returncode:
            raise SegbridgeError(f"The demo stopped: the command above exited with status {process.returncode}.")
        return json.loads(output)

    def run_concurrently(self, commands: Sequence[Sequence[object]], *, worker_count: int) -> None:
        """Run `commands`, of which `worker_count` compute and divide the CPU threads. If one fails, stop all."""
        environment = os.environ | {"OMP_NUM_THREADS": str(max(1, get_thread_count() // worker_count))}
        with ThreadPoolExecutor(len(commands)) as executor, ExitStack() as stack:
            processes = [stack.enter_context(self._start_process(command, environment)) for command in commands]
            for future in as_completed([executor.submit(process.wait) for process in processes]):
                if status := future.result():
                    raise SegbridgeError(f"The demo stopped: one of the commands above exited with status {status}.")

    @contextmanager
    def run_server(self, *arguments: object) -> Iterator[str]:
        """Run a server command during a `with` block, and yield its HOST:PORT."""
        with self._start_process(arguments) as process:
            if process.stdout is None or not (line := process.stdout.readline()):
                raise SegbridgeError("The demo's server did not start.")
            yield json.loads(line)["listening"]

    @contextmanager
    def _start_process(
        self, arguments: Sequence[object], environment: Mapping[str, str] | None = None
    ) -> Iterator[subprocess.Popen[bytes]]:
        argument_strings = [str(argument) for argument in arguments]
        self.log_message(f"$ segbridge {shlex.join(argument_strings)}")
        command = [*_SEGBRIDGE_COMMAND, *argument_strings, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            try:
                yield process
            finally:
                process.terminate()
