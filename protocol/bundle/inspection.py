"""`inspect`: a summary of a bundle's contents."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from protocol.bundle.file import memory_map_bundle
from protocol.bundle.manifest import ReleaseMetadata
from protocol.bundle.model_card import ModelCard
from protocol.bundle.signature import compute_sha256
from protocol.bundle.verdict import PrivacyVerdict
from protocol.bundle.verification import check_integrity
from shared.models.format import ModelMetadata


@dataclass(frozen=True)
class ArchiveMember:
    """The name, size in bytes and SHA-256 of one file in a bundle."""

    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class BundleInspection:
    """The contents of a bundle.

    The signature is verified against the card inside the bundle, so the user must compare the issuer's fingerprint.
    """

    sha256: str
    terms: ReleaseMetadata
    expired: bool
    members: tuple[ArchiveMember, ...]
    model: ModelMetadata
    model_card: ModelCard
    parameters: int
    gaussians: int
    smallest_pool: int
    """The minimum patient count of any Gaussian or cohort statistic."""
    verdict: PrivacyVerdict


def inspect_bundle(path: Path) -> BundleInspection:
    """Check the integrity of the bundle at `path` and summarize it. No site, key or trusted card is required."""
    with memory_map_bundle(path) as blob:
        bundle = check_integrity(blob, signers=None)
    return BundleInspection(
        sha256=bundle.sha256,
        terms=bundle.release_metadata,
        expired=bundle.release_metadata.expires_at <= datetime.now(UTC),
        members=tuple(ArchiveMember(name, len(data), compute_sha256(data)) for name, data in bundle.members.items()),
        model=bundle.model_metadata,
        model_card=ModelCard.from_metadata(bundle.model_metadata, bundle.release_metadata),
        parameters=bundle.model_summary.parameter_count,
        gaussians=bundle.model_summary.gaussian_count,
        smallest_pool=bundle.model_summary.min_pool_size,
        verdict=PrivacyVerdict.from_release(bundle.release_metadata),
    )
