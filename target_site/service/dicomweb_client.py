"""The QIDO-RS, WADO-RS and STOW-RS transactions (PS3.18).

Instances pass through as bytes. Errors quote no request URL and no response body, since both can identify a patient.
"""

import json
import logging
import os
import re
import ssl
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.message import Message
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

import requests

from protocol.site.settings import DicomSettings, DicomwebSettings
from shared.errors import InputError, TransportError
from shared.runtime.events import emit_event
from target_site.service.sources.instance_header import InstanceTooLargeError

Attributes = dict[str, Any]
"""A data set in the DICOM JSON model."""

_PAGE_SIZE = 200
_CHUNK_BYTES = 1 << 18
_MAX_JSON_BYTES = 64_000_000
_DICOM_JSON = "application/dicom+json"
_MULTIPART_DICOM = 'multipart/related; type="application/dicom"'
_FAILED_SOP_SEQUENCE = "00081198"
_REFERENCED_SOP_SEQUENCE = "00081199"
_OTHER_FAILURES_SEQUENCE = "0008119A"


class ArchiveUnavailableError(TransportError):
    """A request that failed for a reason that would affect any other request to the archive."""


def get_json_values(attributes: Attributes, tag: str) -> list[Any]:
    """Return the values of the attribute with the 8-digit `tag`, or an empty list if it is absent or empty."""
    return [value for value in (attributes.get(tag) or {}).get("Value") or [] if value is not None]


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is localhost or a loopback address."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.rstrip(".").rpartition(".")[2] == "localhost"


class DicomwebClient:
    """A connection pool for one archive, for use by one thread. Failed requests raise TransportError."""

    def __init__(self, url: str, settings: DicomwebSettings, limits: DicomSettings, site_root: Path) -> None:
        """Raise InputError if `url` or the credentials are unusable. Relative paths start at `site_root`."""
        host = _parse_host(url)
        self._url = url.rstrip("/")
        self._settings = settings
        self._limits = limits
        self._site_root = site_root
        self._session = requests.Session()
        self._session.trust_env = False  # Otherwise http_proxy would send scans to a proxy meant for the internet.
        if settings.proxy and not is_loopback_host(host):
            self._session.proxies = {"http": settings.proxy, "https": settings.proxy}
        if settings.authority:
            self._session.verify = str(site_root / settings.authority)
        if self._read_authorization() and urlsplit(url).scheme == "http" and not is_loopback_host(host):
            emit_event("dicomweb-unencrypted", logging.WARNING, reason="credentials are sent by http; use https")

    def close(self) -> None:
        """Close the idle connections."""
        self._session.close()

    def search(self, resource: str, uid_tag: str, parameters: Mapping[str, Any]) -> Iterator[tuple[str, Attributes]]:
        """Yield the UID and attributes of each match of a QIDO-RS query once, requesting pages as they are needed.

        A server may limit a page to fewer matches than requested, so only a page with no new match ends the search.
        """
        seen_uids: set[str] = set()
        offset = 0
        while True:
            page_parameters = {**parameters, "limit": _PAGE_SIZE, "offset": offset}
            with self._send_request("QIDO-RS", resource, _DICOM_JSON, parameters=page_parameters) as response:
                page = self._read_json(response) or []
            previous_count = len(seen_uids)
            for attributes in page:
                uid = "".join(map(str, get_json_values(attributes, uid_tag)))
                if uid not in seen_uids:
                    seen_uids.add(uid)
                    if re.fullmatch(r"[0-9A-Za-z][0-9A-Za-z.-]{0,127}", uid):  # It becomes part of a URL.
                        yield uid, attributes
                    else:
                        emit_event("instance-rejected", logging.WARNING, reason="the archive listed an invalid UID")
            if len(seen_uids) == previous_count:
                return
            offset += len(page)

    def retrieve_instance(self, resource: str, transfer_syntax: str) -> bytes:
        """Return the Part 10 file at `resource`. Raises InstanceTooLargeError if it exceeds the size limit."""
        accept = f"{_MULTIPART_DICOM}; transfer-syntax={transfer_syntax}"
        with self._send_request("WADO-RS", resource, accept) as response:
            body = self._read_body(response, self._limits.max_instance_bytes)
        if body is None:
            raise InstanceTooLargeError(self._limits.max_instance_bytes)
        content_type = Message()
        content_type["Content-Type"] = response.headers.get("Content-Type", "")
        if content_type.get_content_type() == "application/dicom":
            return body
        delimiter = f"--{content_type.get_boundary()}".encode()
        start = body.find(b"\r\n\r\n", body.find(delimiter))
        end = body.rfind(b"\r\n" + delimiter + b"--")
        if not 0 <= start < end:
            raise TransportError(f"The WADO-RS response of {self._url} is not a complete multipart message.")
        return body[start + 4 : end]

    def store_instance(self, encoded: bytes) -> None:
        """Store a Part 10 file by STOW-RS. A response that lists a failure raises TransportError, even with 2xx."""
        boundary = uuid4().hex
        part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n"
        body = part_header.encode() + encoded + f"\r\n--{boundary}--\r\n".encode()
        content_type = f"{_MULTIPART_DICOM}; boundary={boundary}"
        with self._send_request("STOW-RS", "studies", _DICOM_JSON, body=body, content_type=content_type) as response:
            result = self._read_json(response) or {}
        result = result[0] if isinstance(result, list) else result
        has_failures = any(get_json_values(result, tag) for tag in (_FAILED_SOP_SEQUENCE, _OTHER_FAILURES_SEQUENCE))
        # 202 stands for warnings or for failures, so it is a success only if the instance is listed as stored.
        if has_failures or not (response.status_code == 200 or get_json_values(result, _REFERENCED_SOP_SEQUENCE)):
            raise TransportError(f"{self._url} answered HTTP {response.status_code}, but did not store the instance.")

    def _send_request(
        self,
        transaction: str,
        resource: str,
        accept: str,
        *,
        parameters: Mapping[str, Any] | None = None,
        body: bytes | None = None,
        content_type: str | None = None,
    ) -> requests.Response:
        headers = {"Accept": accept, "Content-Type": content_type, "Authorization": self._read_authorization()}
        try:
            response = self._session.request(
                "GET" if body is None else "POST",
                f"{self._url}/{resource}",
                params=parameters,
                data=body,
                headers={name: value for name, value in headers.items() if value},
                timeout=self._limits.timeout_seconds,
                allow_redirects=False,
                stream=True,
            )
        except (requests.exceptions.SSLError, ssl.SSLError):
            raise ArchiveUnavailableError(f"TLS with {self._url} failed. Check dicomweb.authority.") from None
        except requests.RequestException as error:
            raise ArchiveUnavailableError(f"{self._url} is unreachable ({type(error).__name__}).") from None
        if response.status_code >= 300:
            response.close()
            message = f"{self._url} answered {transaction} with HTTP {response.status_code}, expected 200."
            if response.status_code == 401:
                raise ArchiveUnavailableError(f"{message} Check the credentials in [dicomweb].")
            raise TransportError(message)
        return response

    def _read_body(self, response: requests.Response, max_bytes: int) -> bytes | None:
        """Return the body, or None if it exceeds `max_bytes`."""
        body = bytearray()
        try:
            for chunk in response.iter_content(_CHUNK_BYTES):
                body += chunk
                if len(body) > max_bytes:
                    return None
        except requests.RequestException as error:
            raise TransportError(f"The response of {self._url} was interrupted ({type(error).__name__}).") from None
        return bytes(body)

    def _read_json(self, response: requests.Response) -> Any:
        if (body := self._read_body(response, _MAX_JSON_BYTES)) is None:
            raise TransportError(f"The response of {self._url} exceeds {_MAX_JSON_BYTES} bytes.")
        try:
            return json.loads(body) if body else None
        except ValueError:
            raise TransportError(f"The response of {self._url} is not JSON. Give the DICOMweb root URL.") from None

    def _read_authorization(self) -> str | None:
        """Return the Authorization header. The file is read for each request, so that a token can be renewed."""
        if self._settings.credentials_file:
            path = self._site_root / self._settings.credentials_file
            source_name = f"dicomweb.credentials_file, {path},"
            credentials = path.read_text(encoding="utf-8-sig", errors="replace").strip()
        elif self._settings.credentials_variable:
            source_name = f"dicomweb.credentials_variable, {self._settings.credentials_variable},"
            credentials = os.environ.get(self._settings.credentials_variable, "").strip()
        else:
            return None
        if re.fullmatch(r"Bearer [!-~]+", credentials):
            return credentials
        if ":" in credentials and credentials.isprintable():
            return f"Basic {b64encode(credentials.encode()).decode()}"
        raise InputError(f"{source_name} must hold one line: USER:PASSWORD or Bearer TOKEN.")


def _parse_host(url: str) -> str:
    if "@" in url or "?" in url:  # The URL is not quoted, because it may hold a secret.
        raise InputError("dicomweb must be a URL without credentials or a query. Set dicomweb.credentials_file.")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    raise InputError(f"dicomweb must be a URL such as https://pacs.example.org/dicom-web, got {url!r}.")
