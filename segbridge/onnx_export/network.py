"""Conversion of any `Segmenter` to an ONNX graph that carries no text from this machine."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import Message

from shared.errors import SiteError
from shared.networks.segmenter import Segmenter

OPSET_VERSION = 18
_MAX_RELATIVE_LOGIT_ERROR = 0.01
# torch's exporter stores stack traces, with their file paths and source lines, in these fields.
_ANNOTATION_FIELDS = ("doc_string", "metadata_props", "value_info")


def convert_network(network: Segmenter) -> onnx.GraphProto:
    """Return the graph from one window (1, input channels, *spatial) to its logits.

    Raises:
        SiteError: The network cannot be converted, or ONNX Runtime does not reproduce its logits.
    """
    network = network.fuse_for_inference()
    plan = network.plan
    window_sizes = [plan.patch_size]
    dynamic_axes = {}
    if network.accepts_larger_windows:
        window_sizes.append(tuple(np.add(plan.patch_size, plan.network.total_stride).tolist()))
        dynamic_axes = dict.fromkeys(range(2, 2 + plan.dimension_count), torch.export.Dim.AUTO)
    generator = torch.Generator().manual_seed(0)
    windows = [torch.rand(1, plan.input_channel_count, *size, generator=generator) for size in window_sizes]
    try:
        with _suppress_exporter_messages():
            program = torch.onnx.export(
                network, (windows[-1],), dynamic_shapes=(dynamic_axes,), opset_version=OPSET_VERSION, verbose=False
            )
        assert program is not None
        model = program.model_proto
        _clear_annotations(model)
        session = create_session(model)
        outputs = [session.run(None, {model.graph.input[0].name: window.numpy()})[0] for window in windows]
    except Exception as error:  # Neither torch's nor ONNX Runtime's errors have a common base class.
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise SiteError(f"Network {plan.network.kind!r} cannot be converted to ONNX: {cause}") from error
    for window, logits in zip(windows, outputs, strict=True):
        expected_logits = network(window).numpy()
        relative_error = np.abs(logits - expected_logits).max() / max(1, np.abs(expected_logits).max())
        if not relative_error <= _MAX_RELATIVE_LOGIT_ERROR:
            raise SiteError(
                f"Network {plan.network.kind!r} cannot be converted to ONNX: for an input of {tuple(window.shape)}, "
                f"its logits differ by {relative_error:.2g} (relative), expected at most {_MAX_RELATIVE_LOGIT_ERROR}."
            )
    return onnx.compose.add_prefix_graph(model.graph, "network/")


def create_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Load `model` in ONNX Runtime on the CPU, with torch's thread count and without log output."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _clear_annotations(message: Message) -> None:
    """Clear `_ANNOTATION_FIELDS` in `message` and in every message that it contains."""
    for descriptor, value in message.ListFields():
        if descriptor.name in _ANNOTATION_FIELDS:
            message.ClearField(descriptor.name)
        elif descriptor.message_type:
            for child in [value] if isinstance(value, Message) else value:
                _clear_annotations(child)


@contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
