"""Faster CPU passes through a module whose weights are constant for the duration of one attack."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class FrozenWeightsMode(TorchFunctionMode):
    """Caches what torch would derive from the weights again in every pass.

    A convolution's weight is converted to channels-last once. A batch norm in evaluation mode
    becomes an affine map, whose backward pass is one multiplication. The module is not modified,
    and the mode must be discarded when its weights change.
    """

    def __init__(self) -> None:
        super().__init__()
        # The keys are the module's own tensors, which hash by identity.
        self._weights: dict[Tensor, Tensor] = {}
        self._affine_maps: dict[tuple[Tensor, ...], tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and len(args) > 1 and type(args[1]) is nn.Parameter:
            return func(args[0], self._get_weight(args[1]), *args[2:], **kwargs)
        if func is F.batch_norm:
            return self._run_batch_norm(*args, **kwargs)
        return func(*args, **kwargs)

    def _get_weight(self, weight: Tensor) -> Tensor:
        if weight not in self._weights:
            self._weights[weight] = weight.detach().contiguous(memory_format=torch.channels_last)
        return self._weights[weight]

    def _run_batch_norm(
        self,
        features: Tensor,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """Return `F.batch_norm` of the same arguments."""
        has_parameters = type(weight) is type(bias) is nn.Parameter
        if training or not has_parameters or features.ndim != 4 or features.dtype != torch.float32:
            return F.batch_norm(features, mean, variance, weight, bias, training, momentum, eps)
        key = mean, variance, weight, bias
        if key not in self._affine_maps:
            scale = weight.detach() * (variance + eps).rsqrt()
            shift = bias.detach() - mean * scale
            self._affine_maps[key] = scale[:, None, None], shift[:, None, None]
        scale, shift = self._affine_maps[key]
        return (features * scale).add_(shift)
