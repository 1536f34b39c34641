"""List the keys of every document, `--json` result, settings class and tensor file.

To pin new keys: python -m tests.compatibility.keys. It adds lines to tests/stored/keys.txt, and removes none.
"""

import re
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from protocol.bundle.inspection import BundleInspection
from protocol.bundle.manifest import Manifest, SiteReference
from protocol.site.audit_log import AuditLogEntry, VerifiedAuditLog
from protocol.site.identity import SiteIdentity
from protocol.site.settings import SiteSettings
from segbridge.demo.run import DemoResult
from segbridge.inspection.check import DataSummary
from segbridge.inspection.comparison import Comparison
from segbridge.inspection.diagnostics import DoctorReport
from segbridge.onnx_export.command import ExportResult
from shared.config.network import PAPER_NETWORK_CONFIGS
from shared.metrics.evaluation import Evaluation
from shared.mixtures.bank import MixtureBank
from shared.models import store
from shared.models.format import ModelMetadata
from shared.models.patient_count import PatientCountRecord
from shared.models.store import StoredModel
from shared.networks.prompts import FrequencyPrompt, SpatialPrompt
from shared.networks.registry import NETWORKS
from shared.networks.segmenter import Segmenter
from source_site.federation import coordinator
from source_site.federation.messages import DatasetSummary, FederatedRunConfig, PreparationReply
from source_site.mixtures.fitting import BankSettings
from source_site.privacy.audit import PatientRecord
from source_site.release import approvals, releases
from source_site.training.cross_validation import FoldResult, ValidationResult
from source_site.validation.record import ValidationRecord
from target_site.adaptation.methods import ddfp, gmm_swd
from target_site.corrections.scan_copies import ScanRecord
from target_site.corrections.schema import Revision
from target_site.fetching import FetchResult
from target_site.finetuning.label_import import LabelImportResult
from target_site.finetuning.pipeline import FinetuningResult
from target_site.finetuning.suggestion import SuggestionResult
from target_site.prediction.output_registry import OutputRecord
from target_site.prediction.purge import PurgeResult
from target_site.prediction.result import PredictionResult
from target_site.report.schema import Report
from target_site.report.views import CaseViews
from target_site.service.monitoring.drift import DriftState
from target_site.service.monitoring.status import ServiceStatus
from tests.helpers import create_tiny_plan

KEYS_PATH = Path(__file__).parents[1] / "stored/keys.txt"

DOCUMENT_TYPES = {
    "card.json": SiteIdentity,
    "site.toml": SiteSettings,
    "log.jsonl": AuditLogEntry,
    "manifest.json": Manifest,
    "model.json": ModelMetadata,
    "record.json": store._ModelRecord,
    "in-use.json": store._ActiveModelPointer,
    "patients.json": PatientRecord,
    "validation.json": ValidationRecord,
    "work/fold-N.json": FoldResult,
    "patient-count.json": PatientCountRecord,
    "contributors.json": approvals.Contributors,
    "release.json": releases._ReleaseRecord,
    "approval-file": approvals._ApprovalFile,
    "approval.json": approvals.ReleaseApproval,
    "outputs/DIGEST": OutputRecord,
    "outputs/DIGEST.views": CaseViews,
    "report.html": Report,
    "corrections/revision": Revision,
    "corrections/scan.json": ScanRecord,
    "drift.json": DriftState,
    "federation/survey": DatasetSummary,
    "federation/prepare": PreparationReply,
    "federation/instruction": FederatedRunConfig,
    "federation/checkpoint": coordinator._CoordinatorState,
}
RESULT_TYPES = {
    "--json/trust": SiteReference,
    "--json/train": StoredModel,
    "--json/validate": ValidationResult,
    "--json/release": releases.Release,
    "--json/fetch": FetchResult,
    "--json/predict": PredictionResult,
    "--json/suggest": SuggestionResult,
    "--json/corrections-import": LabelImportResult,
    "--json/finetune": FinetuningResult,
    "--json/purge": PurgeResult,
    "--json/evaluate": Evaluation,
    "--json/check": DataSummary,
    "--json/inspect": BundleInspection,
    "--json/log": VerifiedAuditLog,
    "--json/coordinate": coordinator.FederationResult,
    "--json/approve": approvals.ApprovalResult,
    "--json/compare": Comparison,
    "--json/export": ExportResult,
    "--json/demo": DemoResult,
    "--json/doctor": DoctorReport,
    "--json/status": ServiceStatus,
}
SETTINGS_TYPES = {"--set/ddfp": ddfp.DdfpSettings, "--set/gmm-swd": gmm_swd.GmmSwdSettings, "--set/bank": BankSettings}


def iterate_schemas(schema, definitions, path=""):
    """Yield (dotted key path, schema) for a JSON schema and for everything nested in it."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield path, schema
    for key, child in schema.get("properties", {}).items():
        yield from iterate_schemas(child, definitions, f"{path}.{key}")
    children = [*schema.get("anyOf", ()), *schema.get("prefixItems", ())]
    for child in (*children, schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from iterate_schemas(child, definitions, path)


def list_schema_keys(schema_type, mode):
    """Return each key's dotted path, and `path=value` for each value of an enumeration or a registry."""
    root = TypeAdapter(schema_type).json_schema(mode=mode)
    keys = set()
    for path, schema in iterate_schemas(root, root.get("$defs", {})):
        keys.add(path[1:])
        values = NETWORKS if path.endswith(".network.kind") else schema.get("enum", ())
        keys.update(f"{path[1:]}={value}" for value in values)
    return keys - {""}


def list_tensor_keys():
    """Return the keys of each kind of tensor file, with N for each number."""
    plans = {"unet": create_tiny_plan()}
    for kind, network_config in PAPER_NETWORK_CONFIGS.items():
        patch_size = (32,) * 3 if kind == "deeplab-vgg16" else (64,) * 2
        plans[kind] = replace(create_tiny_plan(), network=network_config, patch_size=patch_size, neighbor_slice_count=0)
    with torch.device("meta"):
        networks = {kind: Segmenter(plan) for kind, plan in plans.items()}
        networks |= {"frequency-prompt": FrequencyPrompt((8, 8)), "spatial-prompt": SpatialPrompt((8, 8))}
    keys = {
        f"weights/{kind}": {re.sub(r"\d+", "N", key) for key in network.state_dict()}
        for kind, network in networks.items()
    }
    bank = MixtureBank(*(np.zeros(1) for _ in fields(MixtureBank)))
    return keys | {"bank.safetensors": set(bank.to_arrays())}


def list_keys(mode="serialization"):
    """Return one "format key" line for each key. `mode` selects the keys that are written or those that are read."""
    schema_types = DOCUMENT_TYPES | RESULT_TYPES | SETTINGS_TYPES
    keys = {name: list_schema_keys(schema_type, mode) for name, schema_type in schema_types.items()}
    return {f"{name} {key}" for name, format_keys in (keys | list_tensor_keys()).items() for key in format_keys}


def read_pinned_keys():
    """Return the lines of tests/stored/keys.txt."""
    return set(KEYS_PATH.read_text().splitlines())


if __name__ == "__main__":
    KEYS_PATH.write_text("".join(f"{line}\n" for line in sorted(read_pinned_keys() | list_keys())))
