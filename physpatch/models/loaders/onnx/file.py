"""An opened ONNX file: its input, its main output, its metadata and its ONNX Runtime session."""

import json
from ast import literal_eval
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from physpatch.errors import UserError, wrap_errors
from physpatch.models.classes import ClassNames
from physpatch.models.outputs import OpaqueModule
from physpatch.models.preprocessing import InputLayout, Size

SELECTION_OPERATORS = {"TopK", "NonMaxSuppression"}
QUANTIZATION_OPERATORS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
VALUE_PRESERVING_OPERATORS = {"Identity", "Cast", "QuantizeLinear", "DequantizeLinear"}
CLASS_NAME_KEYS = ("names", "class_names", "classes", "labels", "id2label")
FATAL_LOG_SEVERITY = 4


@dataclass(frozen=True)
class OnnxMetadata:
    """The properties that Ultralytics' exports declare. An undeclared one is None."""

    task: str | None
    classes: ClassNames | None
    input_size: Size | None
    stride: int | None


@dataclass(frozen=True)
class OnnxFile:
    """A validated ONNX model with one image input.

    Attributes:
        session: An `onnxruntime.InferenceSession` on the CPU.
        output_name: The output called `logits`, or else the first floating-point output.
        output_shape: The shape of that output. A dynamic dimension is a string or None.
        candidates_name: The tensor of a detector's dense boxes and scores before its TopK or NMS.
    """

    path: Path
    session: Any
    input_layout: InputLayout
    metadata: OnnxMetadata
    output_name: str
    output_shape: tuple[int | str | None, ...]
    is_quantized: bool
    candidates_name: str | None

    def build_session_module(self, *, include_candidates: bool = False) -> nn.Module:
        """Return a non-differentiable module that computes `output_name` with ONNX Runtime.

        Args:
            include_candidates: If the graph has a `candidates_name`, return that tensor as well.
        """
        if not (include_candidates and self.candidates_name):
            return _SessionModule(self.session, [self.output_name])
        model = onnx.load(self.path)
        model.graph.output.append(onnx.ValueInfoProto(name=self.candidates_name))
        session = _create_session(self.path, model.SerializeToString())
        return _SessionModule(session, [self.output_name, self.candidates_name])

    def convert_to_torch(self, output_name: str) -> nn.Module:
        """Return a differentiable float32 module that computes the tensor `output_name`."""
        # The import is deferred, because onnx2pytorch is slow to import.
        from physpatch.models.loaders.onnx.conversion import convert_graph

        return convert_graph(self.path, output_name)


class _SessionModule(OpaqueModule):
    """Returns the named output, or a list of them if there are several, as `ConvertModel` does."""

    def __init__(self, session: Any, output_names: Sequence[str]) -> None:
        super().__init__()
        input_name = session.get_inputs()[0].name

        def run_session(array: Any) -> Any:
            return session.run(list(output_names), {input_name: array})

        # A session cannot be deep-copied, whereas `deepcopy` shares a closure between copies.
        self.run_session = run_session

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        arrays = self.run_session(np.ascontiguousarray(images.detach().cpu().numpy()))
        outputs = [torch.from_numpy(array).to(images.device) for array in arrays]
        return outputs if len(outputs) > 1 else outputs[0]


def open_onnx_file(path: Path) -> OnnxFile:
    """Create a session for `path`, and inspect its graph.

    Raises:
        UserError: If the file is invalid, has several inputs, or was exported in training mode.
    """
    session = _create_session(path)
    inputs = session.get_inputs()
    if len(inputs) != 1:
        raise UserError(
            f"{path.name} has {len(inputs)} inputs.\nExport it with the image as its only input."
        )
    nodes = list(onnx.load(path, load_external_data=False).graph.node)
    if any(map(_uses_batch_statistics, nodes)):
        raise UserError(
            f"{path.name} has BatchNormalization with training_mode=1, so its output depends on "
            "the batch.\nCall eval() on the network, and export it again."
        )
    input_dtype = getattr(torch, inputs[0].type.removeprefix("tensor(").removesuffix(")"))
    output = _select_main_output(session.get_outputs())
    candidates_name = _find_candidates_tensor(nodes)
    return OnnxFile(
        path=path,
        session=session,
        input_layout=InputLayout.from_shape(path, inputs[0].shape, input_dtype),
        metadata=_read_metadata(session),
        output_name=output.name,
        output_shape=tuple(output.shape),
        is_quantized=any(node.op_type in QUANTIZATION_OPERATORS for node in nodes),
        candidates_name=None if candidates_name == output.name else candidates_name,
    )


def _create_session(file: Path, serialized_model: bytes | None = None) -> Any:
    """Open `file`, or `serialized_model` if that is a modified copy of it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = FATAL_LOG_SEVERITY
    # Busy-waiting worker threads would occupy the cores that PyTorch needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    hint = "Use a complete ONNX file, with any external data file in the same directory."
    with wrap_errors(f"Cannot load {file}", hint):
        return onnxruntime.InferenceSession(
            serialized_model or file, options, ["CPUExecutionProvider"]
        )


def _select_main_output(outputs: Sequence[Any]) -> Any:
    float_outputs = [
        output for output in outputs if "float" in output.type or "double" in output.type
    ]
    for output in float_outputs:
        if output.name == "logits":
            return output
    return float_outputs[0] if float_outputs else outputs[0]


def _uses_batch_statistics(node: onnx.NodeProto) -> bool:
    return node.op_type == "BatchNormalization" and any(
        attribute.name == "training_mode" and attribute.i for attribute in node.attribute
    )


def _find_candidates_tensor(nodes: list[onnx.NodeProto]) -> str | None:
    """Return the last `Concat(boxes, Sigmoid(...), axis=1)` in a graph that has TopK or NMS."""
    if not SELECTION_OPERATORS & {node.op_type for node in nodes}:
        return None
    producers = {name: node for node in nodes for name in node.output}

    def is_sigmoid_output(name: str) -> bool:
        while name in producers and producers[name].op_type in VALUE_PRESERVING_OPERATORS:
            name = producers[name].input[0]
        return name in producers and producers[name].op_type == "Sigmoid"

    for node in reversed(nodes):
        is_concat = node.op_type == "Concat" and len(node.input) > 1 and node.attribute[0].i == 1
        if is_concat and is_sigmoid_output(node.input[1]) and not is_sigmoid_output(node.input[0]):
            return str(node.output[0])
    return None


def _read_metadata(session: Any) -> OnnxMetadata:
    properties = session.get_modelmeta().custom_metadata_map
    values = {key: _parse_literal(text) for key, text in properties.items()}
    class_lists = (_parse_class_names(values.get(key)) for key in CLASS_NAME_KEYS)
    stride = values.get("stride")
    return OnnxMetadata(
        task=properties.get("task"),
        classes=next(filter(None, class_lists), None),
        input_size=_parse_image_size(values.get("imgsz")),
        stride=stride if isinstance(stride, int) and stride > 0 else None,
    )


def _parse_literal(text: str) -> object:
    """Parse JSON or a Python literal. Return None for any other text."""
    for parse_text in (json.loads, literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse_text(text)
    return None


def _parse_class_names(names: object) -> ClassNames | None:
    """Parse a list of names, or a map from consecutive indices to names."""
    if isinstance(names, dict):
        names_by_index = {str(index): name for index, name in names.items()}
        names = [names_by_index.get(str(index)) for index in range(len(names))]
    if isinstance(names, list | tuple) and all(isinstance(name, str | int) for name in names):
        return ClassNames(tuple(map(str, names)))
    return None


def _parse_image_size(size: object) -> Size | None:
    """Convert Ultralytics' `imgsz`, which is one side or `[height, width]`, to width and height."""
    match size:
        case int(side):
            return side, side
        case [int(height), int(width)]:
            return width, height
    return None
