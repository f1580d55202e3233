"""Backward pass differentiable approximation (BPDA; Athalye et al., 2018).

These torch function modes change a network's gradients, and leave its outputs unchanged.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

ROUNDING_OPERATORS = {"round", "floor", "ceil", "trunc", "fix"}
FLOOR_DIVISION_OPERATORS = {"floordiv", "floor_divide"}
CAST_OPERATORS = {
    *("to", "to_copy", "type", "quantize_per_tensor"),
    *("byte", "char", "short", "int", "long"),
}

# The smoothed ReLU derivative is `sigmoid(RELU_SHARPNESS * x / std(x))`.
RELU_SHARPNESS = 5
STD_SAMPLING_STRIDE = 5  # `std(x)` is estimated from every fifth column of each image.
MIN_STD = 1e-6


def _get_operator_name(function: Callable[..., Any]) -> str:
    """Return the name of a torch function, without the overload suffix of an ATen operator."""
    name: str = getattr(function, "__name__", "")
    return name.partition(".")[0]


class StraightThroughMode(TorchFunctionMode):
    """Applies the straight-through estimator (Bengio et al., 2013) during one forward pass.

    Rounding and integer casts get an identity gradient. A `no_grad` or `inference_mode` block
    inside the model is ignored.

    Attributes:
        was_applied: Whether the forward pass contained any such operation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.was_applied = False
        # An integer tensor cannot carry a gradient, so each is paired with a float proxy, on which
        # every operation is repeated. The integer tensor is stored so that its id is not reused.
        self._float_proxies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = _get_operator_name(func)
        if name == "_set_grad_enabled":
            self.was_applied = True
            return None
        is_inference_mode = torch.is_inference_mode_enabled()
        self.was_applied |= is_inference_mode
        with torch.inference_mode(False) if is_inference_mode else nullcontext():
            return self._call_function(func, name, args, kwargs or {})

    def _call_function(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        proxy_args = [self._get_proxy(arg) for arg in args]
        source: Any = proxy_args[0] if proxy_args else None
        operator = name.strip("_")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        requires_grad = isinstance(source, Tensor) and source.requires_grad
        if requires_grad and is_in_place and operator in ROUNDING_OPERATORS:
            self.was_applied = True
            func(args[0].data, *args[1:], **kwargs)
            return args[0]

        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype == torch.bool:
            return result
        is_integer_cast = operator in CAST_OPERATORS and not (
            result.requires_grad and result.is_floating_point()
        )
        is_floor_division = operator in FLOOR_DIVISION_OPERATORS or kwargs.get("rounding_mode")
        has_proxy = [id(arg) in self._float_proxies for arg in args]

        approximation = None
        if requires_grad and name == "linear_dynamic":
            # torch cannot differentiate a linear layer with int8 weights.
            weight, bias = torch.ops.quantized.linear_unpack(args[1])
            approximation = F.linear(source.float(), weight.dequantize(), bias)
        elif requires_grad and (operator in ROUNDING_OPERATORS or is_integer_cast):
            approximation = source
        elif requires_grad and is_floor_division:
            approximation = source / proxy_args[1]
        elif any(has_proxy) and (has_proxy[0] or not is_in_place):
            # Some operations, such as indexing a lookup table, accept only integers.
            with suppress(RuntimeError, IndexError, TypeError):
                approximation = func(*proxy_args, **kwargs)
        return result if approximation is None else self._attach_gradient(result, approximation)

    def _get_proxy(self, value: Any) -> Any:
        """Return the float proxy of `value`, or `value` if it has none."""
        return self._float_proxies[id(value)][1] if id(value) in self._float_proxies else value

    def _attach_gradient(self, result: Tensor, approximation: Tensor) -> Tensor:
        """Return the values of `result` with the gradient of `approximation`."""
        self.was_applied = True
        values = result.dequantize() if result.is_quantized else result.detach()
        differentiable_result = values + (approximation - approximation.detach())
        if result.is_floating_point():
            return differentiable_result.to(result.dtype)
        self._float_proxies[id(result)] = result, differentiable_result
        return result


class SmoothReLUMode(TorchFunctionMode):
    """Replaces the step-function derivative of every ReLU by a sigmoid.

    The exact derivative flips when the patch moves by one pixel, so the gradient of one EOT view
    predicts little about the next. The sigmoid approximates an average over nearby views.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = _get_operator_name(func)
        kwargs = kwargs or {}
        if name in ("relu", "relu_") and args[0].requires_grad and args[0].ndim > 1:
            return _SmoothReLU.apply(args[0], name == "relu_" or kwargs.get("inplace", False))
        return func(*args, **kwargs)


class _SmoothReLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, in_place: bool) -> Tensor:
        gain = _estimate_std(values).clamp_min_(MIN_STD).reciprocal_().mul_(RELU_SHARPNESS)
        context.save_for_backward((values * gain).sigmoid_())
        if in_place:
            context.mark_dirty(values)
        return values.relu_() if in_place else values.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.saved_tensors[0], None


def _estimate_std(values: Tensor) -> Tensor:
    """Return the standard deviation of each of the `(B, ...)` values, shaped to broadcast."""
    samples = values[..., ::STD_SAMPLING_STRIDE]
    dims = tuple(range(1, values.ndim))
    if values.device.type != "cpu":
        return samples.std(dims, correction=0, keepdim=True)
    # On the CPU, `std` along dimensions is not vectorised and takes several times as long.
    samples = samples.float()
    variance = (samples - samples.mean(dims, keepdim=True)).square_().mean(dims, keepdim=True)
    return variance.sqrt_().to(values.dtype)
