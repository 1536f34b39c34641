"""Build the service's DICOM sources and destinations from its options and site.toml."""

import ssl

from protocol.site.directory import Site
from protocol.site.settings import DicomTls, validate_ae_title
from protocol.transport.address import Address
from shared.config.options import ServiceOptions
from shared.errors import InputError, SiteError
from target_site.service.destinations.base import ResultDestination
from target_site.service.destinations.store_scu import StoreScu
from target_site.service.destinations.stow import StowDestination
from target_site.service.dicomweb_client import DicomwebClient
from target_site.service.sources.base import InputSource, InstanceSink
from target_site.service.sources.dicomweb import DicomwebSource
from target_site.service.sources.store_scp import StoreScp


def create_dicom_sources(site: Site, options: ServiceOptions, sink: InstanceSink) -> list[InputSource]:
    """Return the sources that `options` select. They use the network only once they are entered."""
    settings = site.read_settings()
    sources: list[InputSource] = []
    if options.dicom_listen:
        tls = settings.dicom.tls
        tls_context = _create_tls_context(site, tls, ssl.Purpose.CLIENT_AUTH) if tls and tls.listen else None
        sources.append(StoreScp(Address.parse(options.dicom_listen), settings.dicom, tls_context, sink))
    if options.dicomweb and settings.dicomweb.retrieve:
        client = DicomwebClient(options.dicomweb, settings.dicomweb, settings.dicom, site.root)
        sources.append(
            DicomwebSource(client, settings, sink, settle_seconds=options.settle_seconds, spool_directory=site.root)
        )
    return sources


def create_dicom_destinations(site: Site, options: ServiceOptions) -> list[ResultDestination]:
    """Return the destinations that `options` select. `dicom_send` replaces STOW-RS, unless site.toml asks for both."""
    settings = site.read_settings()
    destinations: list[ResultDestination] = []
    if options.dicom_send:
        ae_title, address = _parse_receiver(options.dicom_send)
        tls = settings.dicom.tls
        tls_context = _create_tls_context(site, tls, ssl.Purpose.SERVER_AUTH) if tls and tls.send else None
        destinations.append(StoreScu(ae_title, address, settings.dicom, tls_context))
    uses_stow = not options.dicom_send if settings.dicomweb.deliver is None else settings.dicomweb.deliver
    if options.dicomweb and uses_stow:
        client = DicomwebClient(options.dicomweb, settings.dicomweb, settings.dicom, site.root)
        destinations.append(StowDestination(client))
    return destinations


def _parse_receiver(text: str) -> tuple[str, Address]:
    ae_title, _, address = text.rpartition("@")
    try:
        return validate_ae_title(ae_title), Address.parse(address)
    except (ValueError, InputError):
        raise InputError(
            f"dicom_send must be AE_TITLE@HOST:PORT, such as PACS@pacs.example.org:104, got {text!r}. "
            "An AE title has 1 to 16 ASCII characters."
        ) from None


def _create_tls_context(site: Site, tls: DicomTls, purpose: ssl.Purpose) -> ssl.SSLContext:
    """Return a context for TLS 1.2 or later that requires the peer's certificate. Relative paths start at the site."""
    try:
        context = ssl.create_default_context(purpose, cafile=site.root / tls.authority)
        context.load_cert_chain(site.root / tls.certificate, site.root / tls.key, password="")
    except OSError as error:
        raise SiteError(
            f"[dicom.tls] in {site.settings_path} is unusable: {error}. Expected PEM files at {tls.certificate}, "
            f"{tls.key} (unencrypted) and {tls.authority}."
        ) from error
    context.verify_mode = ssl.CERT_REQUIRED
    return context
