"""The bundle manifest: issuer, recipient, approvals and expiry of a release."""

from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field

from protocol.site.identity import Name, SiteIdentity
from shared.config.validation import check_condition
from shared.models.format import ValidatedModel
from shared.storage.schemas import StrictSchema

BUNDLE_FORMAT_VERSION = 3
SIGNATURE_FILENAME = "model.sig"
CARD_FILENAME = "card.json"
MANIFEST_FILENAME = "manifest.json"

DEFAULT_INTENDED_USE = "Research. A qualified person reviews every segmentation before it is used."
DEFAULT_LIMITS = "Not a medical device. It may fail on patients, diseases and body parts unlike its training data."
_MAX_STATEMENT_LENGTH = 1000


def _validate_statement(text: str) -> str:
    check_condition(
        0 < len(text) <= _MAX_STATEMENT_LENGTH, f"got {len(text)} characters, expected 1 to {_MAX_STATEMENT_LENGTH}"
    )
    check_condition(text.isprintable(), f"got {text!r}, expected one line of printable characters")
    return text


Statement = Annotated[str, AfterValidator(_validate_statement)]
AucLimit = Annotated[float, Field(ge=0.5, le=1)]


class SiteReference(StrictSchema):
    """A site's name and the fingerprint of its card."""

    name: Name
    fingerprint: str = Field(pattern=r"^[0-9a-f]{64}$")

    @classmethod
    def from_card(cls, card: SiteIdentity) -> "SiteReference":
        """Return the reference that identifies the owner of `card`."""
        return cls(name=card.name, fingerprint=card.fingerprint)


class Approval(StrictSchema):
    """The person who approved a release on behalf of a site, and the time of approval."""

    site: SiteReference
    approver_name: Annotated[Name, Field(alias="person")]
    approved_at: Annotated[AwareDatetime, Field(alias="time")]


class AuditResult(StrictSchema):
    """The AUC of one membership inference attack, with its 95% confidence interval."""

    attack: str = Field(pattern=r"^[a-z-]{1,40}$")
    auc: float = Field(ge=0, le=1)
    auc_lower_bound: Annotated[float, Field(alias="low", ge=0, le=1)]
    auc_upper_bound: Annotated[float, Field(alias="high", ge=0, le=1)]
    member_count: Annotated[int, Field(alias="members", ge=1)]
    held_out_count: Annotated[int, Field(alias="held_out", ge=1)]
    fold_count: Annotated[int | None, Field(alias="folds", ge=2)] = None
    """Set if a cross-validation's models were attacked. Each patient was then both a member and held out."""


class CrossValidatedDice(StrictSchema):
    """The mean Dice over the source's patients, each segmented by a model that was trained without them."""

    fold_count: Annotated[int, Field(alias="folds", ge=2)]
    patient_count: Annotated[int, Field(alias="patients", ge=2)]
    structure_dice: Annotated[dict[str, Annotated[int, Field(ge=0, le=100)]], Field(alias="structures")]
    """By structure name. A structure that too few patients have is omitted."""


class Encryption(StrictSchema):
    """The scheme and the recipient's key with which the weights and the bank are encrypted."""

    scheme: Literal["HPKE P-256 HKDF-SHA256 AES-256-GCM"] = "HPKE P-256 HKDF-SHA256 AES-256-GCM"
    key_number: Annotated[int, Field(alias="key", ge=0, lt=1 << 31)]
    """The `encryption_key_number` of the recipient's card."""


class ModelSummary(StrictSchema):
    """The properties of the weights and the bank that `inspect` shows. The recipient checks them after decryption."""

    parameter_count: Annotated[int, Field(alias="parameters", ge=0)]
    gaussian_count: Annotated[int, Field(alias="gaussians", ge=0)]
    min_pool_size: Annotated[int, Field(alias="smallest_pool", ge=0)]

    @classmethod
    def from_model(cls, model: ValidatedModel) -> "ModelSummary":
        """Count the parameters and the Gaussians of `model`, and the patients in its smallest pool."""
        return cls(
            parameter_count=model.parameter_count,
            gaussian_count=int((model.bank.weights > 0).sum()),
            min_pool_size=model.min_pool_size,
        )


class ReleaseMetadata(StrictSchema):
    """The signed terms of a release."""

    issuer: SiteReference
    recipient: SiteReference
    sequence_number: Annotated[int, Field(alias="sequence", ge=1, lt=1 << 63)]
    expires_at: Annotated[AwareDatetime, Field(alias="expires")]
    approvals: tuple[Approval, ...] = Field(min_length=1)
    """One for each site whose patients contributed."""
    audit: tuple[AuditResult, ...] = ()
    """Empty when no audit was possible."""
    max_audit_auc: AucLimit | None = None
    """The limit in the policy of the site whose `audit` this is. None in formats 1 and 2."""
    cross_validated_dice: CrossValidatedDice | None = None
    """From `source validate` on the model's data and recipe."""
    intended_use: Statement = DEFAULT_INTENDED_USE
    limits: Statement = DEFAULT_LIMITS
    encryption: Encryption | None = None
    """None if the weights and the bank are not encrypted, as in formats 1 and 2."""


class Manifest(StrictSchema):
    """The schema of manifest.json."""

    format: int = Field(default=BUNDLE_FORMAT_VERSION, ge=1)
    release_metadata: Annotated[ReleaseMetadata, Field(alias="terms")]
    file_sizes: Annotated[dict[str, Annotated[int, Field(ge=0)]], Field(alias="sizes")]
    """The size in bytes of each member that holds a model file."""
    model_summary: Annotated[ModelSummary | None, Field(alias="summary")] = None
    """None in formats 1 and 2."""
