"""The caller's own transform, loss and callback in `optimize_patch`, and their validation."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from physpatch.errors import UserError
from physpatch.imaging.artwork import Artwork
from physpatch.imaging.validation import (
    NON_FINITE_HINT,
    ImageTransform,
    describe_value,
    validate_transform,
)
from physpatch.patch.base import BaseOptimizer, OptimizationResult, Stage, Steps

# Added noise takes an image slightly out of [0, 1], and normalisation takes it further than this.
MAX_RANGE_EXCESS = 0.5


@dataclass(frozen=True)
class OptimizerState:
    """What a callback receives after each gradient step.

    Attributes:
        step: The number of completed gradient steps, from 1.
        stage: "attack", or "paper" under that preset.
        success_rate: The rate over recent training views, which is updated every few steps.
        seconds: The optimisation time so far.
    """

    step: int
    stage: Stage
    success_rate: float
    seconds: float
    _get_patch: Callable[[], Tensor] = field(repr=False)

    @property
    def patch(self) -> Tensor:
        """The best patch at this step, with the artwork's shape. It is upscaled on demand."""
        return self._get_patch()


@dataclass(frozen=True)
class PatchLayout:
    """The form of the caller's artwork tensor, in which it receives every patch."""

    channel_count: int
    has_batch_axis: bool

    def to_tensor(self, patch: Artwork) -> Tensor:
        pixels = patch.to_rgba()[:, : self.channel_count]
        return pixels if self.has_batch_axis else pixels[0]


class CallbackDriver:
    """An `OptimizerDriver` that calls `callback`, and counts across a run's optimisations."""

    def __init__(
        self, callback: Callable[[OptimizerState], object] | None, layout: PatchLayout
    ) -> None:
        self._callback = callback
        self._layout = layout
        self._previous_step_count = 0
        self._previous_seconds = 0.0

    def __call__(
        self, optimizer: BaseOptimizer, name: str, width_mm: float | None
    ) -> Steps[OptimizationResult]:
        while not optimizer.is_finished:
            step_count = optimizer.step_count
            yield optimizer
            optimizer.step()
            if self._callback and optimizer.step_count > step_count:
                self._callback(self._capture_state(optimizer))
        self._previous_step_count += optimizer.step_count
        self._previous_seconds += optimizer.total_seconds
        return optimizer.get_result()

    def _capture_state(self, optimizer: BaseOptimizer) -> OptimizerState:
        problem, patch = optimizer.problem, optimizer.patch
        return OptimizerState(
            step=self._previous_step_count + optimizer.step_count,
            stage=optimizer.stage,
            success_rate=optimizer.success_rate,
            seconds=self._previous_seconds + optimizer.total_seconds,
            _get_patch=lambda: self._layout.to_tensor(problem.upscale_on_device(patch)),
        )


def wrap_transform(transform: ImageTransform, images: Tensor) -> ImageTransform:
    """Validate `transform` on the `(B, 3, H, W)` `images`, and return it with clipped output."""
    outputs = validate_transform(transform, images)
    minimum, maximum = torch.stack(outputs.aminmax()).tolist()
    if not -MAX_RANGE_EXCESS <= minimum <= maximum <= 1 + MAX_RANGE_EXCESS:
        raise UserError(
            f"transform returned values from {minimum:.4g} to {maximum:.4g}.\n"
            "Return images in [0, 1]: normalisation belongs inside the model."
        )
    # The copy protects the renderer's output from a transform that works in place.
    return lambda batch: transform(batch.clone()).clamp(0, 1)


@torch.enable_grad()
def validate_loss(loss: Callable[[Tensor], Tensor], artwork: Tensor) -> None:
    """Raise `UserError` unless `loss` is a scalar with a finite gradient at `artwork`."""
    patch = artwork.detach().clone().requires_grad_()
    value = loss(patch.clone())
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise UserError(
            f"loss returned {describe_value(value)}.\n"
            "Return a scalar tensor, for example with .mean() and without .item()."
        )
    gradient = None
    if value.requires_grad:
        (gradient,) = torch.autograd.grad(value, patch, allow_unused=True)
    if gradient is None:
        raise UserError(
            "loss has no gradient with respect to the patch, so it would have no effect.\n"
            "Compute it from its argument, without detach or NumPy."
        )
    if not (value.isfinite() and gradient.isfinite().all()):
        raise UserError(
            f"loss or its gradient is NaN or infinite at the artwork.\n{NON_FINITE_HINT}"
        )
