"""Conversion of an ONNX graph to a differentiable float32 PyTorch module."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnx2pytorch import ConvertModel
from torch import nn

from physpatch.models.loaders.onnx.dequantization import Constants, dequantize_node
from physpatch.models.loaders.onnx.shapes import (
    evaluate_shape_node,
    infer_tensor_shapes,
    keep_shapes_on_host,
    list_inputs,
    make_reshape_batch_dynamic,
)

NON_FLOAT32_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def convert_graph(file: Path, output_name: str) -> nn.Module:
    """Convert the subgraph that computes `output_name`, which may be an intermediate tensor.

    Every floating-point type becomes float32, and quantised operators become float ones.
    """
    model = onnx.load(file)
    graph = model.graph
    constants = {tensor.name: _read_constant(tensor) for tensor in graph.initializer}
    nodes = []
    for node in _select_ancestors(graph, output_name):
        _normalize_attributes(node)
        constant = _evaluate_constant_node(node, constants)
        if constant is None:
            nodes.extend(dequantize_node(node, constants))
        else:
            constants[node.output[0]] = constant
    shapes = infer_tensor_shapes(model)
    for node in nodes:
        if node.op_type == "Reshape":
            make_reshape_batch_dynamic(node, constants, shapes)

    used_names = {name for node in nodes for name in node.input} & constants.keys()
    float_graph = helper.make_graph(
        nodes,
        graph.name,
        inputs=[value for value in graph.input if value.name not in constants],
        outputs=[onnx.ValueInfoProto(name=output_name)],
        initializer=[numpy_helper.from_array(constants[name], name) for name in sorted(used_names)],
    )
    standard_opsets = [opset for opset in model.opset_import if not opset.domain]
    network: nn.Module = ConvertModel(helper.make_model(float_graph, opset_imports=standard_opsets))
    keep_shapes_on_host(network, nodes, constants)
    return network


def _select_ancestors(graph: GraphProto, output_name: str) -> list[NodeProto]:
    """Return the nodes on which `output_name` depends, in topological order."""
    required_names = {output_name}
    ancestors = []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            ancestors.append(node)
            required_names.update(list_inputs(node))
    return ancestors[::-1]


def _read_constant(tensor: TensorProto) -> Any:
    array = numpy_helper.to_array(tensor)
    return array.astype(np.float32) if tensor.data_type in NON_FLOAT32_TYPES else array


def _normalize_attributes(node: NodeProto) -> None:
    """Make every float type float32, and remove `training_mode`, which `ConvertModel` rejects."""
    for attribute in list(node.attribute):
        if node.op_type == "Cast" and attribute.name == "to" and attribute.i in NON_FLOAT32_TYPES:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type in NON_FLOAT32_TYPES:
            attribute.t.CopyFrom(numpy_helper.from_array(_read_constant(attribute.t)))
        elif attribute.name == "training_mode" and not attribute.i:
            node.attribute.remove(attribute)


def _evaluate_constant_node(node: NodeProto, constants: Constants) -> Any:
    """Return the value of a `Constant`, its `Identity` or `Cast`, or a shape, and else None."""
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        return _read_constant(node.attribute[0].t)
    if node.op_type == "Identity" and node.input[0] in constants:
        return constants[node.input[0]]
    if node.op_type == "Cast" and node.input[0] in constants:
        dtype = helper.tensor_dtype_to_np_dtype(helper.get_node_attr_value(node, "to"))
        return constants[node.input[0]].astype(dtype)
    return evaluate_shape_node(node, constants)
