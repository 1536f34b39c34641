"""`export`: approval, release policy, audit log and output files. torch is imported only after the policy passes."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files as package_files
from pathlib import Path

from pydantic import ValidationError

from protocol.bundle.manifest import DEFAULT_INTENDED_USE, DEFAULT_LIMITS, Approval, SiteReference
from protocol.bundle.signature import compute_sha256
from protocol.bundle.verdict import PrivacyVerdict
from protocol.site.audit_log import append_audit_event
from protocol.site.directory import Site
from segbridge.onnx_export.policy import enforce_source_policy, enforce_target_policy, list_lineage
from shared.config.plan import Plan
from shared.errors import InputError
from shared.models.store import StoredModel
from shared.storage.atomic import write_atomically
from shared.storage.schemas import format_validation_error
from target_site.fetching import read_release_metadata

MODEL_FILENAME = "model.onnx"
LABELS_FILENAME = "labels.json"
EXAMPLE_FILENAME = "segment.py"


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`. The attribute names are the `--json` keys.

    Attributes:
        model: The number of the exported model.
        path: The ONNX file.
        sha256: Its digest, which the audit log records.
        labels: The label table.
        example: A script that runs the ONNX file without torch or segbridge.
        approval: The approver, the site and the time.
        verdict: The membership inference audit, compared with this site's limit.
    """

    model: int
    path: Path
    sha256: str
    labels: Path
    example: Path
    approval: Approval
    verdict: PrivacyVerdict


def export_model(site: Site, output_directory: Path, *, approved_by: str, model_number: int | None) -> ExportResult:
    """Write model `model_number`, or the active model, to `output_directory` as ONNX.

    Raises:
        InputError: `approved_by` is not a name, or a file would be overwritten.
        PolicyError: The site's release policy forbids the export.
        SiteError: The model does not exist, or its network cannot be converted.
    """
    approval = _create_approval(site, approved_by)
    model = site.models.get_model(model_number)
    plan = model.read_metadata().plan
    metadata = {"labels": _encode_label_table(plan), "channels": json.dumps(plan.channels)}
    if site.card.role == "source":
        verdict = enforce_source_policy(site, model)
        metadata |= {"intended_use": DEFAULT_INTENDED_USE, "limits": DEFAULT_LIMITS}
    else:
        lineage = list_lineage(site, model)
        verdict = enforce_target_policy(site, lineage)
        release_metadata = read_release_metadata(lineage[-1])
        metadata |= {"intended_use": release_metadata.intended_use, "limits": release_metadata.limits}
    files = {
        LABELS_FILENAME: metadata["labels"].encode(),
        EXAMPLE_FILENAME: package_files("segbridge.onnx_export").joinpath(EXAMPLE_FILENAME).read_bytes(),
    }
    with site.acquire_lock("exporting"):
        for name in (MODEL_FILENAME, *files):
            path = output_directory / name
            if path.exists() and (name not in files or path.read_bytes() != files[name]):
                raise InputError(f"{path} already exists. Choose another directory, or remove it.")
        output_directory.mkdir(parents=True, exist_ok=True)
        files[MODEL_FILENAME] = _encode_model(
            model, metadata
        )  # Written last, so an interrupted export can be repeated.
        sha256 = compute_sha256(files[MODEL_FILENAME])
        append_audit_event(
            site,
            "exported",
            model=model.number,
            approved_by=approval.approver_name,
            verdict=verdict.outcome,
            sha256=sha256,
        )
        for name, data in files.items():
            write_atomically(output_directory / name, data, confidential=True)
    return ExportResult(
        model=model.number,
        path=output_directory / MODEL_FILENAME,
        sha256=sha256,
        labels=output_directory / LABELS_FILENAME,
        example=output_directory / EXAMPLE_FILENAME,
        approval=approval,
        verdict=verdict,
    )


def _create_approval(site: Site, approver_name: str) -> Approval:
    try:
        return Approval(
            site=SiteReference.from_card(site.card),
            approver_name=approver_name.strip(),
            approved_at=datetime.now(UTC).replace(microsecond=0),
        )
    except ValidationError as error:
        raise InputError(
            f"An export needs the name of the person who approved it: {format_validation_error(error)}."
        ) from error


def _encode_label_table(plan: Plan) -> str:
    """Return a JSON list with the index in `probabilities`, the value in `labels` and the name of each class."""
    names = ("background", *(structure.name for structure in plan.structures))
    rows = [{"class": index, "value": plan.label_values[index], "name": name} for index, name in enumerate(names)]
    return json.dumps(rows, indent=2) + "\n"


def _encode_model(model: StoredModel, metadata: dict[str, str]) -> bytes:
    from segbridge.onnx_export.model import build_onnx_model
    from segbridge.onnx_export.network import convert_network, create_session
    from shared.models.loading import load_model

    network = load_model(model).network
    onnx_model = build_onnx_model(network, convert_network(network), metadata)
    create_session(onnx_model)  # Write no file that ONNX Runtime cannot load.
    return onnx_model.SerializeToString()
