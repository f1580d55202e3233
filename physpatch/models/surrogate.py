"""A classifier whose gradients come from a surrogate model."""

import copy
from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor, nn

from physpatch.errors import UserError, format_option
from physpatch.models.base import GradientMode, Model, ModelWrapper

DEQUANTIZED_GRADIENT_SOURCE = "its dequantised weights"

# These bound the relative error between a model's logits and those of its differentiable copy.
MAX_EQUIVALENT_ERROR = 1e-3
MAX_COPY_ERROR = 0.6
# Beyond this magnitude, the logit of ONNX Runtime's float32 sigmoid is imprecise. That error must
# not be attributed to quantisation.
MAX_PRECISE_LOGIT = 7


class SurrogateModel(ModelWrapper):
    """Combines the logits of `model` with the gradients of `surrogate` (BPDA).

    The values that `forward` returns, and that guide an optimiser, are also those of `model`.

    Args:
        is_copy: Whether `surrogate` is a differentiable copy of `model`, with which it must then
            agree. If the two are numerically equivalent, `forward` runs only the copy.
    """

    def __init__(self, model: Model[Any], surrogate: Model[Any], *, is_copy: bool) -> None:
        super().__init__(model)
        self._surrogate = surrogate
        self._is_copy = is_copy
        self._is_equivalent = False

    @property
    def gradient_source(self) -> str | None:
        if not self._is_copy:
            return self._surrogate.name
        return None if self._is_equivalent else DEQUANTIZED_GRADIENT_SOURCE

    @property
    def surrogates(self) -> list[Model[Any]]:
        # A differentiable copy is derived from the model's file, so it is not a separate input.
        if self._is_copy:
            return self.model.surrogates
        return [self._surrogate, *self.model.surrogates]

    def forward(self, images: Tensor, gradient_mode: GradientMode = "fast") -> Any:
        if self._is_equivalent:
            return self._surrogate.forward(images, gradient_mode)
        if not images.requires_grad:
            return self.run_inference(images)
        surrogate_logits = self._surrogate.forward(images, gradient_mode)
        return surrogate_logits - surrogate_logits.detach() + self.run_inference(images)

    def require_finite_passes(self) -> None:
        self.model.require_finite_passes()
        self._surrogate.require_finite_passes()

    def get_layers(self) -> Iterable[nn.Module]:
        return self._surrogate.get_layers() if self._is_equivalent else ()

    def prepare_gradients(self, images: Tensor) -> Self:
        if self._is_prepared:
            return self
        self.validate_outputs(images)
        error = self._measure_surrogate_error(images)
        if self._is_copy and not error < MAX_COPY_ERROR:
            raise UserError(
                f"{self.name} disagrees with its differentiable copy (relative error {error:.2f})."
                f"\nSet {format_option('surrogate')} to a model that has gradients, such as the "
                "one that it was exported from."
            )
        prepared = copy.copy(self)
        prepared._surrogate = self._surrogate.prepare_gradients(images)
        prepared._is_equivalent = self._is_copy and error < MAX_EQUIVALENT_ERROR
        prepared._is_prepared = True
        return prepared

    def _measure_surrogate_error(self, images: Tensor) -> float:
        """Return the relative error of the surrogate's logits, whose classes must match."""
        expected = self.predict(images)
        actual = self._surrogate.predict(images)
        if expected.shape != actual.shape or not (self._is_copy or self._has_same_classes()):
            raise UserError(
                f"{self.name} and its surrogate {self._surrogate.name} have different classes.\n"
                "Use a surrogate with the same outputs, in the same order."
            )
        error = _compute_relative_error(expected, actual)
        if self.spec.is_quantized:
            return error
        clamped_error = _compute_relative_error(
            expected.clamp(-MAX_PRECISE_LOGIT, MAX_PRECISE_LOGIT),
            actual.clamp(-MAX_PRECISE_LOGIT, MAX_PRECISE_LOGIT),
        )
        return min(error, clamped_error)

    def _has_same_classes(self) -> bool:
        """Return whether the class names match. A model without names matches any other."""
        both_have_names = self.spec.classes and self._surrogate.spec.classes
        return not both_have_names or self.classes.is_compatible_with(self._surrogate.classes)


def _compute_relative_error(expected: Tensor, actual: Tensor) -> float:
    """Compare `(B, classes)` logits, ignoring a constant offset for each image."""
    expected = expected - expected.mean(1, keepdim=True)
    actual = actual - actual.mean(1, keepdim=True)
    return float((expected - actual).norm() / expected.norm())
