"""Rewrites of an ONNX graph's shape arithmetic, so that it takes batches and reads no device."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto
from onnx.reference import ReferenceEvaluator
from onnx2pytorch.convert.model import get_buffer_name
from torch import Tensor, nn

from physpatch.models.loaders.onnx.dequantization import Constants

# Maps a tensor's name to its dimensions, of which an unknown one is 0.
TensorShapes = dict[str, list[int]]

# The conversion reads all but the first input of these operators as Python numbers.
SHAPE_OPERATORS = {
    *("Reshape", "Resize", "Upsample", "Slice", "Split", "Squeeze", "Unsqueeze", "Expand"),
    *("ReduceMax", "ReduceMean", "ReduceSum"),
}
# Exporters compute shapes with these operators, whose converted modules have no buffers.
ARITHMETIC_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Equal", "Where", "Cast"),
    *("Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze", "Shape"),
}
SHAPE_DTYPES = np.int64, np.bool_


def list_inputs(node: NodeProto) -> list[str]:
    """Return the node's input names, and those of its subgraphs such as the branches of `If`."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        for subgraph_node in attribute.g.node:
            names.extend(list_inputs(subgraph_node))
    return names


def infer_tensor_shapes(model: onnx.ModelProto) -> TensorShapes:
    """Return the shapes that follow from the input's. This clears the weights of `model`."""
    graph = model.graph
    graph.ClearField("value_info")  # It is stale if the input's shape was edited after the export.
    for tensor in graph.initializer:
        if len(tensor.dims) > 1:  # Shape inference copies the model, and reads only their shapes.
            tensor.ClearField("raw_data")
    with suppress(onnx.shape_inference.InferenceError):
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {
        value.name: [max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }


def evaluate_shape_node(node: NodeProto, constants: Constants) -> Any:
    """Return the output of an integer operation on constants, or None for any other node."""
    if node.op_type not in {*ARITHMETIC_OPERATORS, "ConstantOfShape"}:
        return None
    if not all(name in constants and constants[name].dtype in SHAPE_DTYPES for name in node.input):
        return None
    with suppress(Exception):  # The evaluator implements only the latest version of an operator.
        inputs = {name: constants[name] for name in node.input}
        (output,) = ReferenceEvaluator(node).run(None, inputs)
        value = np.asarray(output)
        return value if value.dtype in SHAPE_DTYPES else None
    return None


def make_reshape_batch_dynamic(node: NodeProto, constants: Constants, shapes: TensorShapes) -> None:
    """Replace the 1 of a constant target shape `(1, ...)` by the batch size.

    The result is the same for one image, and the graph can then often process a batch.
    """
    shape = constants.get(node.input[1])
    if shape is None or shape[:1].tolist() != [1]:
        return
    if (shape > 0).all():
        batch_dimension = -1
    elif shape.all() and shapes.get(node.input[0], [])[:1] == [1]:
        # The shape already has its -1. A 0 copies the input's dimension, unless `allowzero` is set.
        batch_dimension = 0
        del node.attribute[:]
    else:
        return
    shape_name = f"{node.output[0]}_shape"
    constants[shape_name] = np.array([batch_dimension, *shape[1:]])
    node.input[1] = shape_name


def keep_shapes_on_host(network: Any, nodes: list[NodeProto], constants: Constants) -> None:
    """Compute the shape arguments of a converted `network` on the CPU, whatever its device.

    The conversion treats them as ordinary tensors, so each use would read the device.
    """
    host_names = _find_host_tensors(nodes, constants)
    for node in nodes:
        layer_name = network.mapping[node.output[0]]
        if node.op_type == "Shape" and node.output[0] in host_names:
            setattr(network, layer_name, _HostShape(getattr(network, layer_name)))
        elif node.op_type == "Slice" and len(node.input) > 1:
            setattr(network, layer_name, _HostSlice())
    for buffer_name in map(get_buffer_name, host_names & constants.keys()):
        # `to(device)` moves a buffer, but not a plain attribute.
        values = getattr(network, buffer_name)
        delattr(network, buffer_name)
        setattr(network, buffer_name, values)


def _find_host_tensors(nodes: list[NodeProto], constants: Constants) -> set[str]:
    """Return the tensors that derive from constants and shapes, and are used only as shapes."""
    used_names = {name for node in nodes for name in list_inputs(node)}
    computed_names = {node.output[0] for node in nodes if node.op_type in ARITHMETIC_OPERATORS}
    host_names = used_names & (computed_names | constants.keys())
    while True:
        device_names: set[str] = set()
        for node in nodes:
            operands = node.input[:1] if node.op_type in SHAPE_OPERATORS else list_inputs(node)
            # The result of `Shape` may be on another device than its input.
            if node.op_type != "Shape" and not host_names.issuperset([*operands, *node.output]):
                device_names.update(operands, node.output)
        if host_names.isdisjoint(device_names):
            return host_names
        host_names -= device_names


class _HostShape(nn.Module):
    """Runs a converted `Shape` layer, with a result on the CPU."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, data: Tensor) -> Any:
        return self.layer(torch.empty((), device="cpu").expand(data.shape))


class _HostSlice(nn.Module):
    """An ONNX `Slice` that does not move its bounds to the device of its data."""

    def forward(
        self,
        data: Tensor,
        starts: Tensor,
        ends: Tensor,
        axes: Tensor | None = None,
        steps: Tensor | None = None,
    ) -> Tensor:
        axis_list = range(len(starts)) if axes is None else axes.tolist()
        step_list = [1] * len(starts) if steps is None else steps.tolist()
        slices = map(slice, starts.tolist(), ends.tolist(), step_list)
        for axis, axis_slice in zip(axis_list, slices, strict=True):
            size = data.shape[axis]
            start, stop, step = axis_slice.indices(size)
            if step < 0:  # torch has no negative steps.
                data = data.flip(axis)
                start, stop, step = size - 1 - start, size - 1 - stop, -step
            data = data[(slice(None),) * (axis % data.ndim) + (slice(start, stop, step),)]
        return data
