"""Replacement of quantised ONNX operators by float ones, so that the graph has gradients.

A quantised tensor `q` represents `(q - zero_point) * scale`. In the rewritten graph, constants are
dequantised once and activations are never rounded, so each tensor holds the real values that its
integers represented.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, helper

# This maps the name of each initialiser or folded tensor to its NumPy array.
Constants = dict[str, Any]


@dataclass(frozen=True)
class StaticOperator:
    """The positions of a statically quantised operator's inputs.

    Attributes:
        float_operator: The equivalent floating-point operator.
        operand_indices: The quantised operands. Each is followed by its scale and its zero point.
        output_scale_index: The output's scale, which is followed by the output's zero point.
        bias_index: The optional int32 bias.
    """

    float_operator: str
    operand_indices: tuple[int, ...]
    output_scale_index: int
    bias_index: int | None = None


STATIC_OPERATORS = {
    "QLinearConv": StaticOperator("Conv", (0, 3), output_scale_index=6, bias_index=8),
    "QGemm": StaticOperator("Gemm", (0, 3), output_scale_index=7, bias_index=6),
    "QLinearMatMul": StaticOperator("MatMul", (0, 3), output_scale_index=6),
    "QLinearAdd": StaticOperator("Add", (0, 3), output_scale_index=6),
    "QLinearMul": StaticOperator("Mul", (0, 3), output_scale_index=6),
    "QLinearGlobalAveragePool": StaticOperator("GlobalAveragePool", (0,), output_scale_index=3),
    "QLinearAveragePool": StaticOperator("AveragePool", (0,), output_scale_index=3),
    "QLinearSigmoid": StaticOperator("Sigmoid", (0,), output_scale_index=3),
    "QLinearSoftmax": StaticOperator("Softmax", (0,), output_scale_index=3),
    "QLinearLeakyRelu": StaticOperator("LeakyRelu", (0,), output_scale_index=3),
}
# Dynamic quantisation inserts these. Their inputs are two operands, and then two zero points.
INTEGER_OPERATORS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
# The equivalent float operators do not accept these attributes.
QUANTIZATION_ATTRIBUTES = {"channels_last", "opset", "saturate", "block_size"}
DEFAULT_QUANTIZATION_AXIS = 1


def dequantize_node(node: NodeProto, constants: Constants) -> list[NodeProto]:
    """Return the float nodes that replace `node`, and add their weights to `constants`.

    A node that is not quantised is returned unchanged. The list is empty if the node's output is
    folded into `constants`.
    """
    if node.op_type == "QuantizeLinear":
        return _convert_quantize_node(node, constants)
    if node.op_type == "DequantizeLinear":
        return _convert_dequantize_node(node, constants)
    if node.op_type in STATIC_OPERATORS:
        return _convert_static_node(node, constants)
    if node.op_type == "DynamicQuantizeLinear":
        return [_convert_dynamic_quantize_node(node, constants)]
    if node.op_type in INTEGER_OPERATORS:
        return [_convert_integer_node(node, constants)]
    return [node]


def _convert_quantize_node(node: NodeProto, constants: Constants) -> list[NodeProto]:
    """Convert `QuantizeLinear(x, scale, zero_point)`."""
    attributes = _read_float_attributes(node)
    axis = attributes.pop("axis", DEFAULT_QUANTIZATION_AXIS)
    input_name = node.input[0]
    if input_name not in constants:
        has_fused_relu = _has_fused_relu(node, constants, output_scale_index=1)
        return _make_float_nodes(node, "Identity", [input_name], attributes, has_fused_relu)
    # This weight is quantised at run time. Its consumer will dequantise it, so the scale and the
    # zero point are applied here, without the rounding.
    weight = constants[input_name]
    channel_shape = (-1, *[1] * (weight.ndim - 1 - axis))
    scale = constants[node.input[1]].reshape(channel_shape)
    zero_point = constants.get(_get_input_name(node, 2), np.zeros(1)).reshape(channel_shape)
    constants[node.output[0]] = weight / scale + zero_point
    return []


def _convert_dequantize_node(node: NodeProto, constants: Constants) -> list[NodeProto]:
    """Convert `DequantizeLinear(x, scale, zero_point)`."""
    attributes = _read_float_attributes(node)
    axis = attributes.pop("axis", DEFAULT_QUANTIZATION_AXIS)
    operand_name = _dequantize_operand(node, 0, axis, constants)
    if operand_name not in constants:
        return [helper.make_node("Identity", [operand_name], node.output[:1], **attributes)]
    constants[node.output[0]] = constants[operand_name]
    return []


def _convert_static_node(node: NodeProto, constants: Constants) -> list[NodeProto]:
    """Convert one of `STATIC_OPERATORS`."""
    operator = STATIC_OPERATORS[node.op_type]
    attributes = _read_float_attributes(node)
    # Per-channel scales apply to the weight's output channels.
    has_output_channels_first = operator.float_operator == "Conv" or attributes.get("transB")
    axis = 0 if has_output_channels_first else -1
    input_names = [
        _dequantize_operand(node, index, axis, constants) for index in operator.operand_indices
    ]
    if operator.bias_index is not None and _get_input_name(node, operator.bias_index):
        # A bias has a zero point of 0, and its scale is the product of the operands' scales.
        input_scale, weight_scale = (
            constants[node.input[index + 1]] for index in operator.operand_indices
        )
        bias_name = _dequantize_input(
            node,
            operator.bias_index,
            constants,
            scale=input_scale * weight_scale,
            zero_point=0,
            axis=axis,
        )
        input_names.append(bias_name)
    has_fused_relu = _has_fused_relu(node, constants, operator.output_scale_index)
    return _make_float_nodes(node, operator.float_operator, input_names, attributes, has_fused_relu)


def _convert_dynamic_quantize_node(node: NodeProto, constants: Constants) -> NodeProto:
    """Convert `DynamicQuantizeLinear` to the identity, with an output scale of 1."""
    scale_name = node.output[1]
    constants[scale_name] = np.ones((), np.float32)
    return helper.make_node("Identity", node.input[:1], node.output[:1])


def _convert_integer_node(node: NodeProto, constants: Constants) -> NodeProto:
    """Convert one of `INTEGER_OPERATORS`, and subtract the zero point from its weights.

    The weights are not scaled here, because the graph applies their scale in a later `Mul`.
    """
    operand_names = list(node.input[:2])
    for index, name in enumerate(operand_names):
        if name not in constants:
            continue
        weight = constants[name]
        zero_point = np.asarray(constants.get(_get_input_name(node, index + 2), 0), np.float32)
        if node.op_type == "ConvInteger":
            # There may be one zero point per output channel, which is the first axis.
            zero_point = zero_point.reshape(-1, *[1] * (weight.ndim - 1))
        float_name = f"{node.output[0]}_{name}"
        constants[float_name] = weight.astype(np.float32) - zero_point
        operand_names[index] = float_name
    float_node = helper.make_node(INTEGER_OPERATORS[node.op_type], operand_names, node.output)
    float_node.attribute.extend(node.attribute)
    return float_node


def _dequantize_operand(node: NodeProto, index: int, axis: int, constants: Constants) -> str:
    """Dequantise the input at `index`, whose scale and zero point are the next two inputs."""
    scale = constants[_get_input_name(node, index + 1)]
    zero_point = constants.get(_get_input_name(node, index + 2), 0)
    return _dequantize_input(node, index, constants, scale=scale, zero_point=zero_point, axis=axis)


def _dequantize_input(
    node: NodeProto, index: int, constants: Constants, *, scale: Any, zero_point: Any, axis: int
) -> str:
    """Return the name of the float32 tensor that replaces `node.input[index]`.

    A constant's dequantised value is added to `constants`. An activation already holds real values.

    Args:
        scale: A scalar, or one value per channel.
        zero_point: A scalar, or one value per channel.
        axis: The constant's channel axis. It is taken modulo the rank, so it also suits a 1-D bias.
    """
    name: str = node.input[index]
    if name not in constants:
        return name
    quantized = constants[name]
    channel_shape = [1] * quantized.ndim
    if quantized.ndim:
        channel_shape[axis % quantized.ndim] = -1
    if np.ndim(scale):
        scale = np.reshape(scale, channel_shape)
    if np.ndim(zero_point):
        zero_point = np.reshape(zero_point, channel_shape)
    dequantized = (quantized.astype(np.float32) - zero_point) * scale
    float_name = f"{node.output[0]}_{name}"
    constants[float_name] = np.asarray(dequantized, np.float32)
    return float_name


def _has_fused_relu(node: NodeProto, constants: Constants, output_scale_index: int) -> bool:
    """Return whether the node's output quantisation clips negative values to 0.

    This holds if the zero point is the minimum of its integer type. A quantiser then removes the
    following ReLU, so the float graph must restore it.
    """
    if not _get_input_name(node, output_scale_index):
        return False
    zero_point_name = _get_input_name(node, output_scale_index + 1)
    zero_point = constants.get(zero_point_name, np.zeros((), np.uint8))
    return bool((zero_point == np.iinfo(zero_point.dtype).min).all())


def _make_float_nodes(
    node: NodeProto,
    operator: str,
    input_names: list[str],
    attributes: dict[str, Any],
    has_fused_relu: bool,
) -> list[NodeProto]:
    """Return an `operator` node, and a `Relu` if one was fused, that produce the node's output."""
    output_name = node.output[0]
    if not has_fused_relu:
        return [helper.make_node(operator, input_names, [output_name], **attributes)]
    preactivation_name = f"{output_name}_preactivation"
    return [
        helper.make_node(operator, input_names, [preactivation_name], **attributes),
        helper.make_node("Relu", [preactivation_name], [output_name]),
    ]


def _read_float_attributes(node: NodeProto) -> dict[str, Any]:
    """Return the node's attributes, except `QUANTIZATION_ATTRIBUTES`."""
    return {
        attribute.name: helper.get_attribute_value(attribute)
        for attribute in node.attribute
        if attribute.name not in QUANTIZATION_ATTRIBUTES
    }


def _get_input_name(node: NodeProto, index: int) -> str:
    """Return the input at `index`, or ONNX's empty name if that optional input is omitted."""
    return str(node.input[index]) if index < len(node.input) else ""
