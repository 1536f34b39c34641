"""Commands in real child processes that are forked from a server, so that torch is imported only once."""

import multiprocessing
import os
import sys
from subprocess import CompletedProcess

from segbridge.cli.app import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "segbridge.cli.app",
        "source_site.training.pipeline",
        "target_site.adaptation.pipeline",
        "target_site.prediction.pipeline",
        "torch._dynamo",  # The first optimizer imports it.
    ]
)


def _run_main(arguments, cwd, setup, output_connection):
    sys.stdout = sys.stderr = os.fdopen(output_connection.fileno(), "w", buffering=1, closefd=False)
    os.chdir(cwd)
    sys.argv = ["segbridge", *arguments]
    if setup:
        setup()
    main()


def run_forked_cli(*arguments, cwd, setup=None):
    """Call the picklable `setup` and then the command in a child. The result's `stdout` includes standard error."""
    arguments = list(map(str, arguments))
    reader, writer = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_run_main, args=(arguments, cwd, setup, writer))
    with writer:
        process.start()
    with reader, open(reader.fileno(), errors="replace", closefd=False) as stream:
        output = stream.read()
    process.join()
    return CompletedProcess(arguments, process.exitcode, output)
