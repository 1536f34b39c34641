"""site.toml: the settings that a site's operator edits."""

import ipaddress
import json
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from protocol.site.identity import Role
from shared.storage.schemas import StrictSchema

DEFAULT_MIN_PATIENT_COUNT = 10


def _validate_host(host: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}", host):
        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise ValueError(f"{host!r} is not a host name or an IP address; give it without a port") from None
    return host


def validate_ae_title(ae_title: str) -> str:
    """Return `ae_title` without its padding. Raises ValueError unless it is a valid value of the AE representation."""
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", ae_title.strip(" ")):
        raise ValueError(f"{ae_title!r} is not an AE title; expected 1 to 16 ASCII characters without a backslash")
    return ae_title.strip(" ")


def _validate_caller_host(host: str) -> str:
    if "/" in host:
        ipaddress.ip_network(host)
        return host
    return _validate_host(host)


def _normalize_code_string(text: str) -> str:
    code = text.strip().upper()
    if not re.fullmatch(r"[A-Z0-9_ -]+", code):
        raise ValueError(f'{text!r} is not one DICOM code; expected a list of separate values, such as ["CT", "MR"]')
    return code


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    if "\b" in pattern:
        raise ValueError(f"{pattern!r} contains a backspace; for a word boundary, write the pattern in single quotes")
    return pattern


_AeTitle = Annotated[str, AfterValidator(validate_ae_title)]
_CodeStrings = tuple[Annotated[str, AfterValidator(_normalize_code_string)], ...]
_Pattern = Annotated[str, Field(min_length=1), AfterValidator(_validate_pattern)]


class ReleasePolicy(StrictSchema):
    """The `[policy]` table: the conditions under which a model may leave the site."""

    min_patient_count: Annotated[int, Field(alias="min_patients", ge=1, strict=True)] = DEFAULT_MIN_PATIENT_COUNT
    allow_per_crop_bank: bool = Field(default=False, strict=True)
    max_audit_auc: float = Field(default=0.7, ge=0.5, le=1, strict=True)
    release_days: int = Field(default=90, ge=1, le=3650, strict=True)


class TlsFiles(StrictSchema):
    """The `[tls]` table: paths of a hospital-issued certificate and its private key."""

    certificate: str
    key: str


class DicomCaller(StrictSchema):
    """A `[[dicom.callers]]` table: an application entity that may open associations."""

    ae_title: _AeTitle
    host: Annotated[str, AfterValidator(_validate_caller_host)]
    """A host name, an IP address, or a network such as 10.1.0.0/16."""


class DicomTls(StrictSchema):
    """The `[dicom.tls]` table: PEM files for mutually authenticated DICOM associations."""

    certificate: str
    key: str
    authority: str
    """The certificates that a peer's certificate must chain to."""
    listen: bool = Field(default=True, strict=True)
    send: bool = Field(default=True, strict=True)


class DicomSettings(StrictSchema):
    """The `[dicom]` table: the service's application entity."""

    ae_title: _AeTitle = "SEGBRIDGE"
    callers: tuple[DicomCaller, ...] = ()
    max_associations: int = Field(default=10, ge=1, strict=True)
    max_instance_megabytes: int = Field(default=1024, ge=1, strict=True)
    timeout_seconds: float = Field(default=60, gt=0, strict=True)
    tls: DicomTls | None = None

    @property
    def max_instance_bytes(self) -> int:
        """The size limit of one received instance, by any route."""
        return self.max_instance_megabytes * 1_000_000


class DicomwebSettings(StrictSchema):
    """The `[dicomweb]` table: how the archive at `--dicomweb` is used."""

    retrieve: bool = Field(default=True, strict=True)
    deliver: bool | None = Field(default=None, strict=True)
    """By default, results are delivered by STOW-RS unless `--dicom-send` is given."""
    poll_seconds: float | None = Field(default=None, gt=0, strict=True)
    """By default, `--settle`, and at least 1."""
    lookback_days: int | None = Field(default=None, ge=0, le=36500, strict=True)
    credentials_file: str | None = None
    credentials_variable: str | None = None
    authority: str | None = None
    proxy: str | None = Field(default=None, pattern=r"^http://\S+$")

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if self.credentials_file and self.credentials_variable:
            raise ValueError("expected credentials_file or credentials_variable, got both")
        return self


class SeriesRules(StrictSchema):
    """The `[series]` table: the conditions that a DICOM series must all meet to be segmented."""

    modalities: _CodeStrings = ()
    body_parts: _CodeStrings = ()
    description: _Pattern | None = None
    exclude_description: _Pattern | None = None
    image_types: _CodeStrings = ()
    exclude_image_types: _CodeStrings = ()
    min_slices: int | None = Field(default=None, ge=1, strict=True)
    max_slices: int | None = Field(default=None, ge=1, strict=True)

    @model_validator(mode="after")
    def _validate_slice_range(self) -> Self:
        if self.min_slices and self.max_slices and self.min_slices > self.max_slices:
            raise ValueError(f"min_slices must be at most max_slices, {self.max_slices}, got {self.min_slices}")
        return self

    @property
    def is_empty(self) -> bool:
        """Whether no rule is set."""
        return not any(self.model_dump().values())


class RetentionSettings(StrictSchema):
    """The `[retention]` table: how long the site keeps its copies of scans."""

    days: float = Field(default=30, ge=0, strict=True)


class MonitoringSettings(StrictSchema):
    """The `[monitoring]` table: the Prometheus endpoint's HOST:PORT, and the response to drift."""

    listen: str | None = None
    adapt_on_drift: bool = Field(default=False, strict=True)


class SiteSettings(StrictSchema):
    """The schema of site.toml."""

    format: Literal[1] = 1
    hosts: tuple[Annotated[str, AfterValidator(_validate_host)], ...] = ()
    proxy: str | None = Field(default=None, pattern=r"^http://\S+$")
    policy: ReleasePolicy = ReleasePolicy()
    tls: TlsFiles | None = None
    dicom: DicomSettings = DicomSettings()
    dicomweb: DicomwebSettings = DicomwebSettings()
    series: SeriesRules = SeriesRules()
    retention: RetentionSettings = RetentionSettings()
    monitoring: MonitoringSettings = MonitoringSettings()


def format_settings_toml(settings: SiteSettings, role: Role) -> str:
    """Return the initial site.toml, with a comment on each setting that applies to `role`."""
    policy = settings.policy
    source_section = f"""\
# The names and addresses by which targets reach this site. Loopback is always included.
hosts = {json.dumps(settings.hosts)}

[policy]
# Every statistic in a release pools at least this many patients.
min_patients = {policy.min_patient_count}
# Whether a bank with a mixture for each crop of each patient may leave. It identifies them.
allow_per_crop_bank = {json.dumps(policy.allow_per_crop_bank)}
# A release is refused when a membership attack's AUC is above this, and its 95% interval excludes chance.
max_audit_auc = {policy.max_audit_auc}
# How long a release can be fetched.
release_days = {policy.release_days}
"""
    target_section = """\
# An HTTP proxy for reaching the source. The https_proxy variable is ignored.
# proxy = "http://proxy.example.org:3128"

# The conditions for `segbridge export`. See docs/export.md.
# [policy]
# min_patients = 10
# max_audit_auc = 0.7

# Who may send scans to --dicom-listen, one table each. With none, only this computer may. See docs/pacs.md.
# [[dicom.callers]]
# ae_title = "PACS"
# host = "pacs.example.org"

# Which DICOM series are segmented.
# [series]
# modalities = ["MR"]
# exclude_description = 'dwi|adc'
# min_slices = 20

# How long the site keeps its copies of scans.
# [retention]
# days = 30
"""
    sections = [f"format = {settings.format}\n", source_section if role == "source" else target_section]
    if settings.tls:
        paths = settings.tls.model_dump()
        lines = (f"{key} = {json.dumps(path, ensure_ascii=False)}\n" for key, path in paths.items())
        sections.append("[tls]\n# Read at each new connection, so replacing the files renews them.\n" + "".join(lines))
    return "\n".join(sections)
