"""Tracing of a network's layer calls, with their shapes and cumulative cost."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from physpatch.models.base import Model

Shape = tuple[int, ...]


@dataclass(frozen=True)
class LayerCall:
    """One call of `layer`. A shape is empty if the value is not a tensor.

    Attributes:
        compute_fraction: The fraction of the network's multiplications done when the call returns.
    """

    layer: nn.Module
    input_shape: Shape
    output_shape: Shape
    compute_fraction: float

    def has_type_suffix(self, *suffixes: str) -> bool:
        """Return whether the layer's class name ends with one of `suffixes`."""
        return type(self.layer).__name__.endswith(suffixes)

    def filter_submodule_calls(self, calls: list["LayerCall"], suffix: str) -> list["LayerCall"]:
        """Return the `calls` of this layer's submodules whose class name ends with `suffix`."""
        submodules = set(self.layer.modules())
        return [call for call in calls if call.layer in submodules and call.has_type_suffix(suffix)]


def trace_layer_calls(model: Model[Any]) -> list[LayerCall]:
    """Return the calls of the layers that run exactly once, in the order in which they return.

    The list starts at the first convolution. It is empty unless that convolution's input is the
    whole image.
    """
    records: list[tuple[nn.Module, Shape, Shape]] = []
    multiplication_counts: list[int] = []

    def record_call(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        input_shape = getattr(inputs[0], "shape", ()) if inputs else ()
        records.append((layer, input_shape, getattr(output, "shape", ())))
        multiplication_counts.append(_count_multiplications(layer, output))

    width, height = model.preprocessing.size
    with ExitStack() as hooks, torch.no_grad():
        for layer in model.get_layers():
            if not isinstance(layer, torch.jit.ScriptModule):  # TorchScript rejects hooks.
                hooks.enter_context(layer.register_forward_hook(record_call))
        model.forward(torch.full((1, 3, height, width), 0.5))

    call_counts = Counter(layer for layer, _, _ in records)
    total_count = max(sum(multiplication_counts), 1)
    calls = [
        LayerCall(layer, input_shape, output_shape, cumulative_count / total_count)
        for (layer, input_shape, output_shape), cumulative_count in zip(
            records, accumulate(multiplication_counts), strict=True
        )
        if call_counts[layer] == 1
    ]
    for index, call in enumerate(calls):
        if isinstance(call.layer, nn.Conv2d):
            return calls[index:] if call.input_shape[2:] == (height, width) else []
    return []


def _count_multiplications(layer: nn.Module, output: Any) -> int:
    if isinstance(layer, nn.Conv2d | nn.Linear):
        return int(output.numel()) * layer.weight[0].numel()
    return 0
