"""The service from which a target downloads its releases."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from protocol.transport.address import Address
from protocol.transport.server import (
    CHUNK_BYTES,
    RpcRejectedError,
    authenticate_peer,
    require_deadline,
    run_server,
    sanitize_rpc_errors,
)
from protocol.wire import releases_pb2, releases_pb2_grpc
from shared.runtime.events import emit_event

_MAX_REQUEST_BYTES = 1024


@dataclass(frozen=True)
class ReleaseInfo:
    """A downloadable release: its sequence number, and the digest and path of its bundle."""

    sequence_number: int
    sha256: str
    path: Path


ReleaseProvider = Callable[[SiteIdentity], Sequence[ReleaseInfo]]
"""Returns the releases that a trusted site may currently download, oldest first."""


class _ReleasesServicer(releases_pb2_grpc.ReleasesServicer):
    def __init__(self, site: Site, release_provider: ReleaseProvider) -> None:
        self._site = site
        self._release_provider = release_provider

    def Newest(  # noqa: N802
        self, request: releases_pb2.NewestRequest, context: grpc.ServicerContext
    ) -> releases_pb2.ReleaseDescriptor:
        with sanitize_rpc_errors(context):
            release = self._find_release(authenticate_peer(self._site, context), sequence_number=None)
            size = release.path.stat().st_size
            return releases_pb2.ReleaseDescriptor(
                sequence_number=release.sequence_number, size=size, sha256=bytes.fromhex(release.sha256)
            )

    def Download(  # noqa: N802
        self, request: releases_pb2.DownloadRequest, context: grpc.ServicerContext
    ) -> Iterator[releases_pb2.BundleChunk]:
        with sanitize_rpc_errors(context):
            caller = authenticate_peer(self._site, context)
            release = self._find_release(caller, request.sequence_number)
            if request.offset > release.path.stat().st_size:
                raise RpcRejectedError(grpc.StatusCode.OUT_OF_RANGE, "offset past the end")
            require_deadline(context)
            details: dict[str, Any] = {
                "release": release.sequence_number,
                "site_name": caller.name,
                "offset": request.offset,
            }
            append_audit_event(self._site, "download", **details, peer=context.peer())
            emit_event("download", **details)
            with release.path.open("rb") as stream:
                stream.seek(request.offset)
                while data := stream.read(CHUNK_BYTES):
                    yield releases_pb2.BundleChunk(data=data)

    def _find_release(self, caller: SiteIdentity, sequence_number: int | None) -> ReleaseInfo:
        releases = [
            release for release in self._release_provider(caller) if sequence_number in (None, release.sequence_number)
        ]
        if not releases:
            raise RpcRejectedError(grpc.StatusCode.NOT_FOUND, "no release")
        return releases[-1]


def run_release_server(
    site: Site, listen_address: Address, release_provider: ReleaseProvider
) -> AbstractContextManager[Address]:
    """Return a context manager that serves the provider's releases and yields the bound address."""
    register = partial(releases_pb2_grpc.add_ReleasesServicer_to_server, _ReleasesServicer(site, release_provider))
    return run_server(site, listen_address, register, max_request_bytes=_MAX_REQUEST_BYTES)
