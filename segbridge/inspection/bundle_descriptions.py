"""The text that describes a bundle both in the terminal and in the printable summary."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from protocol.site.settings import DEFAULT_MIN_PATIENT_COUNT

if TYPE_CHECKING:
    from protocol.bundle.inspection import BundleInspection
    from protocol.bundle.manifest import AuditResult, ReleaseMetadata

MEMBER_DESCRIPTIONS = {
    "model.sig": "the signature over every other file",
    "card.json": "the issuer's name and public keys",
    "manifest.json": "issuer, recipient, approval, expiry and audit",
    "model.json": "the preprocessing plan and cohort statistics",
    "weights.safetensors": "the network's trained weights",
    "weights.safetensors.hpke": "the network's trained weights, encrypted",
    "bank.safetensors": "Gaussian mixtures of each structure's features",
    "bank.safetensors.hpke": "Gaussian mixtures of features, encrypted",
}
ATTACK_DESCRIPTIONS = {
    "weights": "the network's weights",
    **{f"auxiliary-{letter}": f"auxiliary network {letter.upper()}" for letter in "abc"},
    "all-networks": "the mean of all networks",
    "network-contrast": "the difference between the networks",
    "bank-means": "the mixture bank's pooled means",
    "bank-nearest": "the mixture bank's nearest component",
    "statistics": "the cohort's volume statistics",
}


@dataclass(frozen=True)
class Finding:
    """A statement about a bundle's privacy, and whether it is displayed as a warning."""

    text: str
    is_warning: bool = False


def format_fingerprint(fingerprint: str) -> str:
    """Return `fingerprint` in groups of four characters, for comparison by phone."""
    return " ".join(fingerprint[offset : offset + 4] for offset in range(0, len(fingerprint), 4))


def describe_audit(result: AuditResult) -> str:
    """State which patients an audit's attacks compared."""
    if result.fold_count:
        return (
            f"Membership inference attacks tried to distinguish training from held-out patients in a "
            f"{result.fold_count}-fold cross-validation of this recipe on {result.member_count} patients."
        )
    return (
        f"Membership inference attacks tried to distinguish {result.member_count} training patients "
        f"from {result.held_out_count} held-out patients."
    )


def describe_pooling(inspection: BundleInspection) -> Finding:
    """State how many patients each released statistic pools."""
    if inspection.model.bank_kind == "per-crop":
        text = (
            f"PER-CROP BANK: each of its {inspection.gaussians:,} Gaussians is of one patient, and can identify them."
        )
        return Finding(text, is_warning=True)
    return Finding(
        f"Its {inspection.gaussians} Gaussians and its cohort statistics each pool "
        f"{inspection.smallest_pool} patients or more.",
        is_warning=inspection.smallest_pool < DEFAULT_MIN_PATIENT_COUNT,
    )


def describe_encryption(release_metadata: ReleaseMetadata) -> Finding:
    """State who can read the weights and the bank."""
    if release_metadata.encryption is None:
        return Finding("NOT ENCRYPTED: whoever has the file can read the weights and the bank.", is_warning=True)
    text = "The weights and the bank are encrypted: only the recipient can read them."
    if release_metadata.encryption.key_number == 0:
        text += (
            " Its card has no separate encryption key, so its signing key was used. To add one, it runs "
            "`segbridge renew SITE --encryption-key`, and the source pins its card again."
        )
    return Finding(text)
