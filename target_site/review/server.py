"""`target review`: the viewer's HTTP server, on a loopback address."""

import ipaddress
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Thread
from typing import Self

import uvicorn

from protocol.site.directory import Site
from protocol.transport.address import Address
from shared.errors import InputError, SegbridgeError
from target_site.jobs.migration import open_job_store
from target_site.prediction.report_builder import refresh_report
from target_site.report.writer import REPORT_FILENAME
from target_site.review.guard import RequestGuard
from target_site.review.routes import create_app
from target_site.review.session import ReviewSession

_SHUTDOWN_TIMEOUT_SECONDS = 30


class ReviewServer:
    """A viewer that is served from a background thread until `close` is called or its `with` block ends.

    Attributes:
        url: The address to open in a browser. It contains the token, which is new for each server.
    """

    def __init__(self, site: Site, output_directory: Path | None, listen_address: str) -> None:
        """Serve the results in `output_directory` or, if that is None, those of the site's service.

        Raises:
            InputError: `output_directory` holds no results, or `listen_address` is not a free loopback address.
        """
        if output_directory and not (output_directory / REPORT_FILENAME).is_file():
            raise InputError(
                f"{output_directory} has no {REPORT_FILENAME}. "
                "Give a directory that `segbridge target predict` wrote, or the service's outbox."
            )
        with ExitStack() as stack:
            listener = stack.enter_context(_bind_loopback(Address.parse(listen_address)))
            address = Address(*listener.getsockname()[:2])
            token = secrets.token_urlsafe(24)
            self.url = f"http://{address}/{token}/"
            jobs = stack.enter_context(open_job_store(site))
            session = ReviewSession(site, jobs, output_directory and output_directory.resolve())
            # Browsers omit the default port from the Host header.
            hosts = {host.removesuffix(":80") for host in (str(address), f"localhost:{address.port}")}
            config = uvicorn.Config(
                RequestGuard(create_app(session, f"/{token}"), token, hosts),
                http="h11",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,  # It would record the token.
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
            )
            self._server = uvicorn.Server(config)
            self._thread = Thread(target=self._server.run, args=([listener],), name="review-server", daemon=True)
            self._thread.start()
            if output_directory:
                stack.callback(_refresh_report_if_possible, site, output_directory.resolve())
            stack.enter_context(ThreadPoolExecutor(1)).submit(session.prefetch_first_case)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Finish the requests in progress, and stop."""
        self._server.should_exit = True
        self._thread.join()
        self._resources.close()


def _refresh_report_if_possible(site: Site, output_directory: Path) -> None:
    """The decisions are already stored, so a directory that is locked or read-only is no error."""
    with suppress(SegbridgeError, OSError):
        refresh_report(site, output_directory)


def _bind_loopback(address: Address) -> socket.socket:
    try:
        host = ipaddress.ip_address("127.0.0.1" if address.host == "localhost" else address.host)
    except ValueError:
        host = None
    if host is None or not host.is_loopback:
        raise InputError(
            f"listen is {address}, expected a loopback address such as 127.0.0.1:8080, because the viewer sends scans "
            "unencrypted. From another computer, use an SSH tunnel: ssh -L 8080:127.0.0.1:8080 HOST."
        )
    family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(host), address.port), family=family)
    except OSError as error:
        raise InputError(f"Cannot serve the viewer on {address}: {error}. Choose another address.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener
