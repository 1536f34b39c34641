"""Encoding and decoding of federation messages."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from source_site.federation.messages import DatasetSummary
from source_site.federation.serialization import (
    build_record_dict,
    decode_message,
    encode_message,
    extract_arrays,
    parse_config_record,
)
from tests.source_site.federation.test_aggregation import create_summary

WEIGHTS = np.arange(6, dtype=np.float32).reshape(2, 3)


def create_message():
    return encode_message("train", build_record_dict(create_summary(), {"w": WEIGHTS}, loss=1.0))


def test_message_round_trip_preserves_content():
    kind, content = decode_message(create_message())
    assert kind == "train"
    assert parse_config_record(content, DatasetSummary) == create_summary()
    assert dict(content["metrics"]) == {"loss": 1.0}
    np.testing.assert_array_equal(extract_arrays(content)["w"], WEIGHTS)


def test_truncated_message_is_rejected():
    message = create_message()
    for length in range(len(message)):
        with pytest.raises(ValueError):
            decode_message(message[:length])


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=9))
def test_corrupted_message_raises_value_error_or_decodes_consistently(offset, noise):
    message = bytearray(create_message())
    offset %= len(message)
    message[offset : offset + len(noise)] = noise
    try:
        kind, content = decode_message(bytes(message))
    except ValueError:
        return
    (weights,) = extract_arrays(content).values()
    assert kind.encode() in message
    assert weights.nbytes == WEIGHTS.nbytes
    assert weights.tobytes() in message
