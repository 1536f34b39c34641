"""Serialization of Flower messages. Only scalars and safetensors are parsed, so a message cannot run code."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from google.protobuf.message import DecodeError
from pydantic import FiniteFloat, TypeAdapter

from protocol.wire.federation_pb2 import FederationMessage
from shared.models.format import read_tensors
from shared.storage.schemas import StrictSchema

SchemaT = TypeVar("SchemaT", bound=StrictSchema)
Arrays = Mapping[str, np.ndarray]

EXAMPLE_COUNT_KEY = "num-examples"
"""The metric by which Flower's strategies weight a member's update."""

_CONFIG_ADAPTER: TypeAdapter[Any] = TypeAdapter(dict[str, int | FiniteFloat | str])
_METRICS_ADAPTER: TypeAdapter[Any] = TypeAdapter(dict[str, int | FiniteFloat])

# Flower's runtime normally sets these, and constructing a Message requires them.
TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1


def to_array_record(arrays: Arrays) -> ArrayRecord:
    """Convert named NumPy arrays to Flower's record type."""
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def to_numpy_arrays(record: ArrayRecord) -> dict[str, np.ndarray]:
    """Return writable, C-contiguous copies of a record's arrays."""
    return {name: np.array(array.numpy(), order="C") for name, array in record.items()}


def to_config_record(document: StrictSchema | None, **values: int | float) -> ConfigRecord:
    """Return a record of `values`, with `document` as JSON under the key "document"."""
    return ConfigRecord({**values, "document": document.model_dump_json() if document else ""})


def build_record_dict(
    document: StrictSchema | None = None, arrays: Arrays | None = None, **metrics: float
) -> RecordDict:
    """Return message content with the record names that Flower's strategies expect."""
    return RecordDict(
        {
            "arrays": to_array_record(arrays or {}),
            "config": to_config_record(document),
            "metrics": MetricRecord({**metrics}),
        }
    )


def parse_config_record(content: RecordDict, schema: type[SchemaT]) -> SchemaT:
    """Parse the document in a message's config record. Raises ValueError unless it matches `schema`."""
    return schema.from_json(str(content.config_records["config"].get("document")))


def extract_arrays(content: RecordDict) -> dict[str, np.ndarray]:
    """Return copies of a message's arrays by name."""
    return to_numpy_arrays(content.array_records["arrays"])


def encode_message(kind: str, content: RecordDict) -> bytes:
    """Return a serialized `FederationMessage`."""
    return FederationMessage(
        kind=kind,
        config=_CONFIG_ADAPTER.dump_json(dict(content.config_records["config"])).decode(),
        metrics=_METRICS_ADAPTER.dump_json(dict(content.metric_records.get("metrics", {}))).decode(),
        arrays=safetensors.numpy.save(extract_arrays(content)),
    ).SerializeToString()


def decode_message(data: bytes) -> tuple[str, RecordDict]:
    """Return the kind and content of a serialized `FederationMessage`. Raises ValueError if it is malformed."""
    try:
        message = FederationMessage.FromString(data)
    except DecodeError as error:
        raise ValueError(f"the {len(data):,} bytes received are not a FederationMessage") from error
    return message.kind, RecordDict(
        {
            "arrays": to_array_record(dict(sorted(read_tensors(message.arrays).items()))),
            "config": ConfigRecord(_CONFIG_ADAPTER.validate_json(message.config)),
            "metrics": MetricRecord(_METRICS_ADAPTER.validate_json(message.metrics)),
        }
    )
