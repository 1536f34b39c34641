"""The generated code matches the .proto files, and their wire format matches released versions."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor import FieldDescriptor

from protocol.wire import federation_pb2, releases_pb2
from tests.helpers import hash_directory

UINT64 = FieldDescriptor.TYPE_UINT64
BYTES = FieldDescriptor.TYPE_BYTES
STRING = FieldDescriptor.TYPE_STRING


def test_generated_code_matches_proto_files(tmp_path):
    root = Path(__file__).parents[3]
    proto_paths = [path.relative_to(root) for path in root.glob("protocol/wire/*.proto")]
    output_options = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-I.", *output_options, *proto_paths], cwd=root, check=True
    )
    generated_hashes = hash_directory(tmp_path / "protocol/wire")
    assert len(generated_hashes) == 3 * len(proto_paths) >= 6
    assert generated_hashes.items() <= hash_directory(root / "protocol/wire").items()


def test_rpc_names_are_unchanged():
    services = [
        service for module in (federation_pb2, releases_pb2) for service in module.DESCRIPTOR.services_by_name.values()
    ]
    assert {method.full_name for service in services for method in service.methods} == {
        "segbridge.v1.Federation.Next",
        "segbridge.v1.Federation.Answer",
        "segbridge.v1.Releases.Newest",
        "segbridge.v1.Releases.Download",
    }


@pytest.mark.parametrize(
    ("message_type", "expected_fields"),
    [
        (releases_pb2.ReleaseDescriptor, {"sequence_number": (1, UINT64), "size": (2, UINT64), "sha256": (3, BYTES)}),
        (releases_pb2.DownloadRequest, {"sequence_number": (1, UINT64), "offset": (2, UINT64)}),
        (releases_pb2.BundleChunk, {"data": (1, BYTES)}),
        (federation_pb2.MessageChunk, {"request_id": (1, BYTES), "data": (2, BYTES)}),
        (
            federation_pb2.FederationMessage,
            {"kind": (1, STRING), "config": (2, STRING), "metrics": (3, STRING), "arrays": (4, BYTES)},
        ),
    ],
)
def test_field_numbers_and_types_are_unchanged(message_type, expected_fields):
    assert {field.name: (field.number, field.type) for field in message_type.DESCRIPTOR.fields} == expected_fields
