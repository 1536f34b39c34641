"""The gRPC client. It opens only outbound connections, and no release request contains patient data."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from protocol.bundle.archive import MAX_BUNDLE_BYTES
from protocol.site.certificates import get_tls_identity
from protocol.site.directory import Site
from protocol.site.identity import SiteIdentity
from protocol.site.tls_compatibility import validate_certificate_usage
from protocol.transport.address import Address
from protocol.transport.diagnosis import describe_validity_error, diagnose_rpc_failure
from protocol.wire import releases_pb2, releases_pb2_grpc
from shared.errors import TransportError
from shared.runtime.progress import Progress

CALL_TIMEOUT_SECONDS = 20.0
DOWNLOAD_TIMEOUT_SECONDS = 120.0

_MAX_ATTEMPTS_BY_STATUS = {grpc.StatusCode.DEADLINE_EXCEEDED: 1, grpc.StatusCode.UNAVAILABLE: 3}
"""The limit on consecutive calls that receive no data. The first retry can still use the broken connection."""
_RETRY_BACKOFF_SECONDS = 0.5


@contextmanager
def open_channel(
    site: Site, address: Address, peers: Sequence[SiteIdentity], *, use_proxy: bool = True
) -> Iterator[grpc.Channel]:
    """Open a mutual TLS channel to one of `peers`.

    Raises:
        TransportError: With a diagnosis, if a call in the `with` block fails.
    """
    identity = get_tls_identity(site)
    validate_certificate_usage(identity.parse_certificate(), "clientAuth")
    proxy = site.read_settings().proxy if use_proxy else None
    for certificate in (identity.parse_certificate(), *site.card.load_ca_certificates()):
        if validity_error := describe_validity_error("This site's certificate", certificate):
            raise TransportError(validity_error)
    credentials = grpc.ssl_channel_credentials(
        b"".join(card.get_ca_certificates_pem() for card in peers), identity.key, identity.certificate
    )
    # By default gRPC reads https_proxy, and shares connections between channels.
    proxy_option = ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0)
    options = [proxy_option, ("grpc.use_local_subchannel_pool", 1), ("grpc.dns_enable_srv_queries", 0)]
    with grpc.secure_channel(f"dns:///{address}", credentials, options) as channel:
        try:
            yield channel
        except grpc.RpcError as error:
            raise TransportError(diagnose_rpc_failure(error.code(), address, peers, proxy)) from error


def get_latest_release(channel: grpc.Channel) -> releases_pb2.ReleaseDescriptor:
    """Request the descriptor of the newest release for this site, and validate its size and digest length."""
    stub = releases_pb2_grpc.ReleasesStub(channel)
    release = stub.Newest(releases_pb2.NewestRequest(), timeout=CALL_TIMEOUT_SECONDS)
    if not 0 < release.size <= MAX_BUNDLE_BYTES:
        raise TransportError(
            f"The source offers {release.size:,} bytes that cannot be a bundle; expected 1 to {MAX_BUNDLE_BYTES:,}."
        )
    if len(release.sha256) != 32:
        raise TransportError(f"The source sent a SHA-256 digest of {len(release.sha256)} bytes, expected 32.")
    return release


def download_release(
    channel: grpc.Channel, release: releases_pb2.ReleaseDescriptor, path: Path, progress: Progress
) -> None:
    """Append the missing bytes of `release` to `path`, resuming interrupted calls while they make progress."""
    stub = releases_pb2_grpc.ReleasesStub(channel)
    failed_attempt_count = 0
    with path.open("ab") as stream:
        while (start_offset := stream.tell()) < release.size:
            request = releases_pb2.DownloadRequest(sequence_number=release.sequence_number, offset=start_offset)
            try:
                for chunk in stub.Download(request, timeout=DOWNLOAD_TIMEOUT_SECONDS):
                    if stream.tell() + len(chunk.data) > release.size:
                        path.unlink()
                        raise TransportError(
                            f"The source sent more bytes than it offered ({release.size:,}). Nothing was kept."
                        )
                    stream.write(chunk.data)
                    progress("Downloading", stream.tell(), release.size)
            except grpc.RpcError as error:
                failed_attempt_count = failed_attempt_count + 1 if stream.tell() == start_offset else 0
                if failed_attempt_count >= _MAX_ATTEMPTS_BY_STATUS.get(error.code(), 0):
                    raise
                time.sleep(failed_attempt_count * _RETRY_BACKOFF_SECONDS)
                continue
            if stream.tell() == start_offset:
                path.unlink()
                raise TransportError(
                    f"The source sent fewer bytes than it offered ({start_offset:,} of {release.size:,}). "
                    "Nothing was kept."
                )


def check_health(site: Site, address: Address) -> None:
    """Raise TransportError unless this site's server responds at `address`. The proxy is not used."""
    with open_channel(site, address, [site.card], use_proxy=False) as channel:
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=CALL_TIMEOUT_SECONDS)
