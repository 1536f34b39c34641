"""The complete ONNX model: from a scan's voxels and affine to labels and probabilities on the scan's grid."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from segbridge.onnx_export.graph_builder import GraphBuilder, Value
from segbridge.onnx_export.grid import GraphGrid
from segbridge.onnx_export.inference import predict_on_scan_grid
from segbridge.onnx_export.network import OPSET_VERSION
from segbridge.onnx_export.preprocessing import preprocess_voxels
from shared.networks.segmenter import Segmenter

_IR_VERSION = 8
_SCAN_AXES = ("i", "j", "k")


def build_onnx_model(
    network: Segmenter, network_graph: onnx.GraphProto, metadata: Mapping[str, str]
) -> onnx.ModelProto:
    """Return the model that runs `network_graph`, the conversion of `network`, as `predict` does."""
    plan = network.plan
    graph = GraphBuilder()
    class_indices_type = helper.make_tensor_type_proto(TensorProto.INT64, ["requested_classes"])
    inputs = [
        helper.make_tensor_value_info("voxels", TensorProto.FLOAT, [len(plan.channels), *_SCAN_AXES]),
        helper.make_tensor_value_info("affine", TensorProto.DOUBLE, [4, 4]),
        helper.make_value_info("classes", helper.make_optional_type_proto(class_indices_type)),
    ]
    voxels, affine, classes = (Value(graph, declaration.name) for declaration in inputs)
    class_indices = graph.add_branch(
        classes.apply("OptionalHasElement"),
        lambda: classes.apply("OptionalGetElement"),
        lambda: graph.convert(np.arange(plan.class_count)),
    )
    grid = GraphGrid.from_affine(affine, voxels.shape[[1, 2, 3]], plan.preprocessing)
    image = preprocess_voxels(voxels, grid, plan)
    labels, probabilities = predict_on_scan_grid(image, grid, network, network_graph, class_indices)
    outputs = [
        (helper.make_tensor_value_info("labels", TensorProto.UINT16, _SCAN_AXES), labels),
        (helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["classes", *_SCAN_AXES]), probabilities),
    ]
    model = helper.make_model(
        graph.build_graph("segmentation", inputs, outputs),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        producer_name="segbridge",
    )
    helper.set_model_props(model, dict(metadata))
    return model
