"""Conversion of a network's raw output to `(B, classes)` logits that have usable gradients.

A final softmax or sigmoid saturates, and then has no gradient. For predictions it is inverted by
`InverseActivation`. For gradients its input is captured during the forward pass.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from physpatch.models.bpda import StraightThroughMode

OutputActivation = Literal["softmax", "sigmoid"]

MIN_PROBABILITY = torch.finfo(torch.float32).tiny
MIN_COMPLEMENT = 2**-25  # Half of the smallest non-zero `1 - probability` in float32.
MONOTONICITY_TOLERANCE = 1e-6
LINEARITY_TOLERANCE = 1e-5  # Of the cosine similarity between the logits and the scores.


def extract_tensor(output: Any) -> Tensor:
    """Return the score tensor in a network's `output`: a tensor, tuple, mapping or `.logits`."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping) and (len(output) == 1 or "logits" in output):
        output = output.get("logits", next(iter(output.values())))
    if isinstance(output, tuple | list):
        output = output[0]
    if isinstance(output, Tensor):
        return output
    actual = f"the keys {list(output)}" if isinstance(output, Mapping) else type(output).__name__
    raise TypeError(f"it returns {actual} instead of one logit per class")


class OpaqueModule(nn.Module):
    """Base class of a network that runs outside torch, so its operations cannot be intercepted."""


def has_opaque_layer(network: nn.Module) -> bool:
    """Return whether any part of `network` runs outside torch."""
    return any(isinstance(layer, OpaqueModule) for layer in network.modules())


class ScoreExtractor(nn.Module):
    """Returns the output of `network` as `(B, classes)` floats, restoring a squeezed batch axis."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        scores = extract_tensor(self.network(images))
        has_batch_axis = scores.shape[:1] == images.shape[:1]
        sample_shape = scores.shape[1:] if has_batch_axis else scores.shape
        if sum(size > 1 for size in sample_shape) > 1 or not scores.is_floating_point():
            raise ValueError(
                f"it returns {scores.dtype} {tuple(scores.shape)} instead of one logit per class"
            )
        return scores.reshape(len(images), sample_shape.numel()).float()


class PerSampleModule(nn.Module):
    """Runs `network` with a batch size of 1, if it rejects batches or mixes their samples."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self.network(image) for image in images.split(1)])


class InverseActivation(nn.Module):
    """Converts `(B, classes)` scores to logits by inverting `activation`, if there is one.

    Saturated scores remain tied, as they are in the deployed model. A single logit is expanded to
    two classes, of which the second is predicted if the logit is positive.
    """

    def __init__(self, activation: OutputActivation | None = None) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, scores: Tensor) -> Tensor:
        logits = scores
        if self.activation == "softmax":
            logits = scores.clamp_min(MIN_PROBABILITY).log()
        elif self.activation == "sigmoid":
            log_complement = (1 - scores).clamp_min(MIN_COMPLEMENT).log()
            logits = scores.clamp_min(MIN_PROBABILITY).log() - log_complement
        return logits if logits.shape[1] > 1 else torch.cat([-logits, logits], 1) / 2


class LogitCapture(TorchFunctionMode):
    """Captures the input of an arbitrary output activation during one forward pass.

    No list of activation functions is needed: the activation is every operation after the last one
    that mixes the classes or treats them differently.
    """

    def __init__(self, batch_size: int, class_count: int) -> None:
        super().__init__()
        self._shape = batch_size, class_count
        # Maps the id of each score tensor to that tensor, which is stored so that its id is not
        # reused, and to the logits from which it derives.
        self._origins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        # The origins are looked up before the call, because `func` may operate in place.
        origins = [self._get_origin(arg) for arg in inputs if not self._is_class_independent(arg)]
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.numel() == self._shape[0] * self._shape[1]:
            origin = origins[0] if len(set(map(id, origins))) == 1 else None
            self._origins[id(result)] = result, result.clone() if origin is None else origin
        return result

    def get_logits(self, scores: Tensor) -> Tensor:
        """Return the `(B, classes)` logits from which the network computed `scores`."""
        origin = self._get_origin(scores)
        return (scores if origin is None else origin).reshape(self._shape).float()

    def _get_origin(self, scores: Tensor) -> Tensor | None:
        return self._origins[id(scores)][1] if id(scores) in self._origins else None

    def _is_class_independent(self, values: Tensor) -> bool:
        """Return whether `values` is a scalar or has one value per image, like a softmax's sum."""
        is_column = values.ndim > 1 and len(values) == values.numel() == self._shape[0]
        return id(values) not in self._origins and (values.numel() == 1 or is_column)


class FinalActivationCapture(TorchDispatchMode):
    """Captures the direct input of the last sigmoid or softmax during one forward pass.

    Unlike `LogitCapture`, it preserves the decision threshold of an independent score, and it
    intercepts operations inside TorchScript.
    """

    def __init__(self, batch_size: int, class_count: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shape = batch_size, class_count
        self._logits: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        activations = torch.ops.aten.sigmoid.default, torch.ops.aten._softmax.default
        if func in activations and args[0].numel() == self._shape[0] * self._shape[1]:
            self._logits = args[0]
        return func(*args, **(kwargs or {}))

    def get_logits(self, scores: Tensor) -> Tensor:
        """Return the captured `(B, classes)` logits, or `scores` if there was no activation."""
        return (scores if self._logits is None else self._logits).reshape(self._shape).float()


# Creates the capture for a forward pass, given its batch size.
CaptureFactory = Callable[[int], LogitCapture | FinalActivationCapture]


class GradientUnmasker(nn.Module):
    """Runs `network` without the operations that mask its gradient.

    Args:
        create_capture: If not None, the output is the logits from before the output activation.
        use_straight_through: Whether to apply the straight-through estimator to rounding.
    """

    def __init__(
        self, network: nn.Module, create_capture: CaptureFactory | None, use_straight_through: bool
    ) -> None:
        super().__init__()
        self.network = network
        self.create_capture = create_capture
        self.use_straight_through = use_straight_through

    def forward(self, images: Tensor) -> Tensor:
        capture = self.create_capture(len(images)) if self.create_capture else None
        needs_estimator = self.use_straight_through and images.requires_grad
        with StraightThroughMode() if needs_estimator else nullcontext(), capture or nullcontext():
            scores: Tensor = self.network(images)
        return capture.get_logits(scores) if capture else scores


def is_nonlinear_activation(logits: Tensor, scores: Tensor) -> bool:
    """Return whether `scores` is a monotonic, non-linear function of `(B, classes)` `logits`."""
    sorted_scores = scores.gather(1, logits.argsort(1))
    if (sorted_scores.diff(dim=1) < -MONOTONICITY_TOLERANCE).any():
        return False
    centered_logits = logits - logits.mean(1, keepdim=True)
    centered_scores = scores - scores.mean(1, keepdim=True)
    similarity = torch.cosine_similarity(centered_logits.flatten(), centered_scores.flatten(), 0)
    return bool(similarity < 1 - LINEARITY_TOLERANCE)
